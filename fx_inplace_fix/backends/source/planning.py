"""Plans the repairs again, with only those that source edits can make."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args

from ...analysis.naming import name_of_saved
from ...analysis.planner import copy_for_saver, plan_repairs
from ...ir.causes import LOOP_MISTAKES, Kind
from ...ir.hazard import Hazard
from ...ir.plan import Backend, Conflict, Cost, Finding, Findings, OutOfPlace, Repair, Save
from ...ir.site import Place
from ...ir.trace import OpRecord
from ...pipeline import PlannedTrace
from .edits import proposal_for
from .fixes import CannotPatch, Fix, Line, Outcome, line_of
from .lines import Lines
from .proposals import Proposal
from .source import Sources

_UNPROVEN = "no edit is provably right"


class SourcePlanner:
    """Finds the fixes that the traces give for a report's hazards."""

    def __init__(
        self, traces: Sequence[PlannedTrace], sources: Sources, built_in: str | None
    ) -> None:
        self.lines = Lines(traces, sources, built_in)
        self.backend = Backend(frozenset(get_args(Repair)), self._cost)
        self.proposals: dict[Repair, Proposal | CannotPatch] = {}
        self.moved_lines: set[Line] = set()
        """The lines whose writes `outcomes` has taken out of place."""
        self._at_line: dict[Line, list[OpRecord]] = defaultdict(list)
        for place, ops in self.lines.at_place.items():
            self._at_line[line_of(place)] += ops

    def outcomes(self, hazards: Sequence[Hazard]) -> Iterator[Outcome]:
        """An outcome for each finding of the traces that is behind one of `hazards`."""
        for planned in self.lines.traces:
            plan = plan_repairs(planned.flow, _behind(hazards, planned), self.backend)
            for repair, findings in plan.repairs.items():
                proposal = self.proposals[repair]
                assert isinstance(proposal, Proposal)
                yield from (_outcome(finding, proposal.fix) for finding in findings)
                if isinstance(repair, OutOfPlace):
                    self.moved_lines.add(line_of(repair.op.write_place))
            # Users are told why the repair that a graph would get cannot be an edit.
            preferred = {f: repair for repair, found in planned.plan.repairs.items() for f in found}
            for finding in plan.unrepaired:
                reason = self._try(preferred[finding]) if finding in preferred else None
                text = str(reason) if isinstance(reason, CannotPatch) else _UNPROVEN
                yield _outcome(finding, None, text)

    def copies_for_saver(self, hazard: Hazard) -> list[Outcome]:
        """For a hazard whose write no trace shows after its save, such as one of a later call.

        The saver can still get a copy, if it is clear which of its tensors is meant.
        """
        saves = self._saves_behind(hazard)
        repairs = [copy_for_saver(save) for save in saves]
        proposals = [self._try(repair) for repair in repairs if repair]
        fixes = [proposal.fix for proposal in proposals if isinstance(proposal, Proposal)]
        if len(fixes) < len(saves):
            return []
        return [Outcome(hazard.written_at, hazard.saved_at, fix) for fix in fixes]

    def _saves_behind(self, hazard: Hazard) -> list[Save]:
        written = {
            self.lines.trace_of[op].flow.memory[target]
            for op in self._at_line[line_of(hazard.written_at)]
            for target in op.writes
        }
        savers = self._at_line[line_of(hazard.saved_at)] if hazard.saved_at else []
        candidates = [Save(op, value) for op in savers for value in op.saves]
        if hazard.kind is Kind.UNSEEN_WRITE and hazard.saver and not candidates:
            # A custom Function has kept the tensor on its `ctx`, where no trace of a run sees it.
            functions = (op for op in savers or self.lines.trace_of if op.saves_last)
            candidates = [
                Save(op, value)
                for op in functions
                if not op.writes
                for value in (*op.operands, *op.results)
            ]

        def is_meant(save: Save) -> bool:
            memory = self.lines.trace_of[save.op].flow.memory[save.value]
            return memory in written or (
                not memory.is_local and name_of_saved(save) == hazard.tensor
            )

        return list(filter(is_meant, candidates))

    def _try(self, repair: Repair) -> Proposal | CannotPatch:
        if repair not in self.proposals:
            try:
                self.proposals[repair] = proposal_for(self.lines, repair)
            except CannotPatch as reason:
                self.proposals[repair] = CannotPatch(*reason.args)  # Without its frames.
        return self.proposals[repair]

    def _cost(self, repair: Repair) -> Cost | None:
        proposal = self._try(repair)
        return proposal.cost if isinstance(proposal, Proposal) else None


def _behind(hazards: Sequence[Hazard], planned: PlannedTrace) -> Findings:
    """The findings to edit for. A trace may have more than what has in fact gone wrong."""
    real = [h for h in hazards if not h.possible and h.cause not in LOOP_MISTAKES]
    writes = {line_of(hazard.written_at) for hazard in real}
    saves = {line_of(hazard.saved_at) for hazard in real if hazard.saved_at}
    steps = {line_of(hazard.written_at) for hazard in hazards if hazard.cause in LOOP_MISTAKES}
    findings = planned.findings

    def is_reported(conflict: Conflict) -> bool:
        written, saved = map(line_of, _places(conflict))
        if conflict.next_call:
            return written in writes and (saved in saves or saved is None)
        return written in writes or (saved in saves and written not in steps)

    conflicts = [c for c in findings.conflicts if c not in findings.possible and is_reported(c)]
    # PyTorch stops at the first refused write, so a report may lack the later ones.
    refusals = [refusal for refusal in findings.refusals if refusal not in findings.possible]
    return replace(findings, conflicts=conflicts, refusals=refusals)


def _outcome(finding: Finding, fix: Fix | None, reason: str = "") -> Outcome:
    return Outcome(*_places(finding), fix, reason, has_saver=isinstance(finding, Conflict))


def _places(finding: Finding) -> tuple[Place | None, Place | None]:
    saved_at = finding.save.op.place if isinstance(finding, Conflict) else None
    return finding.writer.write_place, saved_at
