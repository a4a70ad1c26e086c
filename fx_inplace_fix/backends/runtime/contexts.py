"""Looks after the `ctx` of a custom Function that runs in a scope.

Saved-tensor hooks would hand its backward new tensor objects, they never see `ctx.x = x`, and no
scope need be open when backward runs. So the `ctx` gets a subclass that deals with all three.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function

from ...capture.recorded.events import running
from ...capture.recorded.saved import AttributeTensor
from ...compat import torch_private as private
from ...compat.writing_code import may_write
from ...effects.calls import map_tensors, tensors_in
from ...effects.tensors import is_parameter, same_values, shares_memory
from ...ir.causes import Cause
from ...ir.site import Spot, is_model_code, spot
from .causes import inference_tensor
from .causes.shared_gradient import SharedGradients, made_writable
from .hooks import SavedTensorHooks, foreign_hooks
from .policy import ScopeState

Resume = Callable[[Callable[[ScopeState], Any]], Any]
"""Runs a function, during backward, under the scope that was in force in forward."""
_NOTES = "_fx_inplace_fix"


class ContextNotes:
    """What we keep on one `ctx`."""

    def __init__(self, hooks: SavedTensorHooks, resume: Resume) -> None:
        self.hooks, self.resume = hooks, resume
        self.spot: Spot = spot()
        self.is_offloaded = foreign_hooks(private.top_hooks()) is not None
        self.originals: list[_Original | None] = []
        self.attributes: dict[int, AttributeTensor] = {}
        """By the id of each tensor that the Function keeps as an attribute."""


class _Original:
    """The object that a Function passed to `save_for_backward`."""

    def __init__(self, tensor: Tensor) -> None:
        # An output would close a cycle, and `swap_tensors` refuses a weakly referenced weight.
        self.get = (lambda: tensor) if is_parameter(tensor) else weakref.ref(tensor)
        self.attributes = dict(vars(tensor))

    def in_place_of(self, unpacked: Tensor, is_offloaded: bool) -> Tensor:
        """The object itself while it has the saved values, so that `weight.main_grad` is there."""
        original = self.get()
        if original is not None and shares_memory(original, unpacked):
            return original
        if is_offloaded:
            return unpacked
        if original is not None and original.is_leaf and same_values(original, unpacked):
            return original
        vars(unpacked).update(self.attributes)
        return unpacked


class _WatchedContext:
    """Comes before the `ctx`'s own class."""

    __slots__ = ()
    backward_may_write: bool

    def save_for_backward(self, *tensors: Any) -> None:
        notes: ContextNotes = vars(self)[_NOTES]
        with private.torch_function_off():
            given = [tensor for tensor in tensors if isinstance(tensor, Tensor)]
            needs_gradient = any(self.needs_input_grad)  # type: ignore[attr-defined]
            if (
                needs_gradient
                and notes.hooks.policy.repairs
                and any(map(Tensor.is_inference, given))
            ):
                tensors = inference_tensor.made_savable(tensors)
            notes.originals = [_Original(t) if isinstance(t, Tensor) else None for t in tensors]
        super().save_for_backward(*tensors)  # type: ignore[misc]

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        notes: ContextNotes = vars(self)[_NOTES]
        unpacked = super().saved_tensors  # type: ignore[misc]
        if len(unpacked) != len(notes.originals):
            return unpacked
        with private.torch_function_off():
            return tuple(
                original.in_place_of(tensor, notes.is_offloaded) if original else tensor
                for original, tensor in zip(notes.originals, unpacked)
            )

    def apply(self, *gradients: object) -> Any:
        return _backward(self, super().apply, gradients)  # type: ignore[misc]

    def apply_boxed(self, *gradients: object) -> Any:
        return _backward(self, super().apply_boxed, gradients)  # type: ignore[misc]


