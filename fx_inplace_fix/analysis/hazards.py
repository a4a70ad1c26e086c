"""Finds the writes of a trace that break backward."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from ..effects.facts import Alias
from ..ir.hazard import REFUSED, Cause, Hazard, Kind
from ..ir.trace import OpRecord, Origin, Value
from .aliases import Dataflow, Memory, is_partial


@dataclass(frozen=True)
class Save:
    op: OpRecord
    value: Value

    @property
    def is_result(self) -> bool:
        return self.value.op is self.op


@dataclass(frozen=True)
class Conflict:
    """`writer` is the first to write to the memory of a saved tensor."""

    save: Save
    writer: OpRecord
    target: Value
    next_call: bool = False


@dataclass(frozen=True)
class Refusal:
    """PyTorch refuses `writer`, or the next use of `blocker`, because of what `blocker` is."""

    cause: Cause
    writer: OpRecord
    target: Value
    blocker: Value


@dataclass(frozen=True)
class Findings:
    conflicts: list[Conflict]
    refusals: list[Refusal]
    exposed: list[Save]
    """Saves that the forward leaves alone, but that code outside it could overwrite."""
    written: list[Value]
    """The inputs and state that the forward writes."""


def find_hazards(flow: Dataflow) -> Findings:
    conflicts: list[Conflict] = []
    pending: dict[Memory, list[Save]] = defaultdict(list)
    writes: dict[Memory, list[tuple[OpRecord, Value]]] = defaultdict(list)

    def overwrite(op: OpRecord, target: Value, next_call: bool) -> None:
        saves, kept = pending[flow.memory[target]], []
        for save in saves:
            # Autograd checks saved statistics, so only a write that it sees can do harm.
            if save.value in save.op.statistics and _is_unseen(op, target):
                kept.append(save)
            else:
                conflicts.append(Conflict(save, op, target, next_call))
        saves[:] = kept

    for op in flow.trace.ops:
        saves = [Save(op, value) for value in op.saves] if op in flow.reached else []
        for save in saves:
            if not (save.is_result or op.saves_last):
                pending[flow.memory[save.value]].append(save)
        for target in op.writes:
            writes[flow.memory[target]].append((op, target))
            overwrite(op, target, next_call=False)
        for save in saves:
            if save.is_result or op.saves_last:
                pending[flow.memory[save.value]].append(save)

    for memory, found in writes.items():
        for op, target in found if _is_state(memory, found) else ():
            overwrite(op, target, next_call=True)
    returned = {flow.memory[value] for value in flow.trace.outputs}
    outlive = [memory for memory in pending if memory in returned or not memory.is_local]
    exposed = [s for m in outlive for s in pending[m] if s.value not in s.op.statistics]
    written = [v for memory in writes for v in memory.values if v.origin is not Origin.LOCAL]
    return Findings(conflicts, _refusals(flow), exposed, written)


def _is_unseen(op: OpRecord, target: Value) -> bool:
    return target.hidden or target in op.statistics


def _is_state(memory: Memory, writes: list[tuple[OpRecord, Value]]) -> bool:
    """Whether the next call will write this memory again."""
    if memory.origins & {Origin.PARAMETER, Origin.STATE}:
        return True
    # An argument that is filled in, and not just transformed, is a cache that the caller keeps.
    return Origin.INPUT in memory.origins and any(
        is_partial(target) or op.name in _FILLS or op.out for op, target in writes
    )


_FILLS = frozenset({"__setitem__", "copy_", "index_copy_", "index_put_", "scatter_"})


def _refusals(flow: Dataflow) -> list[Refusal]:
    refusals: list[Refusal] = []
    blockers: dict[Value, list[Value]] = defaultdict(list)  # By identity.
    special: dict[Memory, list[Value]] = defaultdict(list)
    last_read: dict[Value, float] = defaultdict(float)  # Of a special view, or a view of it.

    def blockers_of(value: Value) -> list[Value]:
        leaf = [value.identity] if value.identity.leaf and value.identity.op is None else []
        return blockers[value.identity] or leaf

    for op in flow.trace.ops:
        for value in op.results:
            if value.alias in (Alias.ITSELF, Alias.VIEW, Alias.PIECE, Alias.PASSED):
                blockers[value] = [b for source in value.sources for b in blockers_of(source)]
            if value.alias in (Alias.PIECE, Alias.PASSED):
                blockers[value].append(value)
            if value.leaf:
                blockers[value.identity] = [*blockers[value.identity], value]
            for blocker in blockers[value.identity]:
                last_read[blocker] = max(last_read[blocker], flow.last_read.get(value, -1))
    for op in flow.trace.ops:
        for target in op.writes:
            if _is_unseen(op, target):
                continue
            own = [b for b in blockers_of(target) if _position(b) < op.index]
            if op.records_writes and (op.differentiable or target.requires_grad):
                refusals += [Refusal(_cause(blocker), op, target, blocker) for blocker in own]
                if op.hooked and target not in op.fixed:
                    refusals.append(Refusal(Cause.PASSED_THROUGH, op, target, target))
                if op.out is not None:
                    refusals.append(Refusal(Cause.OUT_ARGUMENT, op, target, target))
            else:
                own = []
            # Any other special view of this memory goes stale, and is refused at its next use.
            views = special[flow.memory[target]]
            stale = [v for v in views if last_read[v] > op.index and v.requires_grad]
            refusals += [Refusal(_cause(v), op, target, v) for v in stale if v not in own]
            views[:] = [view for view in stale if view in own]
        for value in op.results:
            if value.alias in (Alias.PIECE, Alias.PASSED):
                special[flow.memory[value]].append(value)
    return refusals


def _position(value: Value) -> int:
    return -1 if value.op is None else value.op.index


def _cause(blocker: Value) -> Cause:
    if blocker.alias is Alias.PIECE:
        return Cause.SPLIT_OUTPUT
    if blocker.alias is Alias.PASSED:
        return Cause.PASSED_THROUGH
    return Cause.PARAMETER if blocker.origin is Origin.PARAMETER else Cause.LEAF


def describe(findings: Findings) -> dict[Conflict | Refusal, Hazard]:
    """The findings as users see them, in the order of their writes."""
    first: dict[object, Refusal] = {}
    for refusal in findings.refusals:
        is_own = refusal.writer.hooked or refusal.cause is Cause.OUT_ARGUMENT
        first.setdefault((refusal.writer if is_own else refusal.blocker, refusal.cause), refusal)
    by_write = {(r.writer, r.cause): r for r in reversed(first.values())}
    hazards: dict[Conflict | Refusal, Hazard] = {}
    for refusal in by_write.values():
        writer = refusal.writer
        kind, name = REFUSED[refusal.cause], refusal.blocker.name
        hazards[refusal] = Hazard(kind, refusal.cause, name, writer.name, writer.write_place)
    undecided = {r.writer for r in findings.refusals if r.cause is Cause.PARAMETER}
    for conflict in (c for c in findings.conflicts if c.writer not in undecided):
        hazards[conflict] = _describe_conflict(conflict)
    return dict(sorted(hazards.items(), key=lambda item: item[0].writer.index))


def _describe_conflict(conflict: Conflict) -> Hazard:
    saver, writer, target = conflict.save.op, conflict.writer, conflict.target
    if target in writer.statistics:
        kind, cause = Kind.UNSEEN_WRITE, Cause.RUNNING_STATISTICS
    elif target.hidden:
        kind, cause = Kind.UNSEEN_WRITE, Cause.DATA_WRITE
    elif conflict.next_call:
        kind, cause = Kind.NEXT_CALL, Cause.STATE_UPDATE
    else:
        kind, cause = Kind.OVERWRITTEN, Cause.INPLACE_OP
    named = conflict.save.value
    while named.sources and named.op is not None and named.alias is not Alias.SAME:
        named = named.sources[0]
    if conflict.save.is_result and named.origin is Origin.LOCAL and saver.node.op == "call_module":
        name = f"output of {saver.node.target}"
    else:
        name = named.name
    return Hazard(kind, cause, name, writer.name, writer.write_place, saver.name, saver.place)
