"""Runs a forward on proxies, under a mode that sees every torch call."""

from __future__ import annotations

import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ...compat import patches
from ...compat import torch_private as private
from ...compat.tracing import mode_snapshot
from ...effects.calls import Args, Kwargs, Op
from ...ir.hazard import Obstacle
from ...ir.site import call_model, place_of, spot
from ..models import forward_of
from .boundary import Inputs, add_output
from .functions import record_function
from .isolation import QuietThread, finally_undo
from .isolation import collection_paused as collection_paused
from .lines import LinedGraph
from .modules import Modules
from .ops import Ops
from .preconditions import Preconditions
from .proxies import Proxies, has_attributes
from .recorder import Recorder
from .regions import AUTOCAST_ENTER, AUTOCAST_EXIT, Regions, autocast_snapshot
from .result import OurFault, SymbolicTrace, Untraceable
from .shims import FUNCTION_SHIMS, PrivateGlobals, late_apply
from .side_effects import SideEffectCheck
from .signature import Call, Signature
from .state_tracker import StateTracker
from .watch import Watch, can_watch, for_model, is_our_fault, paused


def trace(
    model: nn.Module,
    forward: Callable[..., Any],
    call: Call,
    extras: nn.Module,
    *,
    shape_specialized: bool,
) -> SymbolicTrace:
    """Traces `forward(*call.args, **call.kwargs)`, and leaves no mark on the model.

    With `shape_specialized`, the tensors in `call` are real examples. Else only their places count.
    What the model does wrong ends in an obstacle. An exception from here is a fault of our own.
    """

    def run() -> SymbolicTrace:
        tracer = Tracer(model, extras, shape_specialized)
        return finally_undo(partial(tracer.run, model, forward, call), tracer.undo)

    if can_watch():
        return run()
    with ThreadPoolExecutor(1) as other_thread:  # Each thread has its own profile function.
        return other_thread.submit(run).result()


