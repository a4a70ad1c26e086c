"""What `torch.compile` and `torch.export` see of a converted model."""

from __future__ import annotations

import types
import weakref
from typing import Any

import torch
from torch import fx, nn

from ..capture.symbolic.signature import input_signature
from ..compat import frames
from ..compat import torch_private as private
from .dispatch import Dispatcher, Method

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


def call_compiling(fixed: Any, forward: Method, args: Any, kwargs: Any, is_as_traced: bool) -> Any:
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
    if status.exporting:
        return forward(*args, **kwargs)
    return _call_eagerly(dispatcher, forward, args, kwargs)


def call_method_compiling(fixed: Any, method: Method, args: Any, kwargs: Any) -> Any:
    return method(*args, **kwargs)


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
