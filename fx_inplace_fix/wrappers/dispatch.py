"""Chooses how each call of a converted model runs.

| The call                                   | Runs                                  |
| ------------------------------------------ | ------------------------------------- |
| matches a trace that needs no repair       | the user's forward, as it is          |
| matches a trace with repairs               | the rewritten graph                   |
| is any other, or the first to match either | the user's forward, under the guard   |
"""

from __future__ import annotations

import gc
import logging
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.runtime.guard import call_guarded
from ..backends.runtime.optimizers import count_steps_of
from ..backends.runtime.savers import SaverPlan
from ..backends.runtime.version_check import (
    VersionSnapshot,
    differentiable_outputs,
    has_room_for_snapshot,
)
from ..capture.models import FunctionModel, forward_of
from ..capture.symbolic.signature import Call, Signature
from ..capture.symbolic.tracer import collection_paused
from ..compat import torch_private as private
from ..effects.calls import Args, Kwargs
from ..errors import report_internal_error
from ..ir.causes import Cause
from ..pipeline import Analysis, specialize, trace_any_shape
from .pickling import without_data
from .specializations import Specialization, specializations_of, tensors_at

Method = Callable[..., Any]
logger = logging.getLogger("fx_inplace_fix")
# No trace sees these, so a model that has one keeps the guard around its graph.
_UNTRACED_CAUSES = frozenset({Cause.OVERLAP, Cause.INFERENCE_TENSOR, Cause.BACKWARD_WRITE})
# A snapshot only improves an error, and a misplaced step shows early. So in a long run, only the
# first few calls of each rollout pay for one.
_EARLY_CALLS, _FEW_SNAPSHOTS = 200, 4


class _Calls(threading.local):
    is_running = False
    """Whether this thread is inside a method of the model."""


