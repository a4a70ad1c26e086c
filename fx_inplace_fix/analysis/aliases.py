"""The dataflow graph of a trace: values and ops, with a reason on every edge."""

from __future__ import annotations

import math
from dataclasses import dataclass

import networkx as nx

from ..ir.trace import Alias, OpRecord, Origin, Trace, Value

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
        """Whether the traced code made it, so that no earlier code can hold it."""
        return self.origins == {Origin.LOCAL}


class Dataflow:
    """Which values of a trace share memory, when each is last read, and what backward reaches.

    `graph` has an edge from each operand to its op, from each op to its results, and from each
    value to its views.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.graph: nx.DiGraph[Value | OpRecord] = nx.DiGraph()
        self.last_read: dict[Value, float] = {}
        self._pieces: dict[Value, Value] = {}  # The output of a split that each view lies in.
        for op in trace.ops:
            self._add(op)
        values = [node for node in self.graph if isinstance(node, Value)] + trace.outputs
        views = [(source, value) for value in values for source in value.sources]
        self.graph.add_edges_from(views, reason="alias")
        # The rest of an unfinished trace may read anything.
        self.last_read.update(dict.fromkeys(trace.outputs if trace.complete else values, math.inf))
        self._last_use: dict[Value, float] = {}
        for value, index in self.last_read.items():
            self._last_use[value.identity] = max(self.last_use(value), index)

        aliases: nx.Graph[Value] = nx.Graph()
        aliases.add_nodes_from(values)
        aliases.add_edges_from(views)
        self.memory: dict[Value, Memory] = {}
        for group in nx.connected_components(aliases):
            self.memory.update(dict.fromkeys(group, _memory_of(group)))
        self.reached = self._reached_by_backward()

    def last_use(self, value: Value) -> float:
        """The index of the last op that reads this tensor object, before or after any write."""
        return self._last_use.get(value.identity, -1)

    def overlap(self, a: Value, b: Value) -> bool:
        """Whether a write to `b` may show in `a`. It does not between two outputs of one split."""
        if self.memory.get(a) is not self.memory[b]:
            return False
        first, second = self._pieces.get(a.identity), self._pieces.get(b.identity)
        if not (first and second) or first.op is not second.op or self.memory[b].overlapping:
            return True
        # A negative position may name the same piece as a positive one.
        positions = {first.piece, second.piece}
        return len(positions) == 1 or any(p is None or p < 0 for p in positions)

    def _add(self, op: OpRecord) -> None:
        self.graph.add_node(op)
        for value in op.operands:
            self.graph.add_edge(value, op, reason="writes" if value in op.writes else "reads")
            self.last_read[value] = op.index
        for value in op.results:
            self.graph.add_edge(op, value, reason="gives")
            if value.alias is Alias.PIECE:
                self._pieces[value] = value
            elif value.sources and value.sources[0].identity in self._pieces:
                self._pieces[value] = self._pieces[value.sources[0].identity]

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


def _memory_of(group: set[Value]) -> Memory:
    ops = {value.op.name for value in group if value.op}
    return Memory(
        frozenset(group),
        origins=frozenset(value.origin for value in group),
        tangled=bool(ops & _REACH_OUTSIDE) or any(len(value.sources) > 1 for value in group),
        overlapping=bool(ops & _REPEAT),
    )


def is_partial(value: Value) -> bool:
    """Whether `value` is likely a part of its memory. This guides costs, and never soundness."""
    value = value.identity
    return value.alias is Alias.PIECE or (
        value.alias is Alias.VIEW and value.op is not None and value.op.name in _SLICES
    )
