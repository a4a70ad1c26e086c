"""Which tensors a call is about to write, known before it runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..compat.torch_private import OPERATORS, schemas_of
from . import table
from .calls import NATIVE_NORMS, Args, key_of, name_of, short_name, slots_of, tensors_in

Finder = Callable[[tuple[Any, ...], Mapping[str, Any]], list[Tensor]]

MAKES_LEAF = frozenset({"requires_grad_", "requires_grad ="})
SPLITS = frozenset({"split", "split_with_sizes", "chunk", "unbind"})
# The parameter that each collective fills. Collectives need a process group, so no sample has them.
COLLECTIVES = {
    **dict.fromkeys(("all_reduce", "broadcast", "reduce", "recv", "irecv", "scatter"), "tensor"),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_tensor", "all_to_all_single"), "output"),
    **dict.fromkeys(("all_gather_into_tensor", "all_gather_single"), "output_tensor"),
    "all_reduce_coalesced": "tensors",
    "all_gather": "tensor_list",
    "all_to_all": "output_tensor_list",
    "gather": "gather_list",
}
# These end in an underscore, but change a flag or move the memory, and no value.
_NOT_WRITES = {"requires_grad_", "detach_", "share_memory_", "rename_"}


def written_by(function: Callable[..., Any], args: Args, kwargs: Mapping[str, Any]) -> list[Tensor]:
    finder = finder_for(function)
    written = finder(args, kwargs) if finder else []
    return written if kwargs.get("out") is None else [*written, *tensors_in(kwargs["out"])]


def is_recorded(function: Callable[..., Any], args: Args, kwargs: Mapping[str, Any]) -> bool:
    """Whether autograd records a call's writes. Some functions write under their own `no_grad`."""
    return (
        torch.is_grad_enabled()
        and any(tensor.requires_grad for tensor in tensors_in((args, kwargs)))
        and getattr(function, "__module__", None) != "torch.nn.init"
        and not (kwargs.get("max_norm") or is_collective(function))
        and not unread_by(function, args, kwargs)
    )


@cache
def changes_shape(name: str) -> bool:
    """Whether the op of this name changes a tensor's shape or strides in place."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = (getattr(packet, overload) for overload in getattr(packet, "overloads", list)())
    return any(torch.Tag.inplace_view in overload.tags for overload in overloads)


def is_collective(function: Callable[..., Any]) -> bool:
    module = getattr(function, "__module__", None) or ""
    return module.startswith("torch.distributed") and function.__name__ in COLLECTIVES


@cache
def finder_for(function: Callable[..., Any]) -> Finder | None:
    """How to find what `function` writes, `out=` apart. None if it never writes."""
    function = _public_form(function)
    name = short_name(function)
    if isinstance(function, OPERATORS):
        return _by_schema(function)
    if is_collective(function):
        return lambda args, kwargs: _in_slot(
            getattr(function, "__wrapped__", function), COLLECTIVES[name], args, kwargs
        )
    if name.endswith("_") and not name.endswith("__") and name not in _NOT_WRITES:
        return lambda args, kwargs: [*tensors_in(args[0] if args else next(iter(kwargs.values())))]
    if name_of(function) in _measured_writers():
        return lambda args, kwargs: _by_table(function, args, kwargs)
    return None


def unread_by(function: Callable[..., Any], args: Args, kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The running statistics that a call updates. It saves them, but backward never reads them."""
    function = _public_form(function)
    if isinstance(function, OPERATORS) and "batch_norm" in str(function):
        return written_by(function, args, kwargs)
    if name_of(function) not in _measured_writers("unseen"):
        return []
    return _by_table(function, args, kwargs, "unseen")


@cache
def _public_form(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.batch_norm` for `aten.batch_norm`, whose schema hides its writes."""
    name = str(function).removesuffix(".default") if isinstance(function, OPERATORS) else ""
    return next((norm for norm in NATIVE_NORMS if name == f"aten.{norm.__name__}"), function)


@cache
def _measured_writers(fact: str = "writes") -> frozenset[str]:
    return frozenset(key.split()[0] for key in table.keys_with(fact))


def _by_table(
    function: Callable[..., Any],
    args: Args,
    kwargs: Mapping[str, Any],
    fact: str = "writes",
) -> list[Tensor]:
    slots = slots_of(function, args, kwargs)
    effects = table.row(key_of(function, slots))
    return [*tensors_in([slots.get(slot) for slot in getattr(effects, fact, ())])]


def _in_slot(
    function: Callable[..., Any], slot: str, args: Args, kwargs: Mapping[str, Any]
) -> list[Tensor]:
    return [*tensors_in(slots_of(function, args, kwargs).get(slot, args[:1]))]


def _by_schema(operator: Any) -> Finder | None:
    mutable = {
        (None if argument.kwarg_only else position, argument.name)
        for schema in schemas_of(operator)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    }

    def find(args: Args, kwargs: Mapping[str, Any]) -> list[Tensor]:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        return [*tensors_in([given.get(position, given.get(name)) for position, name in mutable])]

    return find if mutable else None
