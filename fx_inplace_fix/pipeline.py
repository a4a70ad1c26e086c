"""trace -> dataflow -> hazards -> plan -> rewrite, for each mode and way of calling a model."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

from torch import fx, nn

from .analysis.aliases import Dataflow
from .analysis.hazards import find_hazards
from .analysis.naming import describe
from .analysis.planner import plan_repairs
from .backends.graph import ops
from .backends.graph.rewrite import rewrite
from .capture.models import forward_of
from .capture.recorded.builder import RecordedTrace, build_trace
from .capture.recorded.log import RunLog
from .capture.symbolic.isolation import collection_paused
from .capture.symbolic.result import SymbolicTrace
from .capture.symbolic.signature import Call, Signature
from .capture.symbolic.tracer import trace
from .errors import report_internal_error
from .ir.causes import LOOP_MISTAKES, Cause
from .ir.hazard import Hazard, Obstacle
from .ir.plan import GRAPH, Conflict, Finding, Findings, OutOfPlace, Plan, Refusal, WriteViaCopy
from .ir.site import Place
from .ir.trace import Trace


@dataclass(frozen=True, eq=False)
class PlannedTrace:
    """A trace of either kind, with its hazards and the plan to repair them."""

    trace: Trace
    flow: Dataflow
    findings: Findings
    hazards: dict[Finding, Hazard]
    plan: Plan


def plan_trace(traced: Trace) -> PlannedTrace:
    flow = Dataflow(traced)
    findings = find_hazards(flow)
    return PlannedTrace(
        traced, flow, findings, describe(findings), plan_repairs(flow, findings, GRAPH)
    )


def plan_run(run: RunLog, hazards: Sequence[Hazard]) -> list[PlannedTrace]:
    """The stretches of a recorded run, each with a plan for the `hazards` that the run showed."""
    with collection_paused():
        traces = [build_trace(steps) for steps in run.steps.stretches()]
        return [
            _plan_recorded(each, hazards, each is traces[-1] and run.has_failed) for each in traces
        ]


def _plan_recorded(traced: RecordedTrace, hazards: Sequence[Hazard], is_cut: bool) -> PlannedTrace:
    """A trace shows what could go wrong, and the run has shown which of that did.

    If an error has cut the run short, the saves that no backward pass has read yet count too.
    """
    traced.complete = not is_cut
    flow = Dataflow(traced)
    flow.reached = set(traced.ops)
    findings = find_hazards(flow)
    # A mistake in the loop, such as an early step, is mended by moving statements.
    in_loop = {_line_of(h.written_at) for h in hazards if h.cause in LOOP_MISTAKES}
    reported = {_line_of(h.written_at) for h in hazards if h.cause not in LOOP_MISTAKES}

    def is_real(conflict: Conflict) -> bool:
        saver, writer = conflict.save.op, conflict.writer
        line = _line_of(writer.write_place)
        if conflict.next_call or line in in_loop - reported:
            return False
        if conflict.target.hidden or conflict.target in writer.statistics:
            return line in reported and traced.was_read_after(saver, writer)
        return traced.was_read_after(saver, writer) or (is_cut and traced.calls[saver].read_at < 0)

    def was_refused(refusal: Refusal) -> bool:
        """The log knows whether a tensor was a leaf only as of the time when it first met it."""
        is_about_leaf = refusal.cause in (Cause.LEAF, Cause.PARAMETER)
        return not is_about_leaf or _line_of(refusal.writer.write_place) in reported

    findings = replace(
        findings,
        conflicts=[conflict for conflict in findings.conflicts if is_real(conflict)],
        refusals=[refusal for refusal in findings.refusals if was_refused(refusal)],
    )
    return PlannedTrace(
        traced, flow, findings, describe(findings), plan_repairs(flow, findings, GRAPH)
    )


def _line_of(place: Place | None) -> tuple[str, int] | None:
    return None if place is None else (place.file, place.line)


_NOTHING_PLANNED = plan_trace(Trace([], [], []))


@dataclass(frozen=True, eq=False)
class Analysis(PlannedTrace):
    """A planned symbolic trace, with the rewritten graph for one mode and way of calling."""

    trace: SymbolicTrace
    model: nn.Module
    flags: tuple[bool, ...]
    """Each module's `training` flag."""
    call: Call
    shape_specialized: bool
    repaired: fx.Graph
    obstacle: Obstacle | None
    """Why `repaired` cannot stand in for the forward, if it cannot."""

    @property
    def mode(self) -> str:
        return "train" if self.flags[0] else "eval"

    @property
    def kept(self) -> int:
        """How many in-place ops stay as they are, the updates of a layer's own state apart."""
        changed = {r.op for r in self.plan.repairs if isinstance(r, OutOfPlace | WriteViaCopy)}
        writers = (s for s in self.trace.ops if any(v not in s.fixed for v in s.writes))
        return sum(op not in changed for op in writers)

    def repairs_as(self, other: Analysis) -> bool:
        """Whether both have a graph for one mode, with the same repairs at the same lines."""

        def repairs(analysis: Analysis) -> Counter[object]:
            planned = analysis.plan.repairs.items()
            return Counter((type(r), found[0].writer.write_place) for r, found in planned if found)

        usable = self.flags == other.flags and not (self.obstacle or other.obstacle)
        return usable and repairs(self) == repairs(other)

    def printouts(self, as_code: bool = False) -> tuple[str, str]:
        """The graph before and after the repairs, as fx prints it or as Python code."""
        show = _code_of if as_code else _printout_of
        return show(self.trace.graph), show(self.repaired)


