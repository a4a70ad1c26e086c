"""The two tiers: a rewritten graph while its preconditions hold, and else the guarded original."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..backends.runtime.guard import Guard
from ..backends.runtime.mender import Mender
from ..backends.runtime.scopes import observers
from ..backends.runtime.tripwire import set_tripwire
from ..backends.runtime.weights import Weights
from ..capture.models import forward_of
from ..capture.symbolic.regions import closing_regions
from ..capture.symbolic.signature import CONSTANTS, Call, Signature, input_signature
from ..capture.symbolic.tracer import collection_paused
from ..compat import torch_private as private
from ..effects.calls import leaves_in, map_tensors, tensors_in
from ..effects.tensors import is_ordinary
from ..errors import is_refusal
from ..pipeline import Analysis, specialize, trace_any_shape
from .specializations import Specialization, specializations_of
from .vigilance import Vigilance

Forward = Callable[..., Any]


class Dispatcher:
    def __init__(self, model: nn.Module, examples: Call | None, outside_writes: bool) -> None:
        self.model, self.outside_writes = model, outside_writes
        self.examples = examples and without_data(examples)
        self.signature = Signature(forward_of(model))
        self.extras = nn.Module()
        self.meta: dict[str, Any] = {}
        self.vigilance = Vigilance(model)
        self.saved_weights = weakref.ref(Weights())
        self.specializations: list[Specialization] = []
        self.devices = _devices_of(model)
        self.status = _Status("status")
        self.status.dispatcher = self

    def convert(self, examples: Call | None) -> list[Analysis]:
        with collection_paused():
            analyses = trace_any_shape(self.model, examples, self.extras)
            analyses = specialize(analyses, self.extras) + analyses if examples else analyses
            self.specializations = specializations_of(self.model, analyses, self.signature)
        return analyses

    def follow_cast(self) -> None:
        """After `.to()`, traces anew for a new device, or if the graphs relied on the old dtype."""
        devices, self.devices = self.devices, _devices_of(self.model)
        if self.specializations and (self.current() is None or devices != self.devices):
            found = trace_any_shape(self.model, self.examples, self.extras)
            shape_specialized = [
                specialization
                for specialization in self.specializations
                if specialization.shape_specialized
            ]
            self.specializations = shape_specialized + specializations_of(
                self.model, found, self.signature
            )

    def current(self) -> Specialization | None:
        return next(
            (
                specialization
                for specialization in self.specializations
                if specialization.preconditions.hold()
            ),
            None,
        )

    def call(self, fixed: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._call_compiling(fixed, forward, args, kwargs)
        # A replica has other layers, and an observer should see the model's own lines.
        if self.specializations and torch.is_grad_enabled() and vars(fixed) is vars(self.model):
            values = None if observers() else self._bind(args, kwargs)
            for specialization in self.specializations if values is not None else ():
                inputs: list[Tensor] = []
                if (
                    input_signature(values, specialization.shape_specialized, inputs)
                    == specialization.input_signature
                    and specialization.preconditions.hold()
                    and specialization.accepts(inputs)
                ):
                    return self._call_graph(specialization, values, inputs)
        return self.call_guarded(forward, args, kwargs)

    def call_guarded(self, forward: Forward, args: Any, kwargs: Any) -> Any:
        mender = Mender()
        with Guard(self._weights(), self.outside_writes, mender) as guard:
            if torch.is_grad_enabled() and self.vigilance.is_needed(args, kwargs):
                guard.watch()
            try:
                output = forward(*args, **kwargs)
            except RuntimeError as error:
                if is_refusal(error) and not guard.mender.is_on:  # type: ignore[union-attr]
                    self.vigilance.always = True
                    error.add_note("No earlier call made such a write. Later calls will mend it.")
                raise
        self.vigilance.always |= mender.was_needed
        return mender.hand_over(output, (args, kwargs, self.model))

    def _weights(self) -> Weights:
        """One record for all the calls that await backward."""
        weights = self.saved_weights() or Weights()
        self.saved_weights = weakref.ref(weights)
        return weights

    def _bind(self, args: Any, kwargs: Any) -> dict[str, Any] | None:
        try:
            return self.signature.bind(args, kwargs)
        except TypeError:  # The forward itself will say so.
            return None

    def _call_graph(self, specialization: Specialization, values: Any, inputs: list[Tensor]) -> Any:
        # Hooks switch the version check off, and tangents save more than the trace saw.
        is_unusual = private.top_hooks() is not None or private.in_forward_mode()
        if self.outside_writes or specialization.needs_guard or is_unusual:
            with Guard(self._weights(), self.outside_writes, mender=None):
                return _run(specialization, values)
        first_node = private.next_node_number()
        output = _run(specialization, values)
        if not private.in_func_transform():
            outputs = [*tensors_in(getattr(output, "__dict__", None) or output)]
            outputs = [tensor for tensor in outputs if tensor.requires_grad]
            set_tripwire(specialization.saved_tensors(inputs, outputs), outputs, first_node)
        return output

    def _call_compiling(self, fixed: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        """The graph alone, for `torch.compile` and `torch.export` to capture."""
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        holding, values = self.status.holding, self.signature.bind(args, kwargs)
        for position, specialization in enumerate(self.specializations):
            holds = holding[position] == "y" and not (
                self.outside_writes or specialization.written_inputs
            )
            if (
                holds
                and input_signature(values, specialization.shape_specialized, [])
                == specialization.input_signature
            ):
                return specialization.run(fixed, *values.values())
        if self.status.exporting:
            return forward(*args, **kwargs)
        return _call_eagerly(self, forward, args, kwargs)

    def guard_graph(self, forward: Forward) -> fx.Graph:
        """The graph of a model that runs guarded: one call."""

        def guarded_forward(args: Any, kwargs: Any) -> Any:
            return self.call_guarded(forward, args, kwargs)

        graph = fx.Graph()
        arguments = graph.placeholder("*args"), graph.placeholder("**kwargs")
        graph.output(graph.call_function(guarded_forward, arguments))
        return graph


private.never_compile(Dispatcher.call_guarded)
_call_eagerly = private.compiler_off(Dispatcher.call_guarded)


class _Status(types.ModuleType):
    """`torch.compile` cannot trace the checks, but reads a module's attribute anew at each call."""

    dispatcher: Dispatcher

    @property
    def exporting(self) -> bool:
        return torch.compiler.is_exporting()  # Torch 2.9 compiles the call itself to True.

    @property
    def holding(self) -> str:
        return "".join(
            "ny"[specialization.preconditions.hold()]
            for specialization in self.dispatcher.specializations
        )


def _devices_of(model: nn.Module) -> set[torch.device]:
    return {parameter.device for parameter in model.parameters()}


def _run(specialization: Specialization, values: dict[str, Any]) -> Any:
    if specialization.regions is None:
        return specialization.run(specialization.mirror, *values.values())
    with closing_regions(specialization.regions):
        return specialization.run(specialization.mirror, *values.values())


def without_data(examples: Call) -> Call | None:
    """The examples as meta tensors, which are safe to keep and to store."""
    leaves = leaves_in((examples.args, dict(examples.kwargs)))
    if not all(is_ordinary(v) if isinstance(v, Tensor) else type(v) in CONSTANTS for v in leaves):
        return None  # No graph takes these.
    empties: dict[int, Tensor] = {}

    def empty(tensor: Tensor) -> Tensor:
        made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return empties.setdefault(id(tensor), made.requires_grad_(tensor.requires_grad))

    return Call(*map_tensors(empty, (examples.args, dict(examples.kwargs))))
