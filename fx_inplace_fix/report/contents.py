"""What a report holds, apart from how it is shown."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from ..capture.symbolic.tracer import collection_paused
from ..ir.hazard import Hazard, Obstacle
from ..pipeline import Analysis
from .graphs import graph_diff


@dataclass(eq=False, repr=False)
class Contents:
    hazards: list[Hazard]
    obstacles: dict[str, Obstacle | None] = field(default_factory=dict)
    """For "train" and "eval" mode: why the model runs guarded, or None if it gets a graph."""
    _graphs: list[Analysis] = field(default_factory=list)
    _trace: Callable[[], list[Analysis]] = list
    _built_in: str | None = None
    """The file that builds the model, where the layers of a bare `Sequential` may be found."""
    complete: bool = True
    """False if a part of the model could not be looked at without example inputs."""
    has_examples: bool = True

    @property
    def obstacle(self) -> Obstacle | None:
        """Why the model, in its present mode, runs guarded, and the line that decided it."""
        return next(iter(self.obstacles.values()), None)

    @property
    def tier(self) -> Literal["graph", "guard"] | None:
        """How `make_autograd_safe` runs the model in its present mode. None for `diagnose`."""
        return ("guard" if self.obstacle else "graph") if self.obstacles else None

    @property
    def kept(self) -> int | None:
        """How many harmless in-place ops the graph keeps. None where there is no graph."""
        return self._graphs[0].kept if self.tier == "graph" else None

    def graphs(self) -> dict[str, tuple[str, str]]:
        """The graph's printout before and after the repairs, for each mode that has a graph."""
        usable = [analysis for analysis in reversed(self._graphs) if analysis.obstacle is None]
        return dict(reversed({a.mode: a.printouts() for a in usable}.items()))

    def diff(self) -> str:
        """A unified diff of the graph's printout. It is empty if no graph is changed."""
        with collection_paused():
            return graph_diff(self.graphs())

    @cached_property
    def traces(self) -> list[Analysis]:
        """The traces that pictures and patches are made from."""
        return self._trace()
