"""Edits of source text, and the fixes that they make up. All of it can be pickled."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ...ir.hazard import Hazard
from ...ir.site import Place

Line = tuple[str, int] | None  # A file and a line number.


class CannotPatch(Exception):
    """There is no right edit. The message says why."""


@dataclass(frozen=True)
class Edit:
    """Puts `text` in place of the characters from `start` up to `end` of the file `file`."""

    file: str
    start: int
    end: int
    text: str
    order: int = 0
    """Among insertions at one point, the lowest comes first."""


@dataclass(frozen=True)
class Fix:
    """The edits that mend a hazard. They are applied together, or not at all."""

    description: str
    """A sentence in the user's own variables, such as "Copy `h` before it is written."."""
    edits: tuple[Edit, ...]
    is_safe: bool = True
    """False if it may change a result, or what is learned. It is then only written on request."""


@dataclass(frozen=True)
class Outcome:
    """The fix for the hazards of one write and one save, or the reason why there is none."""

    written_at: Place | None
    saved_at: Place | None
    fix: Fix | None = None
    reason: str = ""
    is_needed: bool = True
    """False for a hazard that is only possible. It gets no edit, and holds no other edit up."""
    has_saver: bool = True
    """False for a write that PyTorch refuses. `saved_at` cannot tell: a saver may have no line."""

    def is_at_write_of(self, hazard: Hazard) -> bool:
        return line_of(self.written_at) == line_of(hazard.written_at)

    def is_at_save_of(self, hazard: Hazard) -> bool:
        return line_of(self.saved_at) == line_of(hazard.saved_at)


def line_of(place: Place | None) -> Line:
    """Hazards and findings are matched by line: a run and a trace may differ in their columns."""
    return (place.file, place.line) if place else None


def edited(text: str, edits: Iterable[Edit]) -> str:
    """`text` after `edits`. An edit that several fixes share is made once."""
    parts, position = [], 0
    for edit in sorted(set(edits), key=lambda e: (e.start, e.end, e.order, e.text)):
        if edit.start < position:
            raise CannotPatch("its edit overlaps that of another hazard")
        parts += [text[position : edit.start], edit.text]
        position = edit.end
    return "".join([*parts, text[position:]])
