"""The calls that each source line serves. A line's edit must be right for every one of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from ...analysis.aliases import is_partial
from ...analysis.planner import Finding
from ...compat.liveness import is_read_later
from ...ir.trace import OpRecord, Variable
from ...pipeline import Analysis
from .constructors import Constructors
from .source import CannotPatch, Sources


class Lines:
    def __init__(
        self, analyses: Sequence[Analysis], sources: Sources, built_in: str | None
    ) -> None:
        self.analyses, self.sources = analyses, sources
        self.constructors = Constructors(
            [analysis.model for analysis in analyses], self.sources, built_in
        )
        self.analysis_of = {op: a for a in analyses for op in a.trace.ops}
        self.at_place: dict[object, list[OpRecord]] = defaultdict(list)
        for op in self.analysis_of:
            self.at_place[op.place].append(op)
        self.findings_of: dict[OpRecord, list[Finding]] = defaultdict(list)
        for analysis in analyses:
            found: list[Finding] = [*analysis.findings.conflicts, *analysis.findings.refusals]
            for finding in found:
                self.findings_of[finding.writer].append(finding)
        self.outcomes: dict[tuple[Any, ...], Any] = {}

    def once(self, work: Callable[..., Any], *key: Any) -> Any:
        """What `work` gives or raises, worked out once for all the calls of a line."""
        if (work, *key) not in self.outcomes:
            try:
                self.outcomes[work, *key] = work(self, *key)
            except CannotPatch as reason:
                self.outcomes[work, *key] = reason
        outcome = self.outcomes[work, *key]
        if isinstance(outcome, CannotPatch):
            raise CannotPatch(*outcome.args)
        return outcome

    def holders(self, op: OpRecord) -> list[Variable] | None:
        """The variables through which later code may see the write. None if anything else may."""
        analysis = self.analysis_of[op]
        if op not in analysis.plan.movable:
            return None
        target, flow = op.writes[0], analysis.flow
        if is_partial(target) and any(
            flow.memory[v] is flow.memory[target] for v in flow.trace.outputs
        ):
            return None  # The caller would get other strides.
        holders = [
            variable
            for variable in op.variables
            if (
                variable.values is None
                or any(analysis.plan.overlap(v, target) for v in variable.values)
            )
            and (
                variable.instruction is None or is_read_later(*variable.instruction, variable.name)
            )
        ]
        # An old name may also wait on Python's stack, as the first `x` of `x + f(x)` does.
        is_read = flow.last_read[target] > op.index
        return None if is_read and not holders else holders
