"""The dataflow graph of a trace: values and ops, with a reason on every edge."""

from __future__ import annotations

import math
from dataclasses import dataclass

import networkx as nx

from ..effects.facts import Alias
from ..ir.trace import OpRecord, Origin, Trace, Value

_SLICES = frozenset({"__getitem__", "narrow", "select", "diagonal"})
_REACH_OUTSIDE = frozenset({"as_strided", "as_strided_", "resize_", "resize_as_"})
_REPEAT = frozenset(
    {"expand", "expand_as", "broadcast_to", "broadcast_tensors", "meshgrid", "unfold"}
)


@dataclass(frozen=True, eq=False)
class Memory:
    """Values that may share one storage."""

    values: frozenset[Value]
    origins: frozenset[Origin]
    tangled: bool
    """Whether some value in it may alias several others, or reach outside its source."""
    overlapping: bool
    """Whether some view in it may show one element twice."""

    @property
    def is_local(self) -> bool:
        return self.origins == {Origin.LOCAL}


class Dataflow:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.graph: nx.DiGraph[Value | OpRecord] = nx.DiGraph()
        aliases: nx.Graph[Value] = nx.Graph()
        self.last_read: dict[Value, float] = {}
        for op in trace.ops:
            self._add(op)
        values = [node for node in self.graph if isinstance(node, Value)] + trace.outputs
        aliases.add_nodes_from(values)
        for value in values:
            aliases.add_edges_from((source, value) for source in value.sources)
        self.graph.add_edges_from(
            ((source, value) for value in values for source in value.sources), reason="alias"
        )
        # The rest of an unfinished trace may read anything.
        self.last_read.update(dict.fromkeys(trace.outputs if trace.complete else values, math.inf))

        self.memory: dict[Value, Memory] = {}
        for group in nx.connected_components(aliases):
            origins = frozenset(value.origin for value in group)
            ops = {value.op.name for value in group if value.op}
            tangled = bool(ops & _REACH_OUTSIDE) or any(len(value.sources) > 1 for value in group)
            memory = Memory(frozenset(group), origins, tangled, bool(ops & _REPEAT))
            self.memory.update(dict.fromkeys(group, memory))
        self.reached = self._reached_by_backward()

    def _add(self, op: OpRecord) -> None:
        self.graph.add_node(op)
        for value in op.operands:
            self.graph.add_edge(value, op, reason="writes" if value in op.writes else "reads")
            self.last_read[value] = op.index
        for value in op.results:
            self.graph.add_edge(op, value, reason="gives")

    def _reached_by_backward(self) -> set[OpRecord]:
        """The ops with a path for gradients to something that outlives the call."""
        if not self.trace.complete:
            return set(self.trace.ops)
        needed = {self.memory[value] for value in self.trace.outputs if value.requires_grad}
        reached = set()
        for op in reversed(self.trace.ops):
            made = [self.memory[value] for value in op.results if value.requires_grad]
            written = [self.memory[value] for value in op.writes]
            if needed.intersection(made + written) or any(not m.is_local for m in written):
                reached.add(op)
                needed.update(self.memory[value] for value in op.differentiable)
        return reached


def is_partial(value: Value) -> bool:
    """Whether `value` is likely a part of its memory. This guides costs, and never soundness."""
    value = value.identity
    return value.alias is Alias.PIECE or (
        value.alias is Alias.VIEW and value.op is not None and value.op.name in _SLICES
    )