class Dispatcher:
    """All that a converted model has beyond the original's state."""

    def __init__(self, model: nn.Module, examples: Call | None, outside_writes: bool) -> None:
        self.model, self.outside_writes = model, outside_writes
        self.examples = examples and without_data(examples)
        self.signature = Signature(forward_of(model))
        self.extras = nn.Module()
        self.meta: dict[str, Any] = {}
        self.specializations: list[Specialization] = []
        self.fails_on_examples = False
        self._obstacle = "it could not be traced"
        self._placement = _placement_of(model)
        self._awaits_trace = False
        self._forward_hooks = -1, False
        self._logged: str | None = None
        self._calls, self._unguarded_calls = _Calls(), 0
        self._plans: dict[tuple[str, bool], SaverPlan] = {}
        """For guarded calls, by the method's name and the model's mode."""
        count_steps_of(self)

    def convert(self, examples: Call | None) -> None:
        self.specializations = self._traced(examples, specialized=examples is not None)

    def follow_cast(self) -> None:
        """After `.to()`, traces anew for a new device, or if the graphs relied on the old dtype."""
        before, self._placement = self._placement, _placement_of(self.model)
        has_moved = {device for device, _ in before} != {device for device, _ in self._placement}
        if self.specializations and before != self._placement and (has_moved or not self.current()):
            self.specializations = [s for s in self.specializations if s.shape_specialized]
            self._awaits_trace = True
        self._trace_if_due()

    def current(self) -> Specialization | None:
        """The specialization for the present mode, whatever the arguments."""
        return next((each for each in self.specializations if each.preconditions.hold()), None)

    def weights(self) -> list[Tensor]:
        saved = (at for each in self.specializations for at in each.saved_weights)
        return [*self.model.parameters(), *(table[key] for table, key in saved if _has(table, key))]

    def call(self, forward: Method, args: Args, kwargs: Kwargs, objection: str | None) -> Any:
        """Runs `forward`. An `objection` is the caller's reason why no trace can describe it."""
        if torch.jit.is_tracing():  # Its check runs the model again, and wants the same ops.
            return forward(*args, **kwargs)
        if not torch.is_grad_enabled():
            return self.call_guarded(forward, args, kwargs)
        self._trace_if_due()
        objection = objection or _objection_of_surroundings()
        values = None if objection else self._bind(args, kwargs)
        for specialization in self.specializations:
            if values is not None and specialization.matches(values):
                self._logged = None
                if not specialization.is_trusted:
                    return self._first_call(specialization, values, forward, args, kwargs)
                if specialization.runs_graph:
                    forward, args, kwargs = specialization.code, tuple(values.values()), {}
                return self._call_traced(specialization, forward, args, kwargs)
        changed = "its arguments or its state differ from those of every trace"
        self._log(objection or (changed if self.specializations else self._obstacle))
        return self.call_guarded(forward, args, kwargs)

    def call_method(self, method: Method, args: Args, kwargs: Kwargs) -> Any:
        """Runs a method other than `forward`. One that the model itself calls is covered."""
        if self._calls.is_running or torch.jit.is_tracing():
            return method(*args, **kwargs)
        return self.call_guarded(method, args, kwargs)

    def call_guarded(self, method: Method, args: Args, kwargs: Kwargs) -> Any:
        return self._guarded(method, args, kwargs, self._plan_for(method))[0]

    def _plan_for(self, method: Method) -> SaverPlan:
        key = getattr(getattr(method, "func", method), "__name__", ""), self.model.training
        return self._plans.get(key) or self._plans.setdefault(key, SaverPlan(self.model))

    def _guarded(
        self, method: Method, args: Args, kwargs: Kwargs, plan: SaverPlan | None
    ) -> tuple[Any, set[Cause]]:
        was_running, has_hooks = self._calls.is_running, self._has_forward_hooks()
        try:
            self._calls.is_running = True
            return call_guarded(
                method, args, kwargs, self.model, self.outside_writes, has_hooks, plan
            )
        finally:
            self._calls.is_running = was_running

    def _first_call(
        self,
        specialization: Specialization,
        values: Any,
        forward: Method,
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        """Runs the user's forward the safe way, and trusts the trace if it has foreseen that."""
        expected, difference = specialization.expected, None

        def compared(*args: Any, **kwargs: Any) -> Any:
            nonlocal difference
            call = partial(forward, *args, **kwargs)
            if expected is None:
                return call()
            output, difference = expected.compare(self.model, values, call)
            return output

        output, causes = self._guarded(compared, args, kwargs, None)
        if difference is not None:
            self.specializations = [s for s in self.specializations if s is not specialization]
            self._obstacle = f"its graph differs from a real call: {difference}"
            self._log(self._obstacle)
            return output
        if causes & _UNTRACED_CAUSES or (causes and not specialization.runs_graph):
            specialization.needs_guard = True
        specialization.is_trusted = True
        return output

    def _call_traced(
        self, specialization: Specialization, method: Method, args: Args, kwargs: Kwargs
    ) -> Any:
        if self.outside_writes or specialization.needs_guard:
            return self._guarded(method, args, kwargs, None)[0]
        first_node, was_running = private.next_node_number(), self._calls.is_running
        try:
            self._calls.is_running = True
            output = method(*args, **kwargs)
        finally:
            self._calls.is_running = was_running
        self._unguarded_calls += 1
        is_watched = self._unguarded_calls < _EARLY_CALLS or has_room_for_snapshot(_FEW_SNAPSHOTS)
        if is_watched and specialization.saved_weights and not private.in_func_transform():
            snapshot = VersionSnapshot(tensors_at(specialization.saved_weights), first_node)
            snapshot.watch(differentiable_outputs(output))
        return output

    def _traced(self, examples: Call | None, specialized: bool) -> list[Specialization]:
        with collection_paused():
            try:
                return self._specializations_for(examples, specialized)
            finally:
                # The traces are full of cycles, which would keep a dropped model's weights alive.
                gc.collect(0)

    def _specializations_for(
        self, examples: Call | None, specialized: bool
    ) -> list[Specialization]:
        analyses: list[Analysis] = trace_any_shape(self.model, examples, self.extras)
        if specialized:
            analyses = specialize(analyses, self.extras) + analyses
            self.fails_on_examples = analyses[0].trace.error is not None
        self._obstacle = str(analyses[0].obstacle)
        try:
            return specializations_of(self.model, analyses, self.signature)
        except Exception as error:
            report_internal_error("generating code for a graph", error)
            self._obstacle = "of an internal error"
            return []

    def _trace_if_due(self) -> None:
        """A hook that is there only for the moment must not cost the graph for good."""
        if self._awaits_trace and not any(map(private.has_forward_hooks, _parts_of(self.model))):
            self._awaits_trace = False
            self.specializations += self._traced(self.examples, specialized=False)

    def _has_forward_hooks(self) -> bool:
        """Looks at the modules again only after some hook has been registered."""
        registered = private.hooks_registered()
        if self._forward_hooks[0] != registered:
            is_function = isinstance(self.model, FunctionModel)  # It may call any module.
            found = is_function or any(map(private.has_forward_hooks, _parts_of(self.model)))
            self._forward_hooks = registered, found
        return self._forward_hooks[1]

    def _bind(self, args: Args, kwargs: Kwargs) -> Any:
        try:
            return self.signature.bind(args, kwargs)
        except TypeError:  # The forward itself will say so.
            return None

    def _log(self, reason: str) -> None:
        if reason != self._logged:
            self._logged = reason
            logger.info("%s runs guarded, because %s.", type(self.model).__name__, reason)


private.never_compile(Dispatcher.call_guarded)


def _objection_of_surroundings() -> str | None:
    monitoring = getattr(sys, "monitoring", None)
    if sys.gettrace() or (monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID)):
        return "a debugger is attached"
    if private.top_hooks() is not None:  # So it is under `diagnose`, and in a checkpoint.
        return "saved-tensor hooks have switched autograd's version check off"
    if private.in_forward_mode():
        return "tangents save more than the trace saw"
    return None


def _placement_of(model: nn.Module) -> set[tuple[torch.device, torch.dtype]]:
    return {(tensor.device, tensor.dtype) for tensor in (*model.parameters(), *model.buffers())}


def _parts_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if module is not model]


def _has(table: Any, key: Any) -> bool:
    return key < len(table) if isinstance(table, list) else key in table
