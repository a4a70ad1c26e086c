"""Plans the repairs again, with only those that source edits can make."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from ...analysis.hazards import Conflict
from ...analysis.planner import plan_repairs
from ...ir.hazard import Hazard
from ...ir.plan import Repair
from .edits import edits_for
from .fixes import CannotPatch, Fix, Outcome
from .lines import Lines
from .source import Sources


def fixes_from_traces(
    traces: Sequence[Any], hazards: Sequence[Hazard], sources: Sources, built_in: str | None
) -> list[Outcome]:
    lines = Lines(traces, sources, built_in)
    return [outcome for planned in traces for outcome in _replan(planned, lines)]


def _replan(analysis: Any, lines: Lines) -> list[Outcome]:
    reasons: dict[Any, str] = {}
    edits_of = cache(partial(edits_for, lines))

    def is_editable(repair: Repair) -> bool:
        try:
            edits_of(repair)
        except CannotPatch as reason:
            reasons[repair] = str(reason)
        return repair not in reasons

    def places(finding: Any) -> tuple[Any, Any]:
        saver = finding.save.op.place if isinstance(finding, Conflict) else None
        return finding.writer.write_place, saver

    plan = plan_repairs(analysis.flow, analysis.findings, is_editable)
    first_choice = {f: repair for repair, found in analysis.plan.repairs.items() for f in found}
    unproven = "no edit is provably right"
    return [
        Outcome(*places(finding), Fix("Keep the saved tensor.", tuple(edits_of(repair))))
        for repair, found in plan.repairs.items()
        for finding in found
    ] + [
        Outcome(*places(f), reason=reasons.get(first_choice.get(f), unproven))
        for f in plan.unrepaired
    ]
