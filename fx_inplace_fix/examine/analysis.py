"""Gathers a model's report from its traces, and from a trial run where tracing stops."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from torch import nn

from ..backends.source.constructors import with_layer_places
from ..capture.models import forward_of, is_leaf_layer
from ..capture.recorded.monitor import Monitor
from ..capture.symbolic.isolation import collection_paused
from ..capture.symbolic.signature import Call, Signature
from ..errors import UsageError
from ..ir.hazard import Obstacle, Unexamined, merged
from ..pipeline import Analysis, PlannedTrace, in_mode, plan_run, trace_any_shape, trace_each_mode
from ..report.report import Report
from .trial import observe


def report_on(model: nn.Module, examples: Call | None, built_in: str | None) -> Report:
    """`built_in` is the file that builds the model, where a bare `Sequential` may be found."""
    extras = nn.Module()
    with collection_paused():
        general = trace_any_shape(model, examples, extras)
        first_call = [analysis for analysis in general if analysis.call is general[0].call]
        own = (
            trace_each_mode(model, examples, extras, shape_specialized=True)
            if examples
            else first_call
        )
    graphs = [g if a.obstacle and not g.obstacle else a for a, g in zip(own, general)]
    tiers: dict[str, Obstacle | None] = {}
    for analysis in graphs:
        tiers.setdefault(analysis.mode, analysis.obstacle)

    files = [built_in] if built_in else []
    failed = any(analysis.trace.failed for analysis in (*general, *own))
    unexamined = [Unexamined.after_internal_error("tracing")] if failed else []

    if examples is None:
        traces = own + [a for a in general[len(own) :] if a.trace.complete]
        complete = all(analysis.trace.complete for analysis in own)
        traces += [] if complete else list(_parts_of(model))
        hazards = [hazard for analysis in traces for hazard in analysis.hazards.values()]
        return Report(
            with_layer_places(merged(hazards), [model], files),
            tiers,
            graphs,
            lambda: [*traces],
            built_in,
            complete,
            has_examples=False,
            unexamined=unexamined,
        )

    symbolic = [analysis for analysis in own if analysis.trace.obstacle is None]
    runs = _trial_runs(model, own)
    found = [hazard for analysis in symbolic for hazard in analysis.hazards.values()]
    traced_lines = {hazard.written_at for hazard in found}
    for analysis, monitor in runs.items():
        # A run after a whole trace is there for what happens in backward, and adds only that.
        known = traced_lines if analysis in symbolic else ()
        found += [hazard for hazard in monitor.log.hazards if hazard.written_at not in known]
        unexamined += monitor.log.unexamined
    logs = [(monitor.run, monitor.log.hazards) for monitor in runs.values()]

    def all_traces() -> list[PlannedTrace]:
        return [*symbolic, *(planned for log in logs for planned in plan_run(*log))]

    return Report(
        with_layer_places(merged(found), [model], files),
        tiers,
        graphs,
        all_traces,
        built_in,
        unexamined=unexamined,
    )


def _trial_runs(model: nn.Module, analyses: list[Analysis]) -> dict[Analysis, Monitor]:
    """A real run for each mode that has no whole trace, or a custom backward that may write."""
    runs = {}
    for analysis in analyses:
        if analysis.trace.obstacle or any(op.saves_last for op in analysis.trace.ops):
            # The examples need only fit the present mode: a detector wants targets to train.
            is_needed = analysis is analyses[0] and analysis.trace.obstacle is not None
            with in_mode(model, analysis.flags), suppress(*() if is_needed else (UsageError,)):
                runs[analysis] = observe(model, analysis.call)
    return runs


def _parts_of(model: nn.Module) -> Iterator[Analysis]:
    """Traces of the submodules, each on its own, as far down as it takes."""
    for child in model.children():
        if is_leaf_layer(child):
            continue
        found = []
        if type(child).forward is not nn.Module.forward:
            call = Signature(forward_of(child)).likely_calls()[0]
            found = trace_each_mode(child, call, nn.Module(), shape_specialized=False)
        yield from found
        if not found or not all(analysis.trace.complete for analysis in found):
            yield from _parts_of(child)
