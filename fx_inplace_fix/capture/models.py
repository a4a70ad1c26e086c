"""Sorts what is passed as a model: a module, one of torch's layers, a function or a mistake."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import nn

from ..compat import torch_private as private
from ..effects import calls, table
from ..errors import UsageError
from ..ir.site import Owner, owner_of


class FunctionModel(nn.Module):
    """A plain function as a model."""

    __module__ = "fx_inplace_fix.core.models"  # The path that stored models name.

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        if isinstance(getattr(function, "__self__", None), nn.Module):
            self.owner = function.__self__  # type: ignore[attr-defined]
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def forward_of(model: nn.Module) -> Callable[..., Any]:
    """What a call of `model` runs. Some losses define `__call__` in place of `forward`."""
    if isinstance(model, FunctionModel):
        return model.function
    is_replaced = not _has_forward(model) and "__call__" in _own_methods(model)
    return model.__call__ if is_replaced else model.forward


def _has_forward(model: nn.Module) -> bool:
    return type(model).forward is not nn.Module.forward or "forward" in vars(model)


def _own_methods(model: nn.Module) -> set[str]:
    """The names of those that its classes define beyond torch's, the constructor apart."""
    classes = (cls for cls in type(model).__mro__ if not cls.__module__.startswith("torch."))
    members = (item for cls in classes for item in vars(cls).items())
    return {name for name, member in members if inspect.isfunction(member)} - {"__init__"}


def as_module(model: Any) -> nn.Module:
    """`model` as a module. Raises `UsageError`, with what to pass, if it cannot be one."""
    if inspect.isclass(model):
        name = model.__name__
        raise UsageError(f"`{name}` is a class. Pass an instance of it, such as `{name}(...)`.")
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise UsageError(
            "TorchScript code cannot be traced or guarded. Pass the eager model, from before "
            "`torch.jit.script` or `torch.jit.trace`."
        )
    if not callable(model):
        hint = (
            " To use a checkpoint, load it into its model first." if isinstance(model, dict) else ""
        )
        raise UsageError(
            f"A {type(model).__name__} is not callable. Pass an `nn.Module` or a function.{hint}"
        )
    if not isinstance(model, nn.Module):
        return FunctionModel(model)
    if not (_has_forward(model) or _own_methods(model)):
        raise UsageError(
            f"`{type(model).__name__}` has no `forward`. Pass the module that calls its layers."
        )
    if private.is_compiled(model):
        raise UsageError(
            "The model is compiled, and its compiled code would bypass the repair. Pass the "
            "uncompiled model, and compile the result: `torch.compile(make_autograd_safe(model))`."
        )
    if private.is_sharded(model):
        raise UsageError(
            "The model is sharded already. Convert it first, and shard the result: "
            "`fully_shard(make_autograd_safe(model))`."
        )
    return model


def is_stock_layer(module: nn.Module) -> bool:
    """Whether the table's row for this class describes this instance, with all its parts."""
    if not is_stock(module) or table.row(calls.key_of(module, {})) is None:
        return False
    hooks = (*private.FORWARD_HOOKS, *private.BACKWARD_HOOKS)
    parts = list(module.modules())
    functions = (v for part in parts for v in vars(part).values() if callable(v))
    return (
        all(map(_is_unpatched, {type(part) for part in parts}))
        and all(
            is_stock(part)
            and not any(vars(part).get(name) for name in ("inplace", "forward", *hooks))
            for part in parts[1:]
        )
        and all(
            str(getattr(function, "__module__", "")).startswith("torch.") for function in functions
        )
    )


def _is_unpatched(cls: type[nn.Module]) -> bool:
    """Whether the forward, and the methods and functions that it names, are torch's own."""
    names = [
        "forward",
        "__call__",
        *getattr(getattr(cls.forward, "__code__", None), "co_names", ()),
    ]
    found = (getattr(owner, name, None) for name in names for owner in (cls, nn.functional))
    files = (each.__code__.co_filename for each in found if isinstance(each, FunctionType))
    return all(owner_of(file) is Owner.TORCH for file in files)


def is_from_torch_nn(definition: object) -> bool:
    """Whether a class or a function is one of those behind torch's own layers and containers."""
    return str(getattr(definition, "__module__", "")).startswith("torch.nn.modules.")


def is_stock(module: nn.Module) -> bool:
    """Whether its class is one of torch's own layers or containers."""
    return is_from_torch_nn(type(module))


def runs_stock_forward(module: nn.Module) -> bool:
    """Whether its `forward` is torch's own, as that of a subclass of `Sequential` may be."""
    return is_from_torch_nn(type(module).forward)


def is_layer_class(cls: type) -> bool:
    """Whether it is one of torch's layers, and no container that users fill."""
    return is_from_torch_nn(cls) and not cls.__module__.endswith((".container", ".module"))


def is_leaf_layer(module: nn.Module) -> bool:
    """Whether it is a module of torch's with no children, and so runs none of the user's code."""
    return type(module).__module__.startswith("torch.") and next(module.children(), None) is None
