"""True gradients by the plainest means: copy everything. It shares no logic with the repairs."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from ..compat import patches
from ..compat.torch_private import base_of, hide_from_checkpoints
from ..effects.calls import Args, Kwargs, Op, map_tensors, short_name
from ..effects.writes import MAKES_LEAF, SPLITS
from ..ir.site import is_ours

_weights: WeakKeyDictionary[torch.UntypedStorage, Tensor] = WeakKeyDictionary()
"""For the memory of each clone of a weight, that weight."""


def _is_filled_later(tensor: Tensor) -> bool:
    """Call this in a pack hook. `rrelu` saves its noise first, and only then draws it."""
    if tensor.requires_grad or not tensor.is_floating_point():
        return False
    frame: Any = sys._getframe(1)
    while frame is not None and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and not _RRELU.isdisjoint(frame.f_code.co_names)


_RRELU = frozenset({"rrelu", "rrelu_", "rrelu_with_noise", "rrelu_with_noise_"})


def _clone(tensor: Tensor) -> Tensor:
    if _is_filled_later(tensor):
        return tensor
    with torch.enable_grad():  # Inside `torch.func`, outer transforms need the copy's history.
        copy = tensor.clone().detach_()
    if type(tensor) is nn.Parameter and tensor.layout is torch.strided:
        _weights[copy.untyped_storage()] = tensor
    return copy


_HOOKS = _clone, lambda copy: copy
hide_from_checkpoints(_clone, None)


class BackwardHookFunction(torch.autograd.Function):
    """Replaces torch's `BackwardHookFunction`, and returns clones instead of views.

    Keep the name: torch finds the node by it.
    """

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        copies = tuple(tensor.clone() for tensor in tensors)
        ctx.mark_non_differentiable(*(c for c, t in zip(copies, tensors) if not t.requires_grad))
        return copies

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


_copy_for_hooks = BackwardHookFunction.apply


@contextmanager
def clone_on_save(copy_views: bool = False) -> Iterator[None]:
    """Clones each saved tensor at once, and runs checkpointed functions as ordinary ones."""

    def on_function(apply: Any, function: type, /, *args: Any, **kwargs: Any) -> Any:
        if function is CheckpointFunction:
            return args[0](*args[2:])
        if copy_views and function.__name__ == BackwardHookFunction.__name__:
            return _copy_for_hooks(*args)
        output = apply(*args, **kwargs)
        return map_tensors(_copy_if_view, output) if copy_views else output

    handlers = {
        patches.FUNCTION_APPLY: on_function,
        patches.FORBID_HOOKS: lambda forbid, *why: None,
        patches.PUSH_HOOKS: lambda push, *theirs: push(*_HOOKS),
    }
    with patches.Intercepted(handlers), torch.autograd.graph.saved_tensors_hooks(*_HOOKS):
        yield


@contextmanager
def refusals_avoided() -> Iterator[None]:
    """Also makes no tensor that refuses a write. Its copies may change the forward."""
    with clone_on_save(copy_views=True), _Writable():
        yield


def isolate_functions(outputs: list[Tensor]) -> None:
    """Gives each custom Function's backward gradients of its own, and its weights themselves."""
    seen, pending = set(), [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [parent for parent, _ in node.next_functions]
        if isinstance(node, BackwardCFunction):
            node.register_prehook(lambda gradients: map_tensors(Tensor.clone, gradients))
            members = {"__slots__": (), "saved_tensors": property(_saved_with_weights)}
            node.__class__ = type(type(node).__name__, (type(node),), members)


def _saved_with_weights(context: Any) -> tuple[Any, ...]:
    def weight_or_copy(copy: Tensor) -> Tensor:
        weight = _weights.get(copy.untyped_storage()) if copy.layout is torch.strided else None
        return weight if weight is not None and torch.equal(weight, copy) else copy

    return map_tensors(weight_or_copy, super(type(context), context).saved_tensors)


def _copy_into(out: Tensor, result: Tensor) -> Tensor:
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _copy_if_view(tensor: Tensor) -> Tensor:
    return tensor if base_of(tensor) is None else tensor.clone()


class _Writable(TorchFunctionMode):
    def __torch_function__(
        self, function: Op, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs, name = dict(kwargs or {}), short_name(function)
        if name in MAKES_LEAF and all(args[1:]) and not args[0].requires_grad:
            return args[0].add_(torch.zeros((), device=args[0].device, requires_grad=True))
        out = kwargs.pop("out", None)
        result = function(*args, **kwargs)
        if isinstance(out, Tensor):
            return _copy_into(out, result)
        if out is not None:
            return type(result)(list(map(_copy_into, out, result)))
        if name in SPLITS:
            return tuple(
                args[0].as_strided(p.shape, p.stride(), p.storage_offset()) for p in result
            )
        return result.clone() if kwargs.get("requires_grad") else result
