"""What `analyze` and `diagnose` return."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from ..core.hazard import Hazard, Obstacle
from ..pipeline import Analysis
from .graphs import graph_diff

if TYPE_CHECKING:
    from rich.text import Text

    from ..patch.patch import Patch


@dataclass(eq=False, repr=False)
class Report:
    """The renderers and the patcher load on first use, so that converting does not wait for them."""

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
        return graph_diff(self.graphs())

    def patch(self) -> str:
        """A unified diff of the user's source. What it cannot mend is listed in comments above."""
        return str(self.source_patch)

    @cached_property
    def traces(self) -> list[Analysis]:
        return self._trace()

    @cached_property
    def source_patch(self) -> Patch:
        from ..patch.patch import make_patch

        return make_patch(self.traces, self.hazards, self._built_in)

    def to_json(self) -> str:
        from .machine import as_json

        return as_json(self)

    def to_github(self) -> str:
        """GitHub Actions annotations, one a line."""
        from .machine import as_github

        return as_github(self)

    def to_html(self) -> str:
        """One self-contained page, with the diagnostics, the pictures and the graph diff."""
        from .page import as_page

        return as_page(self)

    def _repr_html_(self) -> str:
        from .page import as_fragment

        return as_fragment(self)

    def __rich__(self) -> Text:
        from .text import as_text

        return as_text(self)

    def __str__(self) -> str:
        return self.__rich__().plain

    __repr__ = __str__