def _printout_of(graph: fx.Graph) -> str:
    # A count of users would differ on lines that no repair has touched.
    return re.sub(r" : \[num_users=\d+\]", "", f"{graph}\n")


def _code_of(graph: fx.Graph) -> str:
    """Without the statements that free each value, which a repair moves to other lines."""
    code = graph.python_code("self").src
    code = code[code.index("def forward") :].replace(f"{ops.__name__.replace('.', '_')}_", "")
    lines = (re.sub(r";  [\w =]+ = None$", "", line) for line in code.splitlines())
    return "".join(f"{line}\n" for line in lines if line.strip())


def trace_and_plan(
    model: nn.Module,
    call: Call,
    extras: nn.Module,
    *,
    shape_specialized: bool,
) -> Analysis:
    """Never fails: a fault in any stage gives an empty analysis, whose obstacle says so."""
    stage = "tracing"
    try:
        with collection_paused():
            forward = forward_of(model)
            traced = trace(model, forward, call, extras, shape_specialized=shape_specialized)
            stage = "planning"
            planned = plan_trace(traced)
            stage = "rewriting"
            repaired = rewrite(traced, planned.plan)
    except Exception as error:
        report_internal_error(stage, error)
        traced = SymbolicTrace.after_fault(stage, error, extras)
        planned, repaired = replace(_NOTHING_PLANNED, trace=traced), fx.Graph()
    obstacle = traced.obstacle
    if obstacle is None and planned.plan.unrepaired:
        writer = planned.plan.unrepaired[0].writer
        obstacle = Obstacle(
            f"no graph repair is provably right for `{writer.name}`", writer.write_place
        )
    flags = tuple(state["training"] for state in _states_of(model))
    return Analysis(
        **vars(planned),
        model=model,
        flags=flags,
        call=call,
        shape_specialized=shape_specialized,
        repaired=repaired,
        obstacle=obstacle,
    )


def _states_of(model: nn.Module) -> list[dict[str, Any]]:
    """A scripted or compiled part keeps its mode elsewhere, and is never traced."""
    return [vars(module) for module in model.modules() if "training" in vars(module)]


def each_mode(model: nn.Module) -> Iterator[list[bool]]:
    """The `training` flags as they are now, then all on and all off."""
    now = [state["training"] for state in _states_of(model)]
    yield now
    yield from (flags for flags in ([True] * len(now), [False] * len(now)) if flags != now)


@contextmanager
def in_mode(model: nn.Module, flags: Sequence[bool]) -> Iterator[None]:
    """Sets the flags directly: an override of `train()` may do more, such as merging weights."""
    states = _states_of(model)
    before = [state["training"] for state in states]

    def set_flags(values: Sequence[bool]) -> None:
        # One call into C, so that no interrupt can leave the model half in another mode.
        list(map(dict.__setitem__, states, repeat("training"), values))

    try:
        set_flags(flags)
        yield
    finally:
        set_flags(before)


def trace_each_mode(
    model: nn.Module, call: Call, extras: nn.Module, *, shape_specialized: bool
) -> list[Analysis]:
    analyses = []
    for flags in each_mode(model):
        with in_mode(model, flags):
            analyses.append(
                trace_and_plan(model, call, extras, shape_specialized=shape_specialized)
            )
    return analyses


def trace_any_shape(model: nn.Module, examples: Call | None, extras: nn.Module) -> list[Analysis]:
    """Traces that use no example's shape, for each mode. The first is for the present mode."""
    calls = [examples] if examples else Signature(forward_of(model)).likely_calls()
    return [
        a for call in calls for a in trace_each_mode(model, call, extras, shape_specialized=False)
    ]


def specialize(general: list[Analysis], extras: nn.Module) -> list[Analysis]:
    """The same traces on their examples, the present mode's first.

    Each costs a real forward pass. If that teaches nothing in the present mode, it is spared for
    the other modes that have a graph already.
    """
    specialized: list[Analysis] = []
    for analysis in general:
        if not specialized or analysis.obstacle or not specialized[0].repairs_as(general[0]):
            with in_mode(analysis.model, analysis.flags):
                specialized.append(
                    trace_and_plan(analysis.model, analysis.call, extras, shape_specialized=True)
                )
    return specialized
