"""Gathers a model's report from its traces, and from a trial run where tracing stops."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import nn

from ..capture.models import forward_of
from ..capture.symbolic.isolation import collection_paused
from ..capture.symbolic.signature import Call, Signature
from ..errors import UsageError
from ..ir.hazard import Hazard, Obstacle, Unexamined, merged
from ..pipeline import Analysis, in_mode, trace_and_plan, trace_any_shape, trace_each_mode
from ..report.report import Report
from .trial import observe, trial


def report_on(model: nn.Module, examples: Call | None, built_in: str | None) -> Report:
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

    failed = any(analysis.trace.failed for analysis in (*general, *own))
    unexamined = [Unexamined.after_internal_error("tracing")] if failed else []

    if examples is None:
        traces = own + [a for a in general[len(own) :] if a.trace.complete]
        complete = all(analysis.trace.complete for analysis in own)
        traces += [] if complete else list(_parts_of(model))
        hazards = [hazard for analysis in traces for hazard in analysis.hazards.values()]
        return Report(
            merged(hazards),
            tiers,
            graphs,
            lambda: traces,
            built_in,
            complete,
            has_examples=False,
            unexamined=unexamined,
        )

    hazards = [hazard for analysis in own for hazard in _hazards_of(model, analysis, own[0])]
    return Report(
        merged(hazards),
        tiers,
        graphs,
        lambda: [_recorded(model, a) for a in own],
        built_in,
        unexamined=unexamined,
    )


def _hazards_of(model: nn.Module, analysis: Analysis, present: Analysis) -> list[Hazard]:
    if analysis.trace.obstacle is None:
        return list(analysis.hazards.values())
    # The examples need only fit the present mode: a detector wants targets in train mode alone.
    with in_mode(model, analysis.flags), suppress(*() if analysis is present else (UsageError,)):
        return observe(model, analysis.call)
    return []


def _recorded(model: nn.Module, analysis: Analysis) -> Analysis:
    """The record of one run on the examples, which any forward has, traceable or not."""
    with in_mode(model, analysis.flags), trial(model, analysis.call) as call:
        if any(map(nn.parameter.is_lazy, model.parameters())):
            with (
                torch.no_grad(),
                suppress(Exception),
            ):  # The record will say what failed.
                model(*call.args, **call.kwargs)
        return trace_and_plan(model, call, nn.Module(), shape_specialized=True, lenient=True)


def _parts_of(model: nn.Module) -> Iterator[Analysis]:
    """Traces of the submodules, each on its own, as far down as it takes."""
    for child in model.children():
        if next(child.children(), None) is None and type(child).__module__.startswith("torch."):
            continue
        found = []
        if type(child).forward is not nn.Module.forward:
            call = Signature(forward_of(child)).likely_calls()[0]
            found = trace_each_mode(child, call, nn.Module(), shape_specialized=False)
        yield from found
        if not found or not all(analysis.trace.complete for analysis in found):
            yield from _parts_of(child)
