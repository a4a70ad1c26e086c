"""Finds the writes of a trace that break backward, or that PyTorch refuses."""

from __future__ import annotations

from collections import defaultdict

from ..ir.causes import Cause
from ..ir.plan import Conflict, Finding, Findings, Refusal, Save
from ..ir.trace import Alias, OpRecord, Origin, Value
from .aliases import Dataflow, Memory, is_partial
from .guesses import Guesses

_FILLS = frozenset({"__setitem__", "copy_", "index_copy_", "index_put_", "scatter_"})
# Autograd cannot rebase these views after a write, so it refuses one.
_RESTRICTED = Alias.PIECE, Alias.PASSED


def find_hazards(flow: Dataflow) -> Findings:
    """Replays the trace's saves and writes, and then its writes to state once more."""
    saves = _Saves(flow)
    for op in flow.trace.ops:
        saves.replay(op)
    saves.replay_next_call()
    conflicts, refusals = saves.conflicts, _refusals(flow)

    returned = {flow.memory[value] for value in flow.trace.outputs}
    exposed = [
        save
        for memory, pending in saves.pending.items()
        if memory in returned or not memory.is_local
        for save in pending
        if save.value not in save.op.statistics
    ]
    written = [v for memory in saves.writes for v in memory.values if v.origin is not Origin.LOCAL]
    found: list[Finding] = [*conflicts, *refusals]
    possible: frozenset[Finding] = frozenset()
    if found and not flow.trace.shape_specialized:
        possible = frozenset(filter(Guesses(flow.trace).is_guess, found))
    return Findings(conflicts, refusals, exposed, written, possible)


class _Saves:
    """The saved tensors that no write has harmed so far, and the conflicts of the others."""

    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        self.pending: dict[Memory, list[Save]] = defaultdict(list)
        self.writes: dict[Memory, list[tuple[OpRecord, Value]]] = defaultdict(list)
        self.conflicts: list[Conflict] = []

    def replay(self, op: OpRecord) -> None:
        """An op saves its operands, then writes, and then saves its results."""
        saves = [Save(op, value) for value in op.saves] if op in self.flow.reached else []
        self._note([save for save in saves if not (save.is_result or op.saves_last)])
        for target in op.writes:
            self.writes[self.flow.memory[target]].append((op, target))
            self._overwrite(op, target, next_call=False)
        self._note([save for save in saves if save.is_result or op.saves_last])

    def replay_next_call(self) -> None:
        for memory, writes in self.writes.items():
            if _is_state(memory, writes):
                for op, target in writes:
                    self._overwrite(op, target, next_call=True)

    def _note(self, saves: list[Save]) -> None:
        for save in saves:
            self.pending[self.flow.memory[save.value]].append(save)

    def _overwrite(self, op: OpRecord, target: Value, next_call: bool) -> None:
        memory, unharmed = self.flow.memory[target], []
        for save in self.pending[memory]:
            # Backward never reads saved statistics, so only their version check can fail.
            if save.value in save.op.statistics and _is_unseen(op, target):
                unharmed.append(save)
            else:
                self.conflicts.append(Conflict(save, op, target, next_call))
        self.pending[memory] = unharmed


def _is_unseen(op: OpRecord, target: Value) -> bool:
    """Whether the write leaves the version counter alone."""
    return target.hidden or target in op.statistics


def _is_state(memory: Memory, writes: list[tuple[OpRecord, Value]]) -> bool:
    """Whether the next call will write this memory again."""
    if memory.origins & {Origin.PARAMETER, Origin.STATE}:
        return True
    # An argument that is filled in, and not just transformed, is a cache that the caller keeps.
    return Origin.INPUT in memory.origins and any(
        is_partial(target) or op.name in _FILLS or op.out for op, target in writes
    )


class _Blockers:
    """For each tensor, the leaves and restricted views that make PyTorch refuse a write to it."""

    def __init__(self, flow: Dataflow) -> None:
        self.inherited: dict[Value, list[Value]] = defaultdict(list)
        self.last_read: dict[Value, float] = defaultdict(float)  # Of a blocker, or a view of it.
        for op in flow.trace.ops:
            for value in op.results:
                if value.alias in (Alias.ITSELF, Alias.VIEW, *_RESTRICTED):
                    self.inherited[value] = [b for source in value.sources for b in self.of(source)]
                if value.alias in _RESTRICTED:
                    self.inherited[value].append(value)
                if value.leaf:
                    self.inherited[value.identity].append(value)
                read_at = flow.last_read.get(value, -1)
                for blocker in self.inherited[value.identity]:
                    self.last_read[blocker] = max(self.last_read[blocker], read_at)

    def of(self, value: Value) -> list[Value]:
        first = value.identity
        is_outer_leaf = first.leaf and first.op is None
        return self.inherited[first] or ([first] if is_outer_leaf else [])


def _refusals(flow: Dataflow) -> list[Refusal]:
    refusals: list[Refusal] = []
    blockers = _Blockers(flow)
    restricted: dict[Memory, list[Value]] = defaultdict(list)
    for op in flow.trace.ops:
        for target in op.writes:
            if _is_unseen(op, target):
                continue
            own = []
            if op.records_writes and (op.differentiable or target.requires_grad):
                own = [b for b in blockers.of(target) if b.op is None or b.op.index < op.index]
                refusals += [Refusal(_cause(blocker), op, target, blocker) for blocker in own]
                if op.hooked and target not in op.fixed:
                    refusals.append(Refusal(Cause.PASSED_THROUGH, op, target, target))
                if op.out is not None:
                    refusals.append(Refusal(Cause.OUT_ARGUMENT, op, target, target))
            # Any other restricted view of this memory goes stale, and is refused at its next use.
            views = restricted[flow.memory[target]]
            stale = [v for v in views if blockers.last_read[v] > op.index and v.requires_grad]
            refusals += [Refusal(_cause(v), op, target, v) for v in stale if v not in own]
            views[:] = [view for view in stale if view in own]
        for value in op.results:
            if value.alias in _RESTRICTED:
                restricted[flow.memory[value]].append(value)
    return refusals


def _cause(blocker: Value) -> Cause:
    if blocker.alias is Alias.PIECE:
        return Cause.SPLIT_OUTPUT
    if blocker.alias is Alias.PASSED:
        return Cause.PASSED_THROUGH
    return Cause.PARAMETER if blocker.origin is Origin.PARAMETER else Cause.LEAF