class Tracer(TorchFunctionMode):
    """Makes one trace. It joins the parts that record ops, modules, regions and Python state."""

    def __init__(self, model: nn.Module, extras: nn.Module, shape_specialized: bool) -> None:
        super().__init__()
        self.preconditions = Preconditions()
        self.tracker = StateTracker(self.preconditions, late_apply)
        self.globals = PrivateGlobals()
        self.side_effects = SideEffectCheck(self.tracker, self.globals)
        self.graph = LinedGraph(forward_of(model))
        self.proxies = Proxies(model, self.graph, extras, self.tracker, shape_specialized)
        self.recorder = Recorder(self.proxies)
        self.modules = Modules(self.recorder, self.preconditions, self.globals)
        self.regions = Regions(self.proxies.graph)
        self.ops = Ops(self.recorder, self.preconditions)
        handlers: dict[patches.Interception, patches.Handler] = {
            patches.MODULE_CALL: self._on_module,
            patches.FUNCTION_APPLY: self._on_function,
            AUTOCAST_ENTER: self.regions.enter_autocast,
            AUTOCAST_EXIT: self.regions.exit_autocast,
        }
        self.intercepted, self.quiet = patches.Intercepted(handlers | FUNCTION_SHIMS), QuietThread()
        self.restores: list[Callable[[], object]] = [
            partial(Watch.__exit__, self.side_effects),
            mode_snapshot(),
            self.intercepted.__exit__,
            self.quiet.__exit__,
            self.tracker.undo,
            autocast_snapshot(),
            partial(private.SET_GRAD_ENABLED, torch.is_grad_enabled()),
            gc.enable if gc.isenabled() else gc.disable,
        ]

    def undo(self) -> None:
        """An interrupt can cut a `with` block short at either end. This may run any time after."""
        for restore in self.restores:
            restore()

    def run(self, model: nn.Module, forward: Callable[..., Any], call: Call) -> SymbolicTrace:
        with collection_paused(), torch.inference_mode(False), torch.enable_grad():
            return self._trace(model, forward, call)

    def _trace(self, model: nn.Module, forward: Callable[..., Any], call: Call) -> SymbolicTrace:
        result = SymbolicTrace(
            self.recorder.ops,
            inputs=[],
            outputs=[],
            models=[model],
            shape_specialized=self.proxies.shape_specialized,
            not_tensors=self.side_effects.not_tensors,
            graph=self.proxies.graph,
            nodes=self.proxies.nodes,
            preconditions=self.preconditions,
            extras=self.proxies.extras,
        )
        try:
            signature = Signature(forward)
            inputs = Inputs(self.recorder, signature, call)
            result.inputs = inputs.values
            self._admit(model)
            self.tracker.visit((model, forward, torch.Tensor), "self")
            for name, value in signature.bind(inputs.args, inputs.kwargs).items():
                self.tracker.visit(value, name)
            output = self._call(forward, inputs)
            self.graph.is_running = False
            result.outputs = add_output(self.recorder, output, lambda v: id(v) in self.tracker.seen)
            alive = self.proxies.alive()
            result.outputs += [self.proxies[proxy].value for proxy in alive]
            if any(map(has_attributes, alive)):
                raise Untraceable(
                    "forward sets an attribute on a tensor", self.side_effects.attribute_store
                )
        except OurFault as fault:
            raise fault.error from None
        except Untraceable as stop:
            result.obstacle, result.complete = stop.obstacle, False
        except Exception as error:
            if is_our_fault(error):
                raise
            result.obstacle, result.complete = _obstacle_of(error), False
            result.error = error.with_traceback(None)
        changed = self.tracker.undo()
        if changed is not None:
            place = (
                self.side_effects.mutation
                or self.tracker.place_of(changed)
                or self.side_effects.item_store
            )
            result.obstacle = Obstacle(f"forward changes Python state (`{changed}`)", place)
        elif result.obstacle is None:
            result.obstacle = self._conclude(result)
        return result

    def _admit(self, model: nn.Module) -> None:
        if any(private.GLOBAL_HOOKS):
            raise Untraceable("a global module hook may read or write any tensor")
        for path, module in model.named_modules():
            if private.is_compiled(module) or isinstance(module, torch.jit.ScriptModule):
                raise Untraceable(f"`{path}` is compiled")
        if "forward" in vars(model):
            raise Untraceable("the model has a `forward` of its own")

    def _call(self, forward: Callable[..., Any], inputs: Inputs) -> Any:
        forward = self.globals.around(forward)
        self.graph.is_running = True
        with self.quiet, self.intercepted, self, self.side_effects:
            return call_model(forward, *inputs.args, **inputs.kwargs)

    def _conclude(self, result: SymbolicTrace) -> Obstacle | None:
        """Adds the preconditions that only the whole trace reveals."""
        for place in (
            self.side_effects.identity_tests.values() if self.recorder.hides_singleton else ()
        ):
            return Obstacle("forward may compare a dtype or a bool with `is`", place)
        for name in self.tracker.tensor_names() & self.side_effects.identity_tests.keys():
            return Obstacle(
                "forward compares tensors with `is`", self.side_effects.identity_tests[name]
            )
        if not torch.is_grad_enabled():
            return Obstacle("forward leaves gradients switched off")
        has_disguises = self.recorder.has_symbols or self.proxies.hides_parameter
        obstacle = self.side_effects.reflection.conclude(has_disguises)
        if obstacle or self.side_effects.compiler_question:
            return obstacle or self.side_effects.compiler_question
        for traced in self.proxies.existing.values():
            locations = self.proxies.locations_of(traced)
            result.locations[traced.value] = locations[0]
            if len(locations) > 1:
                self.preconditions.tied(locations)
            if self.recorder.depends_on_layouts and traced in self.proxies.consumed:
                self.preconditions.layout_at(locations[0])
        if self.recorder.depends_on_layouts:
            for layer in nn.ModuleList(self.recorder.executed_layers).modules():
                for name in vars(layer):
                    if not name.startswith("_"):
                        self.preconditions.identical.add(vars(layer).get, name)
        if self.recorder.depends_on_layouts or self.side_effects.asked_about_autocast:
            self.preconditions.autocast_as_now()
        self.tracker.conclude()
        self.preconditions.forget_tensors()
        return None

    def _on_module(self, proceed: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not private.modes_active():  # The recorder is running a layer on examples.
            return for_model(proceed, module, *args, **kwargs)
        return self.modules.call(module, args, kwargs)

    def _on_function(
        self, proceed: Any, function: type[torch.autograd.Function], /, *args: Any, **kwargs: Any
    ) -> Any:
        if not private.modes_active():
            return for_model(proceed, *args, **kwargs)
        if kwargs:
            raise Untraceable(f"forward passes keywords to `{function.__name__}.apply`")
        return record_function(self.recorder, function, args)

    def __torch_function__(
        self, function: Op, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        with paused():
            try:
                function = getattr(function, "intercepts", function)  # Torch finds methods by name.
                if function is private.SET_GRAD_ENABLED:
                    return self.regions.set_grad_enabled(*args)
                return self.ops.call(function, args, kwargs or {})
            except TypeError as error:
                if is_our_fault(error):
                    raise OurFault(error) from None
                raise


def _obstacle_of(error: Exception) -> Obstacle:
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    first_line = str(error).partition("\n")[0]
    return Obstacle(
        f"tracing forward raised {type(error).__name__}: {first_line}",
        place_of(spot(last.tb_frame)) if last else None,
    )
