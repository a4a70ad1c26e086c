"""Mends, in running code, the writes that PyTorch refuses in forward."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import nullcontext
from enum import Enum
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ...capture.state import reachable, replace_tensors
from ...compat import torch_private as private
from ...effects.calls import map_tensors, short_name, tensors_in
from ...effects.tensors import is_parameter, root_of
from ...effects.writes import MAKES_LEAF, SPLITS, finder_for, is_recorded, written_by
from ...errors import InplaceError, is_refusal
from ...ir.advice import ADVICE
from ...ir.hazard import UNDECIDED, Cause
from ...ir.site import Spot, call_model, here, place_of, spot
from ..graph.ops import write_out
from .histories import Histories
from .snapshots import unshare

_BACKWARD = torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad
# These ask about the leaf itself, and not about its values.
_ABOUT_LEAF = frozenset({"grad", "grad =", "is_leaf", *MAKES_LEAF})
_RESIZERS = "resize", "addbmm_"  # The second grows its target to the shape of the product.
_MODEL_CALLS = getattr(*private.MODULE_CALL).__code__, call_model.__code__


class _Role(Enum):
    PLAIN = "needs no look while nothing is redirected"
    WRITER = "needs none either if it writes to ordinary tensors"
    SPECIAL = "always needs a look"


class _Roles(dict[Any, _Role]):
    def __missing__(self, function: Any) -> _Role:
        name = short_name(function)
        if name in SPLITS | MAKES_LEAF or name.startswith(_RESIZERS) or function in _BACKWARD:
            return self.setdefault(function, _Role.SPECIAL)
        return self.setdefault(function, _Role.WRITER if finder_for(function) else _Role.PLAIN)


_roles, _PLAIN, _SPECIAL = _Roles(), _Role.PLAIN, _Role.SPECIAL


class Mender(TorchFunctionMode):
    """Decides before each call: catching the error and retrying would shift the random stream."""

    def __init__(self, on_mend: Callable[[Cause, Tensor, Any], Any] | None = None) -> None:
        super().__init__()
        self.on_mend = on_mend
        self.is_on = self.was_needed = False
        self.write_under_passed: Spot | None = None
        self.first_node = private.next_node_number()

    @cached_property
    def histories(self) -> Histories:
        """Made on first use, because in most guarded calls the mender stays off."""
        return Histories()

    @cached_property
    def own_leaves(self) -> WeakIdKeyDictionary:
        """Leaves made under this mode: True if by a model, or else the instruction that did."""
        return WeakIdKeyDictionary()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling():
            return function(*args, **(kwargs or {}))
        role, histories = _roles[function], self.histories
        if role is _SPECIAL or histories.redirecting:
            return self._call(function, args, kwargs or {})
        if not kwargs:
            if role is _PLAIN:
                return function(*args)
            kwargs = {}
        elif kwargs.get("out") is not None or "requires_grad" in kwargs:
            return self._call(function, args, kwargs)
        if role is _PLAIN or histories.is_ordinary_write(function, args, kwargs):
            return function(*args, **kwargs)
        return self._call(function, args, kwargs)

    def redirected(self, value: Any) -> Any:
        return map_tensors(self.histories.current, value) if self.histories.redirecting else value

    def before_function(self, function: Any, args: Any) -> bool:
        """Frees the input of a Function that marks it dirty. Returns whether there was a need."""
        methods = function.forward, function.setup_context
        names = (getattr(getattr(method, "__code__", None), "co_names", ()) for method in methods)
        target = next(tensors_in(self.redirected(args)), None)
        if (
            target is None
            or not torch.is_grad_enabled()
            or not any("mark_dirty" in n for n in names)
        ):
            return False
        if not is_parameter(root_of(target)):
            self._prepare(target, function, recorded=True)
        return self.was_needed

    def explain(self, error: BaseException) -> None:
        """Raises a clearer error if `error` is about a passed-through view that went stale."""
        if self.histories.views and is_refusal(error) and "its base" in str(error):
            at = f" at {place_of(self.write_under_passed)}" if self.write_under_passed else ""
            raise InplaceError(
                f"A write{at} changes a tensor that a custom "
                "Function or a backward hook has passed through, and what that passed on is used "
                "afterwards. Whether its backward belongs before or after the write is open. "
                "To use the old values there, give the Function or the hooked layer a `.clone()`. "
                "To use the new ones, call it after the write."
            ) from error

    def hand_over(self, output: Any, holders: Any) -> Any:
        """Ends a call: `output` and the tensors that it stored in `holders` get their histories."""
        if "histories" not in vars(self):
            return output
        histories = self.histories
        if self.was_needed:
            output = self.redirected(output)
            replace_tensors(reachable([output], through_code=False), histories.current)
        if any(leaf in self.own_leaves for leaf, _ in histories.leaves.values()):
            replace_tensors(
                reachable(holders, through_code=False),
                lambda tensor: (
                    histories.current(tensor) if root_of(tensor) in self.own_leaves else tensor
                ),
            )
        try:
            for tensor in tensors_in(output) if self.histories.views else ():
                _ = tensor.grad_fn  # Raises for a stale view, which the caller would meet next.
        except RuntimeError as error:
            self.explain(error)
        return output

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = short_name(function)
        if function in _BACKWARD:  # Gradients are asked for the leaf itself.
            args = (self.redirected(args[0]), *args[1:])
            if not _in_model_call():
                self.histories.end_step()
            return function(*args, **kwargs)
        if name not in _ABOUT_LEAF:
            self._check_function_inputs(args)
            args, kwargs = self.redirected((args, kwargs))
        if written := written_by(function, args, kwargs):
            return self._write(function, args, kwargs, written)
        result = function(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            self.histories.note_views(args[0], tensors_in(result))
        if name in SPLITS:
            self.histories.note_split(next(tensors_in((args, kwargs))))
        elif name in MAKES_LEAF or kwargs.get("requires_grad"):
            self.own_leaves[args[0] if name in MAKES_LEAF else result] = (
                _in_model_call() or spot()[0]
            )
        return result

    def _write(self, function: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        recorded = is_recorded(function, args, kwargs)
        stale = [view for target in written for view in self._prepare(target, function, recorded)]
        args, kwargs = self.redirected((args, kwargs))
        out = kwargs.get("out")
        if recorded and out is not None:
            self._mended(Cause.OUT_ARGUMENT, written[-1], function)
            result = function(*args, **{key: item for key, item in kwargs.items() if key != "out"})
            if isinstance(out, Tensor):
                return write_out(out, result)
            return type(result)([write_out(*pair) for pair in zip(out, result)])
        # A write that changes no history need not make a view stale. That takes the version check
        # away, so it is only for memory whose every save the guard has seen.
        kept = [] if recorded or private.in_function_forward() else [*filter(self._is_new, stale)]
        if kept:
            self._mended(Cause.PASSED_THROUGH, kept[0], function)
        with private.versions_kept(tuple(kept)) if kept else nullcontext():
            return function(*args, **kwargs)

    def _is_new(self, view: Tensor) -> bool:
        node = root_of(view).grad_fn
        return node is not None and private.node_number(node) >= self.first_node

    def _prepare(self, target: Tensor, function: Any, recorded: bool) -> list[Tensor]:
        """Makes `target` writable. Returns the passed-through views that would go stale."""
        unshare(target)
        could_refuse = recorded and (target.is_leaf or private.base_of(target) is not None)
        if cause := self.histories.cause_of(target) if could_refuse else None:
            leaf, made_at, now = root_of(target), self.own_leaves.get(root_of(target)), spot()[0]
            if cause is Cause.LEAF and leaf.grad is not None and not _in_model_call():
                cause = Cause.PARAMETER  # A hand-written update that lacks its `no_grad`.
            self._mended(cause, target, function)
            if cause in UNDECIDED:
                write = f"`{short_name(function)}` at {here()}"
                raise InplaceError(f"{write} has no single right meaning. {ADVICE[cause]}")
            is_own = made_at is True or bool(made_at and now and made_at[0] is now[0])
            self.histories.make_writable(target, is_own)
        stale = self.histories.note_write(target)
        self.was_needed |= self.histories.has_written_split
        if stale:
            self.write_under_passed = spot()
        return stale

    def _check_function_inputs(self, args: Any) -> None:
        leaves = self.histories.leaves
        inputs = tensors_in(args) if leaves and private.in_function_forward() else ()
        if any(id(root_of(tensor)) in leaves for tensor in inputs):
            raise InplaceError(
                f"A custom Function reads, at {here()}, a leaf that was written earlier, and its "
                "gradient would skip that write. Call it as `TheFunction.apply(...)` and not "
                "through a stored alias of `apply`, or clone the leaf before the write."
            )

    def _mended(self, cause: Cause, target: Tensor, function: Any) -> None:
        self.was_needed = True
        if self.on_mend is not None:
            self.on_mend(cause, target, function)


private.never_compile(Mender.__torch_function__)


def _in_model_call() -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code not in _MODEL_CALLS:
        frame = frame.f_back
    return frame is not None
