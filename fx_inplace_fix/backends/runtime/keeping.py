"""The guard's saved-tensor hooks. They run for every saved tensor, so common cases come first."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import call
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from ...compat import torch_private as private
from ...compat.torch_private import base_of, data_address, version_of
from ...effects.tensors import is_filled_later, is_parameter, root_of, storage_of
from ...errors import InplaceError
from ...ir.advice import VERSION_ERROR
from .scopes import Hooks
from .snapshots import Loan, differs, share, snapshot
from .weights import Weights, outside_write_error, watched_in_place_of

Witness = Callable[[Tensor], Callable[[], str]]


def keeping_hooks(weights: Weights, strict: bool) -> Hooks:
    """A packed tensor is its copy, or (check, *arguments, copy).

    Python frees a tuple from its end. So the copy goes before any loan, which then has nothing to
    copy. With `strict`, a parameter that is written between calls is an error.
    """
    seen, number, may_be_sharded = weights.seen, weights.calls, private.may_be_sharded()

    def pack(tensor: Tensor) -> Any:
        root = base_of(tensor)
        if root is None:
            root = tensor
            if type(tensor) is Tensor and tensor.requires_grad and tensor.ndim > 1:
                copy = share(tensor)
                return snapshot(tensor) if copy is None else copy
        if type(root) is not Tensor and (type(root) is Parameter or is_parameter(root)):
            return pack_weight(tensor, root)
        if tensor.requires_grad:
            return snapshot(tensor)
        if tensor is root and is_filled_later(tensor):
            return _unchanged, tensor, version_of(tensor), _beside_rrelu, tensor
        copy = snapshot(tensor)
        return _original, Loan.of(tensor), weakref.ref(tensor), copy

    def pack_weight(view: Tensor, weight: Tensor) -> Any:
        is_usual = type(weight) is Parameter and not may_be_sharded
        watched = None if is_usual else watched_in_place_of(weight)
        if watched is not None:
            error = partial(outside_write_error, weight)
            return (
                (_unchanged, watched, version_of(watched), error, view) if strict else view.clone()
            )
        copy = share(view)
        if copy is None:
            copy = weights.plain_copy(view, weight)
            if storage_of(weight) is None:
                return copy
        if not strict:
            return copy
        seen[id(weight)] = weakref.ref(weight)
        return check_weight, view, weight, version_of(weight), copy

    def check_weight(view: Tensor, weight: Tensor, version: int, copy: Tensor) -> Tensor:
        if version_of(weight) != version or data_address(view) != data_address(copy):
            weights.check(copy, view, weight, version, number)
        return copy

    return pack, _unpack


def _unpack(packed: Any) -> Tensor:
    if type(packed) is tuple:
        return call(*packed)
    if version_of(packed):
        raise InplaceError(f"{VERSION_ERROR}: an earlier backward pass wrote to it.")
    return packed


def over(hooks: Hooks, below: Hooks, witnesses: Sequence[Witness]) -> Hooks:
    """`hooks`, with each copy handed on to the hooks `below`, which may move it or drop it."""

    def pack(tensor: Tensor) -> Any:
        packed = hooks[0](tensor)
        if type(packed) is not tuple:
            return None, None, below[0](packed)
        if not is_parameter(root_of(tensor)):
            return packed[:-1], None, below[0](packed[-1])
        # A weight's own copy stays, for the check. It shares the weight's memory.
        return packed, [witness(tensor) for witness in witnesses], below[0](packed[-1])

    def unpack(packed: Any) -> Tensor:
        check, reports, kept = packed
        if reports is None:
            copy = below[1](kept)
            return copy if check is None else check[0](*check[1:], copy)
        try:
            call(*check)
        except InplaceError as error:
            raise InplaceError("".join([str(error), *(report() for report in reports)])) from None
        return below[1](kept)

    return pack, unpack


def _original(loan: Loan | None, reference: Any, copy: Tensor) -> Tensor:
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
    watched: Tensor, version: int, error: Callable[[], Exception], saved: Tensor
) -> Tensor:
    if version_of(watched) != version:
        raise error()
    return saved


def _beside_rrelu() -> InplaceError:
    return InplaceError(f"{VERSION_ERROR}, in a function that calls `rrelu`. Clone it first.")
