"""Chooses the cheapest right repair for each hazard. Planning changes nothing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from ..effects.facts import Alias
from ..ir.hazard import Cause
from ..ir.plan import (
    DIM_POSITION,
    ComputeThenCopy,
    CopyOperand,
    CopyResult,
    OutOfPlace,
    Repair,
    SeparateViews,
    WriteViaCopy,
)
from ..ir.trace import OpRecord, Origin, Value
from .aliases import Dataflow, is_partial
from .hazards import Conflict, Findings, Refusal, Save

Finding = Conflict | Refusal


@dataclass(frozen=True)
class Plan:
    repairs: dict[Repair, list[Finding]]
    """Each repair, with the hazards that it mends."""
    unrepaired: list[Finding]
    movable: set[OpRecord]
    """The writes that could be out of place, whether or not they need to be."""
    overlap: Callable[[Value, Value], bool]
    """Whether a write to one value may show in another."""


@dataclass(eq=False)
class _Home:
    """A storage as it will be after the repairs: an out-of-place write starts a new one."""

    tensors: list[Value] = field(default_factory=list)
    at_risk: list[Conflict] = field(default_factory=list)


def plan_repairs(
    flow: Dataflow, findings: Findings, allowed: Callable[[Repair], bool] = lambda _: True
) -> Plan:
    """`allowed` rules out repairs that the caller could not carry out, as a source edit may not."""
    return _Planner(flow, allowed).run(findings)


class _Planner:
    def __init__(self, flow: Dataflow, allowed: Callable[[Repair], bool]) -> None:
        self.flow, self.allowed = flow, allowed
        self.plan = Plan(defaultdict(list), [], set(), self._overlap)
        self.homes: dict[object, _Home] = defaultdict(_Home)  # By memory, and by identity.
        self.born_in: dict[Value, _Home] = {}
        self.pieces: dict[Value, Value] = {}
        self.moved: set[OpRecord] = set()
        self.last_use: dict[Value, float] = defaultdict(lambda: -1)
        for value, index in flow.last_read.items():
            self.last_use[value.identity] = max(self.last_use[value.identity], index)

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
                self._settle(value)
        for conflict in findings.conflicts:
            if conflict.next_call:
                self._add(self._copy_for(conflict.save), conflict)
        return self.plan

    def _home_of(self, value: Value) -> _Home:
        return self.homes.get(value.identity) or self.homes[self.flow.memory[value]]

    def _settle(self, value: Value) -> None:
        source = value.sources[0] if value.sources else value
        home = self.born_in[value] = self._home_of(source)
        if value.identity is value:
            self.homes[value] = home
            home.tensors.append(value)
            if value.alias is Alias.PIECE or source.identity in self.pieces:
                self.pieces[value] = (
                    value if value.alias is Alias.PIECE else self.pieces[source.identity]
                )

    def _mend(self, op: OpRecord, conflicts: list[Conflict], refusals: list[Refusal]) -> None:
        for conflict in conflicts:
            self._home_of(conflict.save.value).at_risk.append(conflict)
        homes = {self._home_of(target) for target in op.writes}
        at_risk = [conflict for home in homes for conflict in home.at_risk]
        refusals = [
            refusal
            for refusal in refusals
            if refusal.cause is Cause.OUT_ARGUMENT
            or (op.hooked and refusal.blocker is refusal.target)
            or self.born_in.get(refusal.blocker, self._home_of(refusal.blocker)) in homes
        ]
        target = op.writes[0]
        if self._can_move(op):
            self.plan.movable.add(op)
        if not (at_risk or refusals):
            return
        others = [(self._copy_for(c.save), c) for c in at_risk] + [
            (self._free(r), r) for r in refusals
        ]
        if op in self.plan.movable and self.allowed(OutOfPlace(op, target)):
            has_choice = not refusals and all(r and self.allowed(r) for r, _ in others)
            if not (has_choice and _smaller([c.save.value for c in at_risk], target)):
                self.plan.repairs[OutOfPlace(op, target)] += [*conflicts, *refusals]
                self.homes[target.identity] = _Home([target.identity])
                self.moved.add(op)
                return
        for repair, finding in others:
            self._add(repair, finding)
        for home in homes:
            home.at_risk.clear()

    def _add(self, repair: Repair | None, finding: Finding) -> None:
        if repair is not None and self.allowed(repair):
            self.plan.repairs[repair].append(finding)
        else:
            self.plan.unrepaired.append(finding)

    def _can_move(self, op: OpRecord) -> bool:
        """The conditions of `OutOfPlace`, in their order."""
        target = op.writes[0]
        memory = self.flow.memory[target]
        return (
            (len(op.writes) == 1 and target not in op.fixed and op.out is None)
            and (memory.is_local and not memory.tangled)
            and not self._alias_is_read_after(op, target)
            and (op.grad_enabled or not target.requires_grad)
            and (not op.hooked or op.has_twin and self.last_use[target.identity] <= op.index)
        )

    def _alias_is_read_after(self, op: OpRecord, target: Value) -> bool:
        tensors = self._home_of(target).tensors
        for position in reversed(range(len(tensors))):
            other = tensors[position]
            if self.last_use[other] <= op.index or self._home_of(other) is not self._home_of(
                target
            ):
                del tensors[position]  # For good, which keeps long chains linear.
            elif other is not target.identity and not self._are_disjoint(other, target.identity):
                return True
        return False

    def _overlap(self, a: Value, b: Value) -> bool:
        memory = self.flow.memory
        return memory.get(a) is memory[b] and not self._are_disjoint(a.identity, b.identity)

    def _are_disjoint(self, a: Value, b: Value) -> bool:
        first, second = self.pieces.get(a), self.pieces.get(b)
        if not (first and second) or first.op is not second.op:
            return False
        positions = {first.piece, second.piece}
        apart = len(positions) == 2 and all(p is not None and p >= 0 for p in positions)
        return apart and not self.flow.memory[a].overlapping

    def _copy_for(self, save: Save) -> Repair | None:
        op, value = save.op, save.value
        if save.is_result:
            if value.alias is Alias.SAME and op not in self.moved:
                is_simple = len(op.writes) == 1 and op.writes[0] not in op.fixed
                return WriteViaCopy(op, op.writes[0]) if is_simple else None
            return self._copy_of_result(value)
        passes_on = any(value in r.sources and r.alias is not Alias.SAME for r in op.results)
        written = value in op.writes and op.operands.count(value) == 1
        return None if value in op.fixed or passes_on or written else CopyOperand(op, value)

    def _copy_of_result(self, value: Value) -> Repair | None:
        return CopyResult(value) if not value.sources or value.op in self.moved else None

    def _free(self, refusal: Refusal) -> Repair | None:
        """How to make a refused write legal where it is."""
        blocker, op = refusal.blocker, refusal.writer
        if refusal.cause is Cause.OUT_ARGUMENT:
            return ComputeThenCopy(op)
        if refusal.cause is Cause.SPLIT_OUTPUT:
            assert blocker.op is not None
            return SeparateViews(blocker.op) if blocker.op.name in DIM_POSITION else None
        if refusal.cause is Cause.PASSED_THROUGH:
            return None if op.hooked else self._copy_of_result(blocker)
        if blocker.identity.origin in (Origin.PARAMETER, Origin.STATE) or blocker.identity.sources:
            return None
        born = blocker.op.index if blocker.op else -1
        others = (v for v in self.flow.memory[blocker].values if v.identity is not blocker.identity)
        return None if any(v.op and v.op.index < born for v in others) else CopyResult(blocker)


def _smaller(saved: list[Value], target: Value) -> bool:
    """Whether copying `saved` takes fewer bytes than a new `target`."""
    sizes = [value.nbytes for value in (target, *saved)]
    if None in sizes:
        sizes = [1 if is_partial(value) else 64 for value in (target, *saved)]
    return sum(sizes[1:]) < sizes[0]  # type: ignore[arg-type,operator]
