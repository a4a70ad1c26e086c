"""What `analyze` and `diagnose` return."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from ..capture.symbolic.tracer import collection_paused
from .contents import Contents

if TYPE_CHECKING:
    from rich.text import Text

    from ..backends.source.patch import Patch


class Report(Contents):
    """The renderers and the patcher load on first use, so that converting need not wait."""

    def patch(self) -> str:
        """A unified diff of the user's source. What it cannot mend is listed in comments above."""
        return str(self.source_patch)

    @cached_property
    def source_patch(self) -> Patch:
        from ..backends.source.patch import Patch, make_patch

        if not self.hazards:  # The traces may cost a forward pass.
            return Patch()
        with collection_paused():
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
