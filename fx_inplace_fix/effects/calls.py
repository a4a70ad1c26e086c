"""How a call is named and taken apart, for functions, tensor methods and layers alike."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from itertools import chain, count
from types import FunctionType
from typing import Any

import torch
from torch import Size, Tensor, nn

from ..compat.new_types import FrozenDict
from ..compat.signatures import signature_of
from ..compat.torch_private import OPERATORS, schemas_of

Op = Callable[..., Any]
"""What a call runs: one of torch's functions or methods, a layer, or a custom Function's class."""
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# Arguments and layer attributes that change what a call saves, writes or returns.
SWITCHES = (
    "inplace",
    "training",
    "max_norm",
    "use_input_stats",
    "track_running_stats",
    "return_indices",
    "need_weights",
)
# They update running statistics, which their schemas do not declare.
NATIVE_NORMS = torch.batch_norm, torch.native_batch_norm, torch.instance_norm

_METHODS: dict[Any, str] = {
    method: name
    for name in sorted(dir(Tensor), key=lambda n: getattr(getattr(Tensor, n), "__name__", "") == n)
    if inspect.isroutine(method := getattr(Tensor, name))
}


@cache
def name_of(function: Callable[..., Any]) -> str:
    """`Tensor.add_`, `Tensor.T`, `torch.add` or `F.relu`."""
    if isinstance(function, OPERATORS):
        return f"ops.{function}"
    if function in _METHODS:
        return f"Tensor.{_METHODS[function]}"
    name = getattr(function, "__name__", type(function).__name__)
    if name in ("__get__", "__set__"):
        attribute = function.__self__  # type: ignore[attr-defined]
        name = getattr(attribute, "__name__", None) or attribute.fget.__name__
        return f"Tensor.{name}" if is_attribute(function) else f"Tensor.{name} ="
    return (
        f"F.{name}"
        if getattr(function, "__module__", None) == "torch.nn.functional"
        else f"torch.{name}"
    )


def is_attribute(function: Callable[..., Any]) -> bool:
    return getattr(function, "__name__", None) == "__get__"


def is_method(callee: Op) -> bool:
    """Whether it is a method of `Tensor`. Indexing and attributes do not count."""
    if isinstance(callee, nn.Module) or is_attribute(callee):
        return False
    name = name_of(callee)
    return name.startswith("Tensor.") and name not in ("Tensor.__getitem__", "Tensor.__setitem__")


@cache
def apply_of(function: Any) -> Callable[..., Any]:
    """The callee that stands for `function.apply`, a custom Function's.

    fx prints every `apply` under one name, and cannot find it again.
    """

    def apply(*args: Any) -> Any:
        return function.apply(*args)

    apply.__name__ = apply.__qualname__ = function.__name__
    apply.__module__ = "apply"
    apply.function = function  # type: ignore[attr-defined]
    return apply


@cache
def short_name(function: Callable[..., Any]) -> str:
    return name_of(function).partition(".")[2]


@cache
def _parameters(function: Callable[..., Any]) -> tuple[list[str], dict[str, Any]]:
    """The positional names and the defaults, where Python knows them or a switch needs them."""
    if function in NATIVE_NORMS:
        schema = schemas_of(getattr(torch.ops.aten, function.__name__).default)[0]
        return [argument.name for argument in schema.arguments], {}
    if not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
        return [], {}
    parameters = signature_of(function).parameters.values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return names, {p.name: p.default for p in parameters if p.default is not p.empty}


def slots_of(callee: Op, args: Args, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments by parameter name where Python knows the names, else by position."""
    if isinstance(callee, nn.Module):
        callee, args = type(callee).forward, (None, *args)
    names, defaults = _parameters(callee)
    slots = dict(zip(chain(names, map(str, count(len(names)))), args))
    return defaults | slots | dict(kwargs)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):  # A union would be built anew in each call.
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, (dict, FrozenDict)):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, slice):
        yield from tensors_in((value.start, value.stop, value.step))


def map_leaves(convert: Callable[[Any], Any], value: Any) -> Any:
    """Applies `convert` to what the plain containers of an op's arguments hold."""
    if type(value) in (list, tuple):
        return type(value)([map_leaves(convert, item) for item in value])
    if type(value) is dict:
        return {key: map_leaves(convert, item) for key, item in value.items()}
    if type(value) is FrozenDict:
        return FrozenDict(map_leaves(convert, dict(value)))
    if type(value) is slice:
        return slice(*map_leaves(convert, (value.start, value.stop, value.step)))
    if isinstance(value, tuple) and next(tensors_in(value), None) is not None:
        items = [map_leaves(convert, item) for item in value]
        return rebuild_sequence(type(value), items, getattr(value, "__dict__", {}))
    return convert(value)


def rebuild_sequence(kind: Any, items: list[Any], attributes: Mapping[str, Any]) -> Any:
    """A list or tuple of class `kind`. A constructor of its own would change the items again."""
    if kind in (list, tuple, Size) or hasattr(kind, "n_fields"):  # The last: torch's result types.
        return kind(items)
    if issubclass(kind, tuple):
        made = tuple.__new__(kind, items)
    else:
        made = list.__new__(kind)
        list.extend(made, items)
    if attributes:
        vars(made).update(attributes)
    return made


def leaves_in(value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return leaves


def map_tensors(convert: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: convert(leaf) if isinstance(leaf, Tensor) else leaf, value)


def state_of(layer: nn.Module) -> dict[str, Tensor]:
    """A layer's own tensors, under slots that cannot clash with its arguments'."""
    named = [*layer.named_parameters(remove_duplicate=False), *layer.named_buffers()]
    return {f".{name}": tensor for name, tensor in named}


def key_of(callee: Op, slots: Mapping[str, Any]) -> str:
    """The call's row in the table of effects, such as `nn.Dropout inplace training`."""
    if isinstance(callee, nn.Module):
        name, slots = f"nn.{type(callee).__name__}", {**vars(callee), **slots}
    else:
        name = name_of(callee)
    on = (s for s in SWITCHES if (value := slots.get(s)) is not None and value is not False)
    if "dropout" in name.lower() and type(slots.get("p")) in (int, float) and not slots["p"]:
        on = (switch for switch in on if switch != "training")  # It drops nothing, as in eval mode.
    return " ".join((name, *on))


def form_of(slots: Mapping[str, Any]) -> str:
    """Tells `x.max()` and `x.max(y)` from `x.max(dim)`, which returns something else."""
    has_options = any(next(tensors_in(value), None) is None for value in slots.values())
    return f" ({len([*tensors_in(slots)])} tensors{' and options' if has_options else ''})"


def out_of_place(
    function: Callable[..., Any], kwargs: Mapping[str, Any]
) -> tuple[Callable[..., Any], dict[str, Any]] | None:
    """The call that by PyTorch's naming gives the same values without a write."""
    if kwargs.get("inplace"):
        return function, {**kwargs, "inplace": False}
    name = short_name(function)
    if not name.endswith("_"):
        return None
    plain = f"__{name[3:]}" if name.startswith("__i") else name[:-1]
    owner = Tensor if function in _METHODS else inspect.getmodule(function)
    twin = getattr(owner, plain, None)
    return None if twin is None else (twin, dict(kwargs))
