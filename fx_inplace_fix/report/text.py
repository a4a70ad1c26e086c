"""Lays a report out for a terminal: a headline, the marked lines and the notes of each hazard."""

from __future__ import annotations

import linecache
import os
import shutil
import textwrap

from rich.cells import cell_len
from rich.text import Text

from ..ir.hazard import Hazard
from ..ir.site import Place, cell_name
from .contents import Contents
from .wording import Mark, Role, ShownFix, fix_of, headline, marks_of, notes_of, summary

MAX_WIDTH = 100  # Longer lines are hard to read, however wide the terminal is.
_MIN_WIDTH = 40
_GUTTER = "bold blue"
# The character that underlines a line of each role, and its style.
_UNDERLINES = {
    Role.SAVE: ("-", "bold cyan"),
    Role.WRITE: ("^", "bold red"),
    Role.CONTEXT: ("-", "bold blue"),
}


def as_text(report: Contents, width: int | None = None) -> Text:
    """The whole report, wrapped at `width`, which is the terminal's by default."""
    blocks = [diagnostic(hazard, width, fix_of(hazard, report)) for hazard in report.hazards]
    return Text("\n\n").join([*blocks, closing(report, width)])


def closing(report: Contents, width: int | None = None) -> Text:
    """The end of a report alone, for a caller that has shown each hazard as it appeared."""
    return Text("\n".join(_wrapped(sentence, _usable(width)) for sentence in summary(report)))


def diagnostic(hazard: Hazard, width: int | None = None, fix: ShownFix | None = None) -> Text:
    """One hazard, in the manner of a compiler's error."""
    width = _usable(width)
    marks = marks_of(hazard)
    numbers = [mark.place.line for mark in marks]
    numbers += [line.number for line in fix.lines] if fix else []
    margin = " " * len(str(max(numbers, default=1)))
    level = f"{'possible' if hazard.possible else 'error'}[{hazard.kind}]"
    title = _wrapped(headline(hazard), width, len(level) + 2)
    lines = [Text.assemble((level, "bold red"), (f": {title}", "bold"))]
    for mark in marks:
        lines += _excerpt(mark, margin, width)
    notes = notes_of(hazard) + ([(fix.label, fix.description)] if fix else [])
    for label, note in notes:
        lead = Text.assemble((f"{margin} = ", _GUTTER), (f"{label}: ", "bold"))
        lines.append(lead + _wrapped(note, width, len(lead)))
    if fix is not None:
        lines += _changed_lines(fix, margin, hazard.written_at.file if hazard.written_at else "")
    return Text("\n").join(lines)


def printable(text: str) -> str:
    """Escapes the control characters in users' names and source, which a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def character_column(place: Place, line: int, column: int) -> int:
    """Python counts a column in UTF-8 bytes, and editors count it in characters."""
    return len(linecache.getline(place.file, line).encode()[:column].decode(errors="ignore"))


def _usable(width: int | None) -> int:
    width = width or shutil.get_terminal_size((MAX_WIDTH, 0)).columns
    return max(_MIN_WIDTH, min(width, MAX_WIDTH))


def _wrapped(text: str, width: int, indent: int = 0) -> str:
    """Wraps text that begins at the column `indent`. Paths and other long words stay whole."""
    lines = textwrap.wrap(
        printable(text), width - indent, break_long_words=False, break_on_hyphens=False
    )
    return ("\n" + " " * indent).join(lines)


def _excerpt(mark: Mark, margin: str, width: int) -> list[Text]:
    """The place, its line of source, and an underline with the label."""
    place, label = mark.place, printable(mark.label)
    source = linecache.getline(place.file, place.line).rstrip()
    start, end = len(source) - len(source.lstrip()), len(source)
    if place.column is not None:
        start = character_column(place, place.line, place.column)
    if place.end_column is not None and place.end_line == place.line:
        end = character_column(place, place.line, place.end_column)
    where = str(place) if cell_name(place.file) else f"{place}:{start + 1}"
    header = Text.assemble((f"{margin}--> ", _GUTTER), printable(where))
    if not source:
        return [header + Text(f" ({label}; no source file)")]

    character, style = _UNDERLINES[mark.role]
    lead = " " * cell_len(_as_shown(source[:start]))
    underline = lead + character * max(cell_len(_as_shown(source[start:end])), 1)
    gutter = f"{margin} | "
    below = [f"{underline} {label}"]
    if len(gutter) + cell_len(below[0]) > width:
        below = [underline, lead[: max(width - len(gutter) - cell_len(label), 0)] + label]
    return [
        header,
        Text.assemble((f"{place.line:>{len(margin)}} | ", _GUTTER), _as_shown(source)),
        *(Text.assemble((gutter, _GUTTER), (line, style)) for line in below),
    ]


def _changed_lines(fix: ShownFix, margin: str, file_of_write: str) -> list[Text]:
    """The lines that a fix removes and adds. Their file is named, unless it is the write's."""
    lines = []
    file = os.path.realpath(file_of_write)
    for line in fix.lines:
        if os.path.realpath(line.file) != file:
            file = os.path.realpath(line.file)
            where = printable(str(Place(line.file, line.number)))
            lines.append(Text.assemble((f"{margin}--> ", _GUTTER), where))
        change = f"{line.sign} {_as_shown(line.text)}", "green" if line.sign == "+" else "red"
        lines.append(Text.assemble((f"{line.number:>{len(margin)}} ", _GUTTER), change))
    return lines


def _as_shown(source: str) -> str:
    return printable(source.replace("\t", "    "))
