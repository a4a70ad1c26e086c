"""Chooses the cheapest right repair for each finding. Planning changes nothing.

The planner walks the ops in order, and keeps track of the storage that each tensor will have once
the earlier repairs are made. At a write with findings, it chooses between one out-of-place write,
which mends them all, and a copy for each of them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

from ..ir.causes import Cause
from ..ir.plan import (
    DIM_POSITION,
    GRAPH,
    Backend,
    ComputeThenCopy,
    Conflict,
    CopyBeforeWrite,
    CopyOperand,
    CopyResult,
    Cost,
    Finding,
    Findings,
    OutOfPlace,
    Plan,
    Refusal,
    Repair,
    Save,
    SeparateViews,
    WriteViaCopy,
)
from ..ir.trace import Alias, OpRecord, Origin, Value
from .aliases import Dataflow, Memory, is_partial

# Without examples, a slice is taken to be this many times smaller than a whole tensor.
_SLICES_IN_A_WHOLE = 64


def plan_repairs(flow: Dataflow, findings: Findings, backend: Backend = GRAPH) -> Plan:
    """The plan for `findings`, made only of repairs that `backend` supports."""
    return _Planner(flow, backend).run(findings)


def copy_for_saver(save: Save, is_moved: bool = False) -> Repair | None:
    """The repair that gives a saver a tensor of its own, if there is one.

    `is_moved` tells that the saver is an in-place op that another repair takes out of place.
    """
    op, value = save.op, save.value
    if not save.is_result:
        passes_on = any(value in r.sources and r.alias is not Alias.SAME for r in op.results)
        is_written = value in op.writes and op.operands.count(value) == 1
        return None if value in op.fixed or passes_on or is_written else CopyOperand(op, value)
    if is_moved or not value.sources:
        return CopyResult(value)
    if value.alias is Alias.SAME and len(op.writes) == 1 and op.writes[0] not in op.fixed:
        return WriteViaCopy(op, op.writes[0])
    return None


@dataclass(eq=False)
class _Storage:
    """A storage as it will be after the repairs: an out-of-place write starts a new one."""

    tensors: list[Value] = field(default_factory=list)
    at_risk: list[Conflict] = field(default_factory=list)
    """The saves that the next write to it would harm."""


class _Option(NamedTuple):
    """A repair that the backend can make."""

    repair: Repair
    cost: Cost


class _Planner:
    """One walk over a trace."""

    def __init__(self, flow: Dataflow, backend: Backend) -> None:
        self.flow, self.backend = flow, backend
        self.repairs: dict[Repair, list[Finding]] = defaultdict(list)
        self.unrepaired: list[Finding] = []
        self.movable: set[OpRecord] = set()
        self.moved: set[OpRecord] = set()
        # A tensor object that no op of the trace made goes by its memory.
        self.storages: dict[Value | Memory, _Storage] = defaultdict(_Storage)
        self.born_in: dict[Value, _Storage] = {}
        self.freed: dict[Value, Repair] = {}  # The blockers that later code has a copy of.

    def run(self, findings: Findings) -> Plan:
        conflicts: dict[OpRecord, list[Conflict]] = defaultdict(list)
        refusals: dict[OpRecord, list[Refusal]] = defaultdict(list)
        for conflict in findings.conflicts:
            if not conflict.next_call:
                conflicts[conflict.writer].append(conflict)
        for refusal in findings.refusals:
            refusals[refusal.writer].append(refusal)
        for op in self.flow.trace.ops:
            if op.writes:
                self._mend(op, conflicts[op], refusals[op])
            for value in op.results:
                self._place(value)
        for conflict in findings.conflicts:
            if conflict.next_call:
                self._add(self._cheapest([self._copy_for(conflict.save)]), conflict)
        repairs = {repair: tuple(found) for repair, found in self.repairs.items()}
        return Plan(MappingProxyType(repairs), tuple(self.unrepaired), frozenset(self.movable))

    def _storage_of(self, value: Value) -> _Storage:
        return self.storages.get(value.identity) or self.storages[self.flow.memory[value]]

    def _place(self, value: Value) -> None:
        """A view lives wherever its source lives now."""
        source = value.sources[0] if value.sources else value
        storage = self.born_in[value] = self._storage_of(source)
        if value.identity is value:
            self.storages[value] = storage
            storage.tensors.append(value)

    def _mend(self, op: OpRecord, conflicts: list[Conflict], refusals: list[Refusal]) -> None:
        for conflict in conflicts:
            self._storage_of(conflict.save.value).at_risk.append(conflict)
        storages = dict.fromkeys(self._storage_of(target) for target in op.writes)
        # An earlier repair may have moved the target away from what the findings are about.
        findings: list[Finding] = [conflict for each in storages for conflict in each.at_risk]
        findings += [r for r in refusals if _is_own(r) or self._birthplace(r.blocker) in storages]
        if self._can_move(op):
            self.movable.add(op)
        if not findings:
            return
        target = op.writes[0]
        move = self._cheapest([OutOfPlace(op, target)]) if op in self.movable else None
        copies = [self._cheapest(self._alternatives(op, finding)) for finding in findings]
        if move and not _are_better(copies, move, findings, target):
            self.repairs[move.repair] += dict.fromkeys([*conflicts, *findings])
            self.storages[target.identity] = _Storage([target.identity])
            self.moved.add(op)
            return
        for option, finding in zip(copies, findings):
            self._add(option, finding)
        for storage in storages:
            storage.at_risk.clear()

    def _birthplace(self, value: Value) -> _Storage:
        return self.born_in.get(value) or self._storage_of(value)

    def _cheapest(self, repairs: Iterable[Repair | None]) -> _Option | None:
        """Among repairs of equal cost, it is the first."""
        supported = (r for r in repairs if r is not None and type(r) in self.backend.kinds)
        options = (_Option(r, cost) for r in supported if (cost := self.backend.cost(r)))
        return min(options, key=lambda option: option.cost, default=None)

    def _add(self, option: _Option | None, finding: Finding) -> None:
        if option is None:
            self.unrepaired.append(finding)
            return
        self.repairs[option.repair].append(finding)
        if isinstance(finding, Refusal) and isinstance(option.repair, CopyBeforeWrite):
            self.freed[finding.blocker] = option.repair

    def _can_move(self, op: OpRecord) -> bool:
        """The conditions of `OutOfPlace`, in their order."""
        target = op.writes[0]
        memory = self.flow.memory[target]
        is_read_on = self.flow.last_use(target) > op.index
        return (
            (len(op.writes) == 1 and target not in op.fixed and op.out is None)
            and (memory.is_local and not memory.tangled)
            and not self._alias_is_read_after(op, target)
            and (op.grad_enabled or not target.requires_grad)
            and (not op.hooked or (op.has_twin and not is_read_on))
        )

    def _alias_is_read_after(self, op: OpRecord, target: Value) -> bool:
        storage = self._storage_of(target)
        for position in reversed(range(len(storage.tensors))):
            other = storage.tensors[position]
            if self.flow.last_use(other) <= op.index or self._storage_of(other) is not storage:
                del storage.tensors[position]  # For good, which keeps long chains linear.
            elif other is not target.identity and self.flow.overlap(other, target):
                return True
        return False

    def _alternatives(self, op: OpRecord, finding: Finding) -> list[Repair | None]:
        """The repairs that leave the write in place, the preferred one first."""
        if isinstance(finding, Conflict):
            save = finding.save
            near_write = self._copy_before(op, save.value, save.op)
            # A saved operand is often a small slice, where a saved result is the whole tensor.
            at_saver = self._copy_for(save)
            return [near_write, at_saver] if save.is_result else [at_saver, near_write]
        blocker = finding.blocker
        if blocker in self.freed and not _is_own(finding):
            return [self.freed[blocker]]
        if _is_own(finding) or finding.cause is Cause.SPLIT_OUTPUT:
            return [self._free(finding)]
        return [self._copy_before(op, blocker, blocker.op), self._free(finding)]

    def _copy_for(self, save: Save) -> Repair | None:
        return copy_for_saver(save, save.op in self.moved)

    def _copy_before(self, op: OpRecord, value: Value, after: OpRecord | None) -> Repair | None:
        memory = self.flow.memory[value]
        targets = [target for target in op.writes if self.flow.memory[target] is memory]
        if after is None or len(targets) != 1 or not memory.is_local or memory.tangled:
            return None
        return CopyBeforeWrite(op, targets[0], after.index)

    def _free(self, refusal: Refusal) -> Repair | None:
        """How to make a refused write legal where it is."""
        blocker, op = refusal.blocker, refusal.writer
        if refusal.cause is Cause.OUT_ARGUMENT:
            return ComputeThenCopy(op)
        if refusal.cause is Cause.SPLIT_OUTPUT:
            assert blocker.op is not None
            return SeparateViews(blocker.op) if blocker.op.name in DIM_POSITION else None
        if refusal.cause is Cause.PASSED_THROUGH:
            is_fresh = not blocker.sources or blocker.op in self.moved
            return CopyResult(blocker) if is_fresh and not op.hooked else None
        leaf = blocker.identity
        if leaf.origin in (Origin.PARAMETER, Origin.STATE) or leaf.sources:
            return None
        born = blocker.op.index if blocker.op else -1
        others = (v for v in self.flow.memory[blocker].values if v.identity is not leaf)
        return None if any(v.op and v.op.index < born for v in others) else CopyResult(blocker)


def _is_own(refusal: Refusal) -> bool:
    """Whether the writer is refused for what it is, whatever tensor it gets."""
    is_hooked = refusal.writer.hooked and refusal.blocker is refusal.target
    return is_hooked or refusal.cause is Cause.OUT_ARGUMENT


def _are_better(
    copies: list[_Option | None], move: _Option, findings: list[Finding], target: Value
) -> bool:
    """Whether a repair for each finding beats one out-of-place write."""
    drawbacks = [option.cost.drawback for option in copies if option]
    if len(drawbacks) < len(copies):
        return False
    if max(drawbacks) != move.cost.drawback:
        return max(drawbacks) < move.cost.drawback
    saved = [finding.save.value for finding in findings if isinstance(finding, Conflict)]
    return len(saved) == len(findings) and _are_smaller(saved, target)


def _are_smaller(saved: list[Value], target: Value) -> bool:
    """Whether copying `saved` takes fewer bytes than a new `target`."""
    values = target, *saved
    sizes = [value.nbytes for value in values if value.nbytes is not None]
    if len(sizes) < len(values):
        sizes = [1 if is_partial(value) else _SLICES_IN_A_WHOLE for value in values]
    return sum(sizes[1:]) < sizes[0]
