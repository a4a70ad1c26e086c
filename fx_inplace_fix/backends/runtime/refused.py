"""Repairs, in running code, the writes that PyTorch refuses in forward."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...capture.state import reachable, replace_tensors
from ...compat import frames, messages
from ...compat import torch_private as private
from ...effects.calls import Args, Kwargs, Op, map_tensors, short_name, tensors_in
from ...effects.tensors import is_parameter, root_of, storage_of
from ...effects.writes import MAKES_LEAF, SPLITS, is_recorded
from ...errors import InplaceError
from ...ir.causes import UNDECIDED, Cause
from ...ir.rules import RULES
from ...ir.site import Spot, call_model, here, place_of, spot
from .causes import lost_update
from .causes.choices import error_with_choices
from .policy import ScopeState
from .rebasing import ViewRebasing
from .writes import PendingWrite

# These ask about the leaf itself, and not about its values.
_ABOUT_LEAF = frozenset({"grad", "grad =", "is_leaf", *MAKES_LEAF})
Perform = Callable[..., Any]


class RefusedWrites:
    """Makes each refused write legal just before it runs, and redirects the ops that follow.

    It decides before each call, because catching the error and trying again would shift the
    random stream. Nested scopes share one, so that an inner call sees the outer's stand-ins.
    """

    def __init__(self) -> None:
        self.views = ViewRebasing()
        self.was_needed = False
        self.first_node = private.next_node_number()
        self.own_leaves = WeakIdKeyDictionary()
        """The leaves that were made in the scope: True if by a model, or else by which code."""
        self.differentiated = WeakIdKeyDictionary()
        """The tensors that a backward pass in the scope was asked about."""
        self.shown: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """The memory that a forward hook has been given."""
        self.is_in_hooked_layer = False
        """Whether one of torch's layers is running, whose forward hooks have yet to see it."""
        self.write_under_passed: Spot | None = None

    def redirected(self, value: Any) -> Any:
        return map_tensors(self.views.current, value) if self.views.redirecting else value

    def arguments(self, state: ScopeState, function: Op, args: Args, kwargs: Kwargs) -> Any:
        """The arguments of an op, with each stand-in in its tensor's place."""
        if not self.views.redirecting or short_name(function) in _ABOUT_LEAF:
            return args, kwargs
        self._check_function_inputs(args)
        arguments = self.redirected((args, kwargs))
        self.report_stale_pieces(state)
        return arguments

    def report_stale_pieces(self, state: ScopeState) -> None:
        while self.views.stale_pieces:
            state.found(RULES[Cause.SPLIT_OUTPUT], *self.views.stale_pieces.pop())

    def note_result(self, function: Op, args: Args, kwargs: Kwargs, result: Any) -> None:
        """Notes the views and leaves that an op has made."""
        name = short_name(function)
        if args and isinstance(args[0], Tensor):
            self.views.note_views(args[0], tensors_in(result))
        if name in SPLITS:
            self.views.note_split(next(tensors_in((args, kwargs))))
        elif name in MAKES_LEAF or kwargs.get("requires_grad"):
            leaf = args[0] if name in MAKES_LEAF else result
            self.own_leaves[leaf] = is_in_model() or spot()[0]

    def begin_backward(self, inputs: Any) -> None:
        for tensor in tensors_in(inputs):
            self.differentiated[tensor] = True
        if not is_in_model():
            self.views.release(leaves_too=True)

    def write(
        self,
        state: ScopeState,
        perform: Perform,
        call: tuple[Any, tuple[Any, ...], dict[str, Any]],
        targets: list[Tensor],
    ) -> Any:
        """Runs the writing op `call` through `perform`, on tensors that accept the write."""
        function, args, kwargs = call
        recorded = is_recorded(function, args, kwargs)
        stale = [v for target in targets for v in self.prepare(state, target, function, recorded)]
        args, kwargs = self.redirected((args, kwargs))
        if self.is_in_hooked_layer:
            self.views.as_shown = targets
        if recorded and kwargs.get("out") is not None:
            self._found(state, Cause.OUT_ARGUMENT, targets[-1], function)
            return _compute_then_copy(state, perform, function, args, kwargs)
        # A write that changes no history need not make a view stale. That takes the version check
        # away, so it is only for memory whose every save the scope has seen.
        kept = [] if recorded or private.in_function_forward() else [*filter(self._is_new, stale)]
        if not kept:
            return perform(function, args, kwargs)
        self._found(state, Cause.PASSED_THROUGH, kept[0], function)
        return perform(function, args, kwargs, private.versions_kept(tuple(kept)))

    def prepare(
        self, state: ScopeState, target: Tensor, function: Op, recorded: bool
    ) -> list[Tensor]:
        """Makes `target` writable. Returns the passed-through views that would go stale."""
        could_refuse = recorded and (target.is_leaf or private.base_of(target) is not None)
        cause = self.views.cause_of(target) if could_refuse else None
        if cause is not None:
            in_place = storage_of(target) not in self.shown
            if cause is Cause.LEAF:
                leaf = root_of(target)
                in_place = self._is_own(leaf)
                if lost_update.is_lost(leaf, in_place, leaf in self.differentiated, is_in_model()):
                    raise error_with_choices(state, lost_update.RULE, target, function)
            if cause in UNDECIDED:
                raise error_with_choices(state, RULES[cause], target, function)
            self._found(state, cause, target, function)
            self.views.make_writable(target, in_place, partial(_copy_into, state, function))
        stale = self.views.note_write(self.views.current(target), function, cause is not None)
        self.was_needed |= self.views.has_written_split
        if stale:
            self.write_under_passed = spot()
        return stale

    def prepare_function(self, state: ScopeState, function: Op, args: Args) -> Any:
        """Frees the input of a Function that marks it dirty. Returns the arguments to use."""
        target = next(tensors_in(self.redirected(args)), None)
        if target is not None and torch.is_grad_enabled() and not is_parameter(root_of(target)):
            self.prepare(state, target, function, recorded=True)
        return self.redirected(args)

    def explain(self, error: BaseException) -> None:
        """Raises a clearer error if `error` is about a passed-through view that went stale."""
        if self.views.views and messages.is_about_stale_view(error):
            at = f" at {place_of(self.write_under_passed)}" if self.write_under_passed else ""
            raise InplaceError(
                f"A write{at} changes a tensor that a custom "
                "Function or a backward hook has passed through, and what that passed on is used "
                "afterwards. Whether its backward belongs before or after the write is open. "
                "To use the old values there, give the Function or the hooked layer a `.clone()`. "
                "To use the new ones, call it after the write. A stored alias of `apply` also gets "
                "this error for a piece of a split that was written: call `TheFunction.apply(...)`."
            ) from error

    def hand_over(self, output: Any, holders: Any) -> Any:
        """Ends a call: stand-ins replace the tensors in `output`, and those stored in `holders`."""
        views = self.views
        if self.was_needed:
            output = self.redirected(output)
            replace_tensors(reachable([output], through_code=False), views.current)
        if any(root in self.own_leaves for root, _ in views.roots.values()):
            replace_tensors(reachable(holders, through_code=False), self._current_if_own)
        if views.roots:
            views.release(leaves_too=False)
        try:
            for tensor in tensors_in(output) if views.views else ():
                _ = tensor.grad_fn  # Raises for a stale view, which the caller would meet next.
        except RuntimeError as error:
            self.explain(error)
        return output

    def _current_if_own(self, tensor: Tensor) -> Tensor:
        return self.views.current(tensor) if root_of(tensor) in self.own_leaves else tensor

    def _is_own(self, leaf: Tensor) -> bool:
        """Whether a model made `leaf`, or else the very function that now writes to it."""
        made_at, now = self.own_leaves.get(leaf), spot()[0]
        return made_at is True or bool(made_at and now and made_at[0] is now[0])

    def _is_new(self, view: Tensor) -> bool:
        node = root_of(view).grad_fn
        return node is not None and private.node_number(node) >= self.first_node

    def _check_function_inputs(self, args: Args) -> None:
        roots = self.views.roots
        inputs = tensors_in(args) if roots and private.in_function_forward() else ()
        if any(id(root_of(tensor)) in roots for tensor in inputs):
            raise InplaceError(
                f"A custom Function reads, at {here()}, a leaf that was written earlier, and its "
                "gradient would skip that write. Call it as `TheFunction.apply(...)` and not "
                "through a stored alias of `apply`, or clone the leaf before the write."
            )

    def _found(self, state: ScopeState, cause: Cause, target: Tensor, function: Op) -> None:
        self.was_needed = True
        state.found(RULES[cause], target, function)


def is_in_model() -> bool:
    return frames.is_inside_module_call(call_model.__code__, call_converted.__code__)


def call_converted(method: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Calls a method of a converted model. This frame tells the model's code from the loop's."""
    return method(*args, **kwargs)


def _copy_into(state: ScopeState, function: Op, target: Tensor, source: Tensor) -> Tensor:
    def copy() -> Tensor:
        resized = target if target.shape == source.shape else target.resize_(source.shape)
        return resized.copy_(source)

    return PendingWrite(state, function).run(copy, [target])


def _compute_then_copy(
    state: ScopeState, perform: Perform, function: Op, args: Args, kwargs: Kwargs
) -> Any:
    """`out.copy_(op(x))` for `op(x, out=out)`, which records no gradient."""
    out = kwargs["out"]
    result = perform(function, args, {key: item for key, item in kwargs.items() if key != "out"})
    if isinstance(out, Tensor):
        return _copy_into(state, function, out, result)
    return type(result)([_copy_into(state, function, *pair) for pair in zip(out, result)])
