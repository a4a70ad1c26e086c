"""What one trace allows: a call without the guard, for as long as its preconditions hold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor, fx, nn

from ..backends.runtime.unhooked import adopt_before_write, any_tensor_is_saved
from ..capture.recorded.saved import is_saved
from ..capture.symbolic.match import ExpectedCall
from ..capture.symbolic.preconditions import Location
from ..capture.symbolic.signature import Signature, input_signature
from ..effects.tensors import refusal, storage_of
from ..ir.plan import CopyResult
from ..ir.trace import Origin, Value
from ..pipeline import Analysis
from .graph_code import GraphCode


class Specialization:
    """The verdict of one trace, for one mode and input signature.

    If the trace needs no repair, a call runs the user's own forward. Otherwise it runs the
    rewritten graph. Either way the first call runs guarded, and tests what the trace has claimed.
    """

    def __init__(self, model: nn.Module, analysis: Analysis, signature: Signature) -> None:
        trace, findings, flow = analysis.trace, analysis.findings, analysis.flow
        self.shape_specialized, self.preconditions = analysis.shape_specialized, trace.preconditions
        self.input_signature = input_signature(
            signature.bind(analysis.call.args, analysis.call.kwargs), self.shape_specialized, []
        )
        self.model, self.extras = model, trace.extras
        self.graph = analysis.repaired
        self.code = GraphCode(self.graph, model, self.extras)
        self.runs_graph = bool(analysis.plan.repairs)
        self.expected = ExpectedCall(trace) if self.runs_graph else None
        """What the first call must do, op for op, before the graph may take its place."""
        self.is_trusted = False
        """Whether a real call has borne the trace out."""

        def positions(values: Collection[Value]) -> list[int]:
            return [i for i, value in enumerate(trace.inputs) if value in values]

        copied = {r.value for r in analysis.plan.repairs if isinstance(r, CopyResult)}
        written = set(findings.written) - copied
        memories = {flow.memory[save.value] for save in findings.exposed}
        exposed = {value for memory in memories for value in memory.values}
        self.written_inputs = positions(written)
        self.written_state = [at for value, at in trace.locations.items() if value in written]
        self.saved_state = [at for value, at in trace.locations.items() if value in exposed]
        self.saved_weights = [
            at for value, at in trace.locations.items() if value in exposed and value.is_parameter
        ]
        self.buffers = [at for value, at in trace.locations.items() if not value.is_parameter]
        if self.written_state:
            self.preconditions.apart(self.written_state + self.saved_state)
        saves_output = any(v in exposed and v.origin is Origin.LOCAL for v in trace.outputs)
        self.needs_guard = bool(self.written_inputs and (positions(exposed) or saves_output))
        """Whether it meets writes that the trace knows nothing of, such as a later call's."""

    def edit(self, graph: fx.Graph) -> None:
        """Takes up a graph that the user has changed, which no real call can match."""
        code = GraphCode(graph, self.model, self.extras)
        if graph is not self.graph or code.source != self.code.source:
            self.graph, self.code, self.runs_graph, self.is_trusted = graph, code, True, True

    def matches(self, values: Mapping[str, Any]) -> bool:
        """Whether the trace describes a call with these arguments, in the model's present state."""
        tensors: list[Tensor] = []
        return (
            input_signature(values, self.shape_specialized, tensors) == self.input_signature
            and self.preconditions.hold()
            and self._accepts(tensors)
        )

    def _accepts(self, tensors: Sequence[Tensor]) -> bool:
        """The trace takes what it writes for ordinary memory that nothing else has a share in."""
        if any(map(Tensor.is_inference, (*tensors, *tensors_at(self.buffers)))):
            return False
        if not (self.written_state or self.written_inputs):
            return True
        state = tensors_at(self.written_state)
        written = [tensors[position] for position in self.written_inputs]
        if any_tensor_is_saved() and any(map(_is_saved, state + written)):
            return False
        if not set(map(storage_of, tensors)).isdisjoint(map(storage_of, state)):
            return False
        if not written:
            return True
        users = Counter(map(storage_of, (*tensors, *tensors_at(self.saved_state))))
        return all(users[storage_of(tensor)] == 1 and not refusal(tensor) for tensor in written)


def specializations_of(
    model: nn.Module, analyses: list[Analysis], signature: Signature
) -> list[Specialization]:
    general = [analysis for analysis in analyses if not analysis.shape_specialized]
    # A graph for any shape serves as well as one for the examples that makes the same repairs.
    needed = [a for a in analyses if not (a.shape_specialized and any(map(a.repairs_as, general)))]
    found = [Specialization(model, a, signature) for a in needed if a.obstacle is None]
    written = {(id(table), key) for each in found for table, key in each.written_state}
    for each in found:  # As a train call moves the statistics that an eval call saved.
        each.needs_guard |= any((id(table), key) in written for table, key in each.saved_state)
    return found


def _is_saved(target: Tensor) -> bool:
    adopt_before_write(target)
    return is_saved(target)


def tensors_at(locations: list[Location]) -> list[Tensor]:
    return [table[key] for table, key in locations]