def watch_context(
    context: BackwardCFunction, state: ScopeState, hooks: SavedTensorHooks, resume: Resume
) -> None:
    """Takes over a new `ctx`, unless its Function is one of torch's."""
    cls = type(context)
    if _NOTES not in vars(cls):
        setattr(cls, _NOTES, _subclass_for(cls, private.function_of(context)))
    watched = vars(cls)[_NOTES]
    if watched is None or private.in_func_transform():
        return
    context.__class__ = watched
    vars(context)[_NOTES] = ContextNotes(hooks, resume)
    state.before_write.append(_UntrackedAttributes(context, state.before_write))
    if watched.backward_may_write:
        state.causes.add(Cause.BACKWARD_WRITE)


class _UntrackedAttributes:
    """Waits for a Function's forward to end, and then treats the tensors on its `ctx` as saved.

    A stored alias of `apply` runs unseen, so the moment is the next write, or the scope's end.
    """

    def __init__(self, context: BackwardCFunction, queue: list[Any]) -> None:
        self.context, self.queue = weakref.ref(context), queue

    def __call__(self, *write: object) -> None:
        if private.in_function_forward() or self not in self.queue:
            return
        self.queue.remove(self)
        attributes = getattr(self.context(), "__dict__", {})
        for tensor in tensors_in(attributes):
            notes: ContextNotes = attributes[_NOTES]
            if id(tensor) not in notes.attributes and not tensor.is_inference():
                saved = AttributeTensor(tensor, notes.hooks.policy.repairs)
                notes.attributes[id(tensor)] = saved
                notes.hooks.register(saved, tensor)
                if saved.evidence is not None:
                    saved.evidence.function, saved.evidence.spot = None, notes.spot


def track_attributes(state: ScopeState) -> None:
    for waiting in list(state.before_write):
        if isinstance(waiting, _UntrackedAttributes):
            waiting()


def _subclass_for(cls: type, function: type[Function]) -> type | None:
    forward = getattr(function.forward, "__wrapped__", function.forward)
    if not is_model_code(getattr(getattr(forward, "__code__", None), "co_filename", "<frozen ")):
        return None
    writes = any(may_write(f, function, is_model_code) for f in (function.backward, function.vjp))
    members = {"__slots__": (), "__module__": cls.__module__, "backward_may_write": writes}
    return type(cls.__name__, (_WatchedContext, cls), members)


def _backward(
    context: _WatchedContext, backward: Callable[..., Any], gradients: tuple[Any, ...]
) -> Any:
    notes: ContextNotes = vars(context)[_NOTES]
    if notes.attributes:
        with private.torch_function_off():
            _restore_attributes(context, notes)
    if context.backward_may_write:
        results = notes.resume(lambda state: _writing_backward(state, backward, gradients))
    else:
        results = backward(*gradients)
    if private.backward_id() != -1 and not private.backward_keeps_graph():
        notes.originals, notes.attributes = [], {}
    return results


def _restore_attributes(context: _WatchedContext, notes: ContextNotes) -> None:
    def saved_values(tensor: Tensor) -> Tensor:
        saved = notes.attributes.get(id(tensor))
        if saved is None:
            return tensor
        for monitor in notes.hooks.policy.monitors:
            monitor.check(saved)
        return saved.tensor if saved.is_copied and not same_values(saved.tensor, tensor) else tensor

    for name, value in list(vars(context).items()):
        if any(saved_values(tensor) is not tensor for tensor in tensors_in(value)):
            setattr(context, name, map_tensors(saved_values, value))


def _writing_backward(state: ScopeState, backward: Callable[..., Any], gradients: Any) -> Any:
    """Runs a backward that may overwrite its gradient, or an input that another op has saved."""
    with private.torch_function_off():
        shared = SharedGradients(state, list(tensors_in(gradients)))
        if state.policy.may_repair:
            gradients = map_tensors(made_writable, gradients)
    state.before_write.append(shared.before_write)
    outer = running.cause
    try:
        running.cause = Cause.BACKWARD_WRITE
        results = backward(*gradients)
    finally:
        running.cause = outer
    with private.torch_function_off():
        return shared.restore(results)
