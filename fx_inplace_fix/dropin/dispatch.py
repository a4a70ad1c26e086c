"""The two tiers: a rewritten graph while its assumptions hold, and else the guarded original."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..core import torch_private as private
from ..core.errors import is_refusal
from ..core.models import forward_of
from ..core.tensors import is_ordinary
from ..effects.calls import leaves_in, map_tensors, tensors_in
from ..pipeline import Analysis, analyse_any_shape, sharpened
from ..runtime.guard import Guard
from ..runtime.mender import Mender
from ..runtime.scopes import observers
from ..runtime.tripwire import set_tripwire
from ..runtime.weights import Weights
from ..trace.regions import closing_regions
from ..trace.signature import CONSTANTS, Call, Signature, outline
from ..trace.tracer import collection_paused
from .variants import Variant, variants_of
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
        self.variants: list[Variant] = []
        self.devices = _devices_of(model)
        self.status = _Status("status")
        self.status.dispatcher = self

    def convert(self, examples: Call | None) -> list[Analysis]:
        with collection_paused():
            analyses = analyse_any_shape(self.model, examples, self.extras)
            analyses = sharpened(analyses, self.extras) + analyses if examples else analyses
            self.variants = variants_of(self.model, analyses, self.signature)
        return analyses

    def follow_cast(self) -> None:
        """After `.to()`, traces anew for a new device, or if the graphs relied on the old dtype."""
        devices, self.devices = self.devices, _devices_of(self.model)
        if self.variants and (self.current() is None or devices != self.devices):
            found = analyse_any_shape(self.model, self.examples, self.extras)
            exact = [variant for variant in self.variants if variant.exact]
            self.variants = exact + variants_of(self.model, found, self.signature)

    def current(self) -> Variant | None:
        return next((variant for variant in self.variants if variant.assumptions.hold()), None)

    def call(self, fixed: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._call_compiling(fixed, forward, args, kwargs)
        # A replica has other layers, and an observer should see the model's own lines.
        if self.variants and torch.is_grad_enabled() and vars(fixed) is vars(self.model):
            values = None if observers() else self._bind(args, kwargs)
            for variant in self.variants if values is not None else ():
                inputs: list[Tensor] = []
                if (
                    outline(values, variant.exact, inputs) == variant.outline
                    and variant.assumptions.hold()
                    and variant.accepts(inputs)
                ):
                    return self._call_graph(variant, values, inputs)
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

    def _call_graph(self, variant: Variant, values: Any, inputs: list[Tensor]) -> Any:
        # Hooks switch the version check off, and tangents save more than the trace saw.
        is_unusual = private.top_hooks() is not None or private.in_forward_mode()
        if self.outside_writes or variant.needs_guard or is_unusual:
            with Guard(self._weights(), self.outside_writes, mender=None):
                return _run(variant, values)
        first_node = private.next_node_number()
        output = _run(variant, values)
        if not private.in_func_transform():
            outputs = [*tensors_in(getattr(output, "__dict__", None) or output)]
            outputs = [tensor for tensor in outputs if tensor.requires_grad]
            set_tripwire(variant.saved_tensors(inputs, outputs), outputs, first_node)
        return output

    def _call_compiling(self, fixed: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        """The graph alone, for `torch.compile` and `torch.export` to capture."""
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        holding, values = self.status.holding, self.signature.bind(args, kwargs)
        for position, variant in enumerate(self.variants):
            holds = holding[position] == "y" and not (self.outside_writes or variant.written_inputs)
            if holds and outline(values, variant.exact, []) == variant.outline:
                return variant.run(fixed, *values.values())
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
        return "".join("ny"[variant.assumptions.hold()] for variant in self.dispatcher.variants)


def _devices_of(model: nn.Module) -> set[torch.device]:
    return {parameter.device for parameter in model.parameters()}


def _run(variant: Variant, values: dict[str, Any]) -> Any:
    if variant.regions is None:
        return variant.run(variant.mirror, *values.values())
    with closing_regions(variant.regions):
        return variant.run(variant.mirror, *values.values())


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
