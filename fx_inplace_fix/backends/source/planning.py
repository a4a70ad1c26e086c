"""Plans the repairs again, with only those that source edits can make."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import get_args

from ...analysis.naming import name_of_saved
from ...analysis.planner import copy_for_saver, plan_repairs
from ...ir.hazard import LOOP_MISTAKES, Hazard
from ...ir.plan import Backend, Conflict, Cost, Finding, Findings, Repair, Save
from ...ir.site import Place
from ...ir.trace import Origin
from ...pipeline import PlannedTrace
from .edits import proposal_for
from .fixes import CannotPatch, Outcome, line_of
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

    def outcomes(self, hazards: Sequence[Hazard]) -> Iterator[Outcome]:
        """An outcome for each finding of the traces that is behind one of `hazards`."""
        for planned in self.lines.traces:
            plan = plan_repairs(planned.flow, _behind(hazards, planned), self.backend)
            for repair, findings in plan.repairs.items():
                proposal = self.proposals[repair]
                assert isinstance(proposal, Proposal)
                yield from (Outcome(*_places(finding), proposal.fix) for finding in findings)
            # Users are told why the repair that a graph would get cannot be an edit.
            preferred = {f: repair for repair, found in planned.plan.repairs.items() for f in found}
            for finding in plan.unrepaired:
                reason = self._try(preferred[finding]) if finding in preferred else None
                text = str(reason) if isinstance(reason, CannotPatch) else _UNPROVEN
                yield Outcome(*_places(finding), reason=text)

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
        if hazard.saved_at is None:
            return []
        at_place, saves = self.lines.at_place, []
        written = {
            self.lines.trace_of[op].flow.memory[target]
            for place, ops in at_place.items()
            if line_of(place) == line_of(hazard.written_at)
            for op in ops
            for target in op.writes
        }
        for place in (place for place in at_place if line_of(place) == line_of(hazard.saved_at)):
            for op in at_place[place]:
                memory = self.lines.trace_of[op].flow.memory
                for save in (Save(op, value) for value in op.saves):
                    is_state = memory[save.value].origins != {Origin.LOCAL}
                    is_named = is_state and name_of_saved(save) == hazard.tensor
                    if is_named or memory[save.value] in written:
                        saves.append(save)
        return saves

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


def _places(finding: Finding) -> tuple[Place | None, Place | None]:
    saved_at = finding.save.op.place if isinstance(finding, Conflict) else None
    return finding.writer.write_place, saved_at
