"""Accepts a module or a plain function as the model. For anything else, says what to pass."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..compat import torch_private as private
from ..errors import UsageError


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
    return model.function if isinstance(model, FunctionModel) else model.forward


def as_module(model: Any) -> nn.Module:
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
    if type(model).forward is nn.Module.forward and "forward" not in vars(model):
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
