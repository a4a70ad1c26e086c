"""The guard's saved-tensor hooks. They run for every saved tensor, so common cases come first."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from ..core import torch_private as private
from ..core.advice import VERSION_ERROR
from ..core.errors import InplaceError
from ..core.tensors import is_filled_later, is_parameter, root_of, storage_of
from ..core.torch_private import base_of, data_address, version_of
from .scopes import Hooks
from .snapshots import Loan, differs, share, snapshot
from .weights import Weights, outside_write_error, watched_in_place_of

Witness = Callable[[Tensor], Callable[[], str]]


def keeping_hooks(weights: Weights, strict: bool) -> Hooks:
    """A packed tensor is its copy, or (copy, check, *arguments of the check).

    With `strict`, a parameter that is written between calls is an error.
    """
    seen, call, may_be_sharded = weights.seen, weights.calls, private.may_be_sharded()

    def pack(tensor: Tensor) -> Any:
        root = base_of(tensor)
        if root is None:
            root = tensor
            if type(tensor) is Tensor and tensor.requires_grad and tensor.ndim > 1:
                copy = share(tensor)
                return snapshot(tensor) if copy is None else copy
        if type(root) is Parameter and not may_be_sharded and (copy := share(tensor)) is not None:
            if not strict:
                return copy
            if id(root) not in seen:
                weights.meet(root)
            return copy, None, tensor, root, version_of(root)
        if is_parameter(root):
            return _keep_weight(tensor, root, weights, strict)
        if tensor.requires_grad:
            return snapshot(tensor)
        if tensor is root and is_filled_later(tensor):
            return tensor, _unchanged, tensor, version_of(tensor), _beside_rrelu
        return snapshot(tensor), _original, weakref.ref(tensor), Loan.of(tensor)

    def unpack(packed: Any) -> Tensor:
        if type(packed) is not tuple:
            if version_of(packed):
                raise InplaceError(f"{VERSION_ERROR}: an earlier backward pass wrote to it.")
            return packed
        if packed[1] is not None:
            return packed[1](packed[0], *packed[2:])
        copy, _, view, weight, version = packed
        if version_of(weight) != version or data_address(view) != data_address(copy):
            weights.check(copy, view, weight, version, call)
        return copy

    return pack, unpack


def over(hooks: Hooks, below: Hooks, witnesses: Sequence[Witness]) -> Hooks:
    """`hooks`, with each copy handed on to the hooks `below`, which may move it or drop it."""

    def pack(tensor: Tensor) -> Any:
        packed = hooks[0](tensor)
        if type(packed) is not tuple:
            return below[0](packed), None, ()
        is_weight = is_parameter(root_of(tensor))
        # A weight's own copy stays, for the check. It shares the weight's memory.
        rest = packed if is_weight else (None, *packed[1:])
        return below[0](packed[0]), rest, [witness(tensor) for witness in witnesses if is_weight]

    def unpack(packed: Any) -> Tensor:
        kept, rest, reports = packed
        try:
            if rest is not None and rest[0] is not None:
                hooks[1](rest)
        except InplaceError as error:
            raise InplaceError("".join([str(error), *(report() for report in reports)])) from None
        copy = below[1](kept)
        return hooks[1]((copy, *rest[1:])) if rest is not None and rest[0] is None else copy

    return pack, unpack


def _keep_weight(view: Tensor, weight: Tensor, weights: Weights, strict: bool) -> Any:
    watched = watched_in_place_of(weight)
    if watched is not None:
        error = partial(outside_write_error, weight)
        return (view, _unchanged, watched, version_of(watched), error) if strict else view.clone()
    copy = share(view)
    if copy is None:
        copy = weights.plain_copy(view, weight)
    if not strict or storage_of(weight) is None:
        return copy
    if id(weight) not in weights.seen:
        weights.meet(weight)
    return copy, None, view, weight, version_of(weight)


def _original(copy: Tensor, reference: Any, loan: Loan | None) -> Tensor:
    """The tensor itself while it is unchanged: a backward may update a buffer that it saved."""
    tensor = reference()
    if tensor is None:
        if "Rrelu" in type(private.running_node()).__name__:
            raise InplaceError(
                "The guard needs to see `rrelu` called by that name, not by an alias."
            )
        return copy
    return copy if tensor.requires_grad or differs(tensor, copy) else tensor


def _unchanged(
    saved: Tensor, watched: Tensor, version: int, error: Callable[[], Exception]
) -> Tensor:
    if version_of(watched) != version:
        raise error()
    return saved


def _beside_rrelu() -> InplaceError:
    return InplaceError(f"{VERSION_ERROR}, in a function that calls `rrelu`. Clone it first.")
