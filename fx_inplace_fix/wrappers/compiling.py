"""What `torch.compile` and `torch.export` see of a converted model."""

from __future__ import annotations

import types
import weakref
from typing import Any

import torch
from torch import fx, nn

from ..backends.graph.captured import obstacle_of, repair_captured
from ..capture.symbolic.signature import input_signature
from ..compat import dynamo, frames
from ..compat import torch_private as private
from ..effects.calls import Args, Kwargs
from .dispatch import Dispatcher, Method, logger

_call_eagerly = private.compiler_off(Dispatcher.call_guarded)


class Status(types.ModuleType):
    """`torch.compile` cannot trace the checks, but reads a module's attribute anew at each call."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__("status")
        self.dispatcher = weakref.proxy(dispatcher)

    @property
    def exporting(self) -> bool:
        return torch.compiler.is_exporting()  # Torch 2.9 compiles the call itself to True.

    @property
    def holding(self) -> str:
        """A "y" or an "n" for each specialization."""
        return "".join("ny"[each.preconditions.hold()] for each in self.dispatcher.specializations)


def call_compiling(
    fixed: Any, forward: Method, args: Args, kwargs: Kwargs, is_as_traced: bool
) -> Any:
    """A graph or the user's forward alone, for the compiler to capture."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    dispatcher, status = fixed._fx, fixed._fx_status
    holding, values = status.holding, dispatcher.signature.bind(args, kwargs)
    for position, each in enumerate(dispatcher.specializations if is_as_traced else ()):
        if holding[position] == "n" or dispatcher.outside_writes or each.written_inputs:
            continue
        if input_signature(values, each.shape_specialized, []) == each.input_signature:
            if each.runs_graph:
                return each.code.function(fixed, *values.values())
            return forward(*args, **kwargs)
    return call_method_compiling(fixed, forward, args, kwargs)


def call_method_compiling(fixed: Any, method: Method, args: Args, kwargs: Kwargs) -> Any:
    """The user's own code, with a pass over the graph that the compiler captures of it."""
    dispatcher = fixed._fx
    if fixed._fx_status.exporting or not torch.is_grad_enabled():
        return method(*args, **kwargs)
    if dispatcher.outside_writes or not dynamo.CATCHES_OP_ERRORS:
        return _call_eagerly(dispatcher, method, args, kwargs)
    return _call_whole(dispatcher, method, args, kwargs)


def _call_whole(dispatcher: Dispatcher, method: Method, args: Args, kwargs: Kwargs) -> Any:
    """A write may reach what an earlier graph has saved, so a call that needs two runs guarded.

    Dynamo cannot resume inside a `try`. At a graph break it gives this frame up, and runs it as
    plain Python.
    """
    if torch.compiler.is_compiling():
        try:
            output = method(*args, **kwargs)
            dynamo.at_compile_time(_repair_graph)
            return output
        except RuntimeError:  # Such as a write that PyTorch refuses, and the guard repairs.
            dynamo.break_graph()
            raise
    return _call_eagerly(dispatcher, method, args, kwargs)


def _repair_graph(context: Any) -> None:
    obstacle = obstacle_of(context.graph(), dynamo.regions_of(context))
    if obstacle is not None:
        logger.info("A compiled call runs guarded, because %s.", obstacle)
        context.graph_break(f"fx_inplace_fix runs this call guarded, because {obstacle}")
    dynamo.add_pass(context, repair_captured)


def graph_for_export(fixed: nn.Module) -> fx.Graph | None:
    """Export interprets the graph of a `GraphModule`. This one has it call the model instead."""
    call = frames.exported_call() if torch.compiler.is_exporting() else None
    if call is None:
        return None

    def exported_forward() -> Any:
        return fixed(*call[0], **call[1])

    graph = fx.Graph()
    graph.output(graph.call_function(exported_forward))
    return graph
