"""Mends, in running code, the writes that PyTorch refuses in forward."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..core import torch_private as private
from ..core.advice import ADVICE
from ..core.errors import InplaceError
from ..core.hazard import Cause
from ..core.places import call_model, here, spot
from ..core.state import reachable, replace_tensors
from ..core.tensors import leaf_refusal, root_of, special_view, storage_of
from ..effects.calls import map_tensors, short_name, tensors_in
from ..effects.writes import SPLITS, finder_for, is_recorded, written_by
from ..repair.ops import copy_to_write, write_out
from .snapshots import unshare

_MAKES_LEAF = frozenset({"requires_grad_", "requires_grad ="})
_BACKWARD = torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad
# These ask about the leaf itself, and not about its values.
_ABOUT_LEAF = frozenset({"grad", "grad =", "is_leaf", *_MAKES_LEAF})
_MODEL_CALLS = getattr(*private.MODULE_CALL).__code__, call_model.__code__


class _Plain(dict[Any, bool]):
    """Whether a function needs no look while nothing is redirected."""

    def __missing__(self, function: Any) -> bool:
        name = short_name(function)
        special = finder_for(function) or name in SPLITS | _MAKES_LEAF
        return self.setdefault(function, not special)


_plain = _Plain()


class _Alias(torch.autograd.Function):
    """The leaf's own memory, under a tensor that is no leaf and no view."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


_alias = _Alias.apply  # Bound now, so that no interception sees it.


