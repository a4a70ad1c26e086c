"""What `analyze` and `diagnose` return."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from .contents import Contents

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions
    from rich.text import Text


class Report(Contents):
    """The hazards of a model or of a block of training code, and the ways to show them.

    `print(report)` gives the diagnostics, and a notebook shows them with pictures. The renderers
    and the patcher load on first use, so that converting a model need not wait for them.
    """

    def patch(self) -> str:
        """A unified diff of the user's source. What it cannot mend is listed in comments above."""
        return str(self.source_patch)

    def to_json(self) -> str:
        """The report as a JSON document, whose fields docs/cli.md lists."""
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

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        from .text import as_text

        yield as_text(self, options.max_width)

    def __str__(self) -> str:
        from .text import as_text

        return as_text(self).plain

    __repr__ = __str__
