"""Decides where each hazard's fix comes from: the plan, a copy for its saver, or its loop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ...ir.causes import LOOP_MISTAKES
from ...ir.hazard import Hazard
from ...pipeline import PlannedTrace
from .fixes import CannotPatch, Line, Outcome, line_of
from .loops import fix_loop
from .planning import SourcePlanner
from .source import Sources

_ONLY_POSSIBLE = "the hazard is only possible. Give example inputs to find out"
_NOT_LOGGED = (
    "it came late in the run, when ops were no longer logged. Run that step under `diagnose` "
    "again, or use `fx-inplace-fix run --fix` with enough `--steps`"
)


def outcomes_for(
    hazards: Sequence[Hazard],
    traces: Sequence[PlannedTrace],
    sources: Sources,
    built_in: str | None,
) -> list[Outcome]:
    """At least one outcome for each hazard, and those for the later writes that it hides."""
    planner = SourcePlanner(traces, sources, built_in)
    outcomes = dict.fromkeys(planner.outcomes(hazards))
    at_write: dict[Line, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        at_write[line_of(outcome.written_at)].append(outcome)
    for hazard in hazards:
        own = at_write[line_of(hazard.written_at)]
        found = _from_traces(hazard, own, planner)
        if hazard.loop or hazard.cause in LOOP_MISTAKES:
            found = _or_loop_fix(found, hazard, hazards, sources)
        for outcome in own:
            if outcome not in found and outcome.is_at_save_of(hazard):
                outcomes.pop(outcome, None)
        outcomes.update(dict.fromkeys(found))
    if any(planned.trace.has_gaps for planned in traces):
        return [_with_gaps(outcome, hazards) for outcome in outcomes]
    return list(outcomes)


def _with_gaps(outcome: Outcome, hazards: Sequence[Hazard]) -> Outcome:
    """A full log may have a safe edit, where one with gaps has none. The loop's edits need none."""
    is_the_loops = any(outcome.is_at_write_of(h) for h in hazards if h.cause in LOOP_MISTAKES)
    if is_the_loops or (outcome.fix and outcome.fix.is_safe):
        return outcome
    return replace(outcome, fix=None, reason=_NOT_LOGGED)


def _from_traces(hazard: Hazard, traced: list[Outcome], planner: SourcePlanner) -> list[Outcome]:
    """What the traces give for one hazard. `traced` is what the plan has at its write."""
    places = hazard.written_at, hazard.saved_at
    if hazard.possible:
        return [*traced, Outcome(*places, reason=_ONLY_POSSIBLE, is_needed=False)]
    if hazard.cause in LOOP_MISTAKES:  # A copy of each weight would only hide the mistake.
        return []
    has_saver = bool(hazard.saver or hazard.saved_at)
    own = (each for each in traced if each.is_at_save_of(hazard) and each.has_saver == has_saver)
    # A write that is out of place harms no saver, whether or not the trace knows of that one.
    if any(own) or line_of(hazard.written_at) in planner.moved_lines:
        return traced
    # With `create_graph`, a pass saves again what the forward saved, and so gets that saver's copy.
    if hazard.saver in ("grad", "backward") and any(each.has_saver for each in traced):
        return traced
    if copies := planner.copies_for_saver(hazard):
        return traced + copies
    reason = _why_no_fix(hazard, planner.lines.traces, planner.lines.sources)
    return [*traced, Outcome(*places, reason=reason)]


def _or_loop_fix(
    found: list[Outcome], hazard: Hazard, hazards: Sequence[Hazard], sources: Sources
) -> list[Outcome]:
    """`found` if it mends the hazard safely, and else the edit of the training loop."""
    if found and all(outcome.fix and outcome.fix.is_safe for outcome in found):
        return found
    places = hazard.written_at, hazard.saved_at
    try:
        fix = fix_loop(hazard, hazards, sources)
    except CannotPatch as reason:
        return found or [Outcome(*places, reason=str(reason))]
    is_no_better = found and all(outcome.fix for outcome in found) and not fix.is_safe
    return found if is_no_better else [Outcome(*places, fix)]


def _why_no_fix(hazard: Hazard, traces: Sequence[PlannedTrace], sources: Sources) -> str:
    if hazard.written_at:
        try:
            sources[hazard.written_at.file]
        except CannotPatch as reason:
            return str(reason)
    stopped = next((each.trace.obstacle for each in traces if not each.trace.complete), None)
    if stopped is not None:
        return f"the forward could not be followed this far, because {stopped}"
    return f"the fix is a choice for you to make. {hazard.advice.removesuffix('.')}"