class Mender(TorchFunctionMode):
    """Decides before each call: catching the error and retrying would shift the random stream.

    The write still happens in place, so that every alias sees it. What changes is the history of
    the written tensor, which is rebuilt in a form that autograd accepts.
    """

    def __init__(self, on_mend: Callable[[Cause, Tensor, Any], None] | None = None) -> None:
        super().__init__()
        self.on_mend = on_mend
        self.is_on = False
        self.was_needed = False
        self.redirecting = False
        self.leaves: dict[int, tuple[Tensor, Tensor]] = {}
        """Each written leaf, and the tensor that is used in its place."""
        self.own_leaves = WeakIdKeyDictionary()
        self.split: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        """Each storage that has been split, and whether it has been written since."""
        self.passed: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        self.rerouted = WeakIdKeyDictionary()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if _plain[function] and not self.redirecting:
            if not kwargs:
                return function(*args)
            if kwargs.get("out") is None and "requires_grad" not in kwargs:
                return function(*args, **kwargs)
        return self._call(function, args, kwargs or {})

    def note_passed(self, views: list[Tensor]) -> None:
        for view in views:
            known = self.passed.setdefault(_memory_of(view), [])
            known[:] = [*(earlier for earlier in known if earlier() is not None), weakref.ref(view)]

    def redirected(self, value: Any) -> Any:
        return map_tensors(self.current, value) if self.redirecting else value

    def hand_over(self, output: Any, holders: Any) -> Any:
        """Ends a call: `output` and the tensors that it stored in `holders` get their histories."""
        if not self.redirecting:
            return output
        output = self.redirected(output)
        replace_tensors(reachable([output], through_code=False), self.current)
        if any(leaf in self.own_leaves for leaf, _ in self.leaves.values()):
            replace_tensors(reachable(holders, through_code=False), self._current_if_own)
        return output

    def _current_if_own(self, tensor: Tensor) -> Tensor:
        return self.current(tensor) if root_of(tensor) in self.own_leaves else tensor

    def current(self, tensor: Tensor) -> Tensor:
        """The tensor to use for `tensor`, after the writes that have been mended."""
        root = root_of(tensor)
        if id(root) in self.leaves:
            copy = self.leaves[id(root)][1]
            return copy if tensor is root else _same_view(tensor, root, copy)
        if root is not tensor and special_view(tensor):
            storage = _memory_of(tensor)
            if tensor in self.rerouted or (self.split.get(storage) and storage not in self.passed):
                return _same_view(tensor, root, root)
        return tensor

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = short_name(function)
        if function in _BACKWARD:
            return self._backward(function, args, kwargs)
        if name not in _ABOUT_LEAF:
            self._check_function_inputs(args)
            args, kwargs = self.redirected((args, kwargs))
        written = written_by(function, args, kwargs)
        if written:
            return self._write(function, args, kwargs, written)
        result = function(*args, **kwargs)
        if name in SPLITS:
            self.split.setdefault(_memory_of(next(tensors_in((args, kwargs)))), False)
        elif name in _MAKES_LEAF or kwargs.get("requires_grad"):
            made = args[0] if name in _MAKES_LEAF else result
            self.own_leaves[made] = _in_module_call() or spot()[0]
        return result

    def _write(self, function: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        recorded = is_recorded(function, args, kwargs)
        for target in written:
            unshare(target)
            if recorded and (target.is_leaf or private.base_of(target) is not None):
                self._make_writable(target, function)
            if self.split and self.split.get(storage := _memory_of(target)) is False:
                self.split[storage] = self.redirecting = self.was_needed = True
        args, kwargs = self.redirected((args, kwargs))
        out = kwargs.get("out")
        if not recorded or out is None:
            return function(*args, **kwargs)
        self._mended(Cause.OUT_ARGUMENT, written[-1], function)
        result = function(*args, **{key: item for key, item in kwargs.items() if key != "out"})
        if isinstance(out, Tensor):
            return write_out(out, result)
        return type(result)([write_out(*pair) for pair in zip(out, result)])

    def _make_writable(self, target: Tensor, function: Any) -> None:
        leaf, view = leaf_refusal(target), special_view(target)
        if not (leaf or view):
            return
        root, storage = root_of(target), _memory_of(target)
        if leaf and root.grad is not None and not _in_module_call():
            leaf = Cause.PARAMETER  # A hand-written update that lacks its `no_grad`.
        if view and storage in self.passed:
            view = Cause.PASSED_THROUGH
        self._mended(leaf or view, target, function)  # type: ignore[arg-type]
        if leaf is Cause.PARAMETER:
            raise parameter_error(f"`{short_name(function)}` at {here()}")
        is_piece = view is Cause.SPLIT_OUTPUT and storage in self.split
        # A custom backward lives in these views' histories, and must stay on the gradient's path.
        through = [] if not view or is_piece else [*self._passed_into(target), target]
        histories = [tensor.clone() for tensor in through]
        if leaf:
            self._replace_leaf(root)
        if is_piece:
            self.split[storage] = self.redirecting = True
        for tensor in through:
            if tensor.output_nr == 0 and not leaf:
                private.set_view_origin(tensor, private.ViewOrigin.DEFAULT)
            else:
                self.rerouted[tensor] = self.redirecting = True
        for tensor, history in zip(through, histories):
            self.current(tensor).copy_(history)

    def _passed_into(self, target: Tensor) -> list[Tensor]:
        """The live outputs of hooks and Functions that `target` is a view of, oldest first."""
        end = root_of(target).grad_fn
        ancestors, pending = set(), [target.grad_fn]
        while pending:
            node = pending.pop()
            if node is not None and node not in ancestors:
                if end is None or private.node_number(node) > private.node_number(end):
                    ancestors.add(node)
                    pending += [parent for parent, _ in node.next_functions]
        views = (reference() for reference in self.passed.get(_memory_of(target), ()))
        live = (v for v in views if v is not None and v is not target and special_view(v))
        return [view for view in live if _history_of(view) in ancestors]

    def _replace_leaf(self, leaf: Tensor) -> None:
        made_at, now = self.own_leaves.get(leaf), spot()[0]
        is_own = made_at is True or bool(made_at and now and made_at[0] is now[0])
        self.leaves[id(leaf)] = leaf, _alias(leaf) if is_own else copy_to_write(leaf)
        self.redirecting = True

    def _backward(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Gradients are asked for the leaf itself, and afterwards an optimizer may step it."""
        args = (self.redirected(args[0]), *args[1:])
        if not _in_module_call():
            self.leaves.clear()
            self.redirecting = bool(self.rerouted) or any(self.split.values())
        return function(*args, **kwargs)

    def _check_function_inputs(self, args: Any) -> None:
        if self.leaves and private.in_function_forward():
            if any(id(root_of(tensor)) in self.leaves for tensor in tensors_in(args)):
                raise InplaceError(
                    f"A custom Function reads, at {here()}, a leaf that was written earlier, and "
                    "its gradient would skip that write. Call it as `TheFunction.apply(...)` and "
                    "not through a stored alias of `apply`, or clone the leaf before the write."
                )

    def _mended(self, cause: Cause, target: Tensor, function: Any) -> None:
        self.was_needed = True
        if self.on_mend is not None:
            self.on_mend(cause, target, function)


def parameter_error(write: str) -> InplaceError:
    return InplaceError(f"{write} writes to a leaf that is being trained. {ADVICE[Cause.PARAMETER]}")


def _same_view(view: Tensor, root: Tensor, new_root: Tensor) -> Tensor:
    """The part of `new_root` that `view` is of `root`, as a view that may be written."""
    if root.is_complex() and not view.is_complex():
        root, new_root = torch.view_as_real(root), torch.view_as_real(new_root)
    elif view.is_complex() and not root.is_complex():
        return torch.view_as_complex(_same_view(torch.view_as_real(view.detach()), root, new_root))
    offset = view.storage_offset() - root.storage_offset() + new_root.storage_offset()
    return new_root.as_strided(view.shape, view.stride(), offset)


def _memory_of(tensor: Tensor) -> Any:
    storage = storage_of(tensor)
    return Mender if storage is None else storage  # Any weak key serves for those with none.


def _history_of(view: Tensor) -> Any:
    try:
        return view.grad_fn
    except RuntimeError:  # An earlier write has made it stale.
        return None


def _in_module_call() -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code not in _MODEL_CALLS:
        frame = frame.f_back
    return frame is not None
