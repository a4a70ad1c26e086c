"""What a report holds, apart from how it is shown.

What needs torch is imported on use, because the process that supervises `run` only prints.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Self

from ..backends.source.fixes import Outcome
from ..errors import report_internal_error
from ..ir.hazard import Hazard, HazardLog, Obstacle, Unexamined
from .graphs import graph_diff

if TYPE_CHECKING:
    from ..backends.source.patch import Patch
    from ..pipeline import Analysis, PlannedTrace

_NEEDS_EXAMPLES = Unexamined(
    "the parts that cannot be traced", "Give example inputs (`--input`) to check the rest."
)


class Contents:
    """The findings about one model, or about one block of training code.

    A report on a `HazardLog` follows that log until `close`, so it can be read while its block
    runs. From then on it is a value, as any other report is from the start.

    Args:
        hazards: The hazards, which are merged already, or the log that collects them.
        obstacles: For "train" and "eval" mode, why the model runs guarded, or None.
        graphs: The analyses that `make_autograd_safe` would take its graphs from.
        traces: Gives the analyses that pictures and patches are made from, on first use.
        built_in: The file that builds the model, where a bare `Sequential` may be found.
        complete: False if a part could not be traced, and there were no examples to run it on.
        has_examples: Whether the hazards were found with real inputs.
        unexamined: Any other parts that were not examined.
        patch: The fixes, if they have been made already, as by another process.
        repaired: Whether the run that found the hazards also repaired them.
    """

    def __init__(
        self,
        hazards: HazardLog | Sequence[Hazard],
        obstacles: Mapping[str, Obstacle | None] | None = None,
        graphs: Sequence[Analysis] = (),
        traces: Callable[[], Sequence[PlannedTrace]] = list,
        built_in: str | None = None,
        complete: bool = True,
        has_examples: bool = True,
        unexamined: Iterable[Unexamined] = (),
        patch: Patch | None = None,
        repaired: bool = False,
    ) -> None:
        self._found = hazards if isinstance(hazards, HazardLog) else tuple(hazards)
        self._obstacles = dict(obstacles or {})
        self._graphs = tuple(graphs)
        self._traces = traces
        self._kept_traces: Sequence[PlannedTrace] | None = None
        self._built_in = built_in
        self._has_examples = has_examples
        self._unexamined = tuple(unexamined)
        self._repaired = repaired
        # An open report gains hazards, so a patch is kept with those that it was made for.
        self._patch = None if patch is None else (self.hazards, patch)
        if not complete:
            self._unexamined += (_NEEDS_EXAMPLES,)

    def close(self) -> None:
        """Ends the report's block. What the log is told later does not reach the report."""
        self._unexamined = tuple(self.unexamined)
        self._found = tuple(self.hazards)

    def only(self, is_kept: Callable[[Hazard], bool]) -> Self:
        """A closed copy of the report, with just the hazards for which `is_kept` is true."""
        report = copy.copy(self)
        report.close()
        report._found = tuple(filter(is_kept, report.hazards))
        return report

    def lacking(self, parts: Iterable[Unexamined]) -> Self:
        """A closed copy of the report, which also lists `parts` as not examined."""
        report = copy.copy(self)
        report.close()
        report._unexamined += tuple(parts)
        return report

    @property
    def hazards(self) -> list[Hazard]:
        """One hazard for each mistake. The list is the caller's own."""
        if isinstance(self._found, HazardLog):
            return self._found.hazards
        return list(self._found)

    @property
    def unexamined(self) -> list[Unexamined]:
        """The parts that may hold further hazards, each with what to run instead."""
        logged = self._found.unexamined if isinstance(self._found, HazardLog) else []
        return list(dict.fromkeys([*self._unexamined, *logged]))

    @property
    def complete(self) -> bool:
        """Whether all the code was examined."""
        return not self.unexamined

    @property
    def has_examples(self) -> bool:
        """Whether the hazards were found with real inputs."""
        return self._has_examples

    @property
    def repaired(self) -> bool:
        """Whether the run that found the hazards also repaired them."""
        return self._repaired

    @property
    def obstacles(self) -> dict[str, Obstacle | None]:
        """For "train" and "eval" mode: why the model runs guarded, or None if it gets a graph."""
        return dict(self._obstacles)

    @property
    def obstacle(self) -> Obstacle | None:
        """Why the model, in its present mode, runs guarded, and the line that decided it."""
        return next(iter(self.obstacles.values()), None)

    @property
    def tier(self) -> Literal["graph", "guard"] | None:
        """How `make_autograd_safe` runs the model in its present mode. None for `diagnose`."""
        if not self._obstacles:
            return None
        return "guard" if self.obstacle else "graph"

    @property
    def kept(self) -> int | None:
        """How many harmless in-place ops the graph keeps. None where there is no graph."""
        return self._graphs[0].kept if self.tier == "graph" else None

    def graphs(self, as_code: bool = False) -> dict[str, tuple[str, str]]:
        """The graph's printout before and after the repairs, for each mode that has a graph.

        A printout is fx's list of nodes, or with `as_code` the Python code that fx makes of it.
        """
        printouts: dict[str, tuple[str, str]] = {}
        for analysis in self._graphs:
            if analysis.obstacle is None and analysis.mode not in printouts:
                printouts[analysis.mode] = analysis.printouts(as_code)
        return printouts

    def diff(self, as_code: bool = False) -> str:
        """A unified diff of the graph's printout. It is empty if no graph is changed."""
        from ..capture.symbolic.tracer import collection_paused

        with collection_paused():
            return graph_diff(self.graphs(as_code))

    @property
    def source_patch(self) -> Patch:
        """The fix of each hazard, and the changes to files that they add up to."""
        hazards = self.hazards
        if self._patch is None or self._patch[0] != hazards:
            self._patch = hazards, self._new_patch(hazards)
        return self._patch[1]

    def _new_patch(self, hazards: list[Hazard]) -> Patch:
        from ..backends.source.patch import Patch, make_patch

        if not hazards:
            return Patch()
        from ..capture.symbolic.tracer import collection_paused

        try:
            with collection_paused():
                return make_patch(self.traces, hazards, self._built_in)
        except Exception as error:  # The hazards are still worth showing without their fixes.
            report_internal_error("making the patch", error)
            reason = "fx_inplace_fix failed while it made the patch"
            return Patch(tuple(Outcome(h.written_at, h.saved_at, None, reason) for h in hazards))

    @property
    def traces(self) -> Sequence[PlannedTrace]:
        """The traces that pictures and patches are made from."""
        if isinstance(self._found, HazardLog):  # The block may still add to them.
            return self._traces()
        if self._kept_traces is None:
            self._kept_traces = self._traces()
        return self._kept_traces
