"""The one rendering of a report for people: headline, both places, help, and a closing count."""

from __future__ import annotations

import linecache
import textwrap

from rich.cells import cell_len
from rich.text import Text

from ..ir.hazard import Cause, Hazard, Kind
from ..ir.site import Place, path_in_torch
from .contents import Contents

WIDTH = 100
_GUTTER = "bold blue"
_REFUSED = {
    Cause.SPLIT_OUTPUT: "writes to a piece of a split tensor, which PyTorch refuses",
    Cause.PASSED_THROUGH: "writes to what a hook or Function passed through, which PyTorch refuses",
    Cause.NO_GRAD_VIEW: "writes to a view that was taken under `no_grad`, which PyTorch refuses",
    Cause.LEAF: "writes to a leaf that requires grad, which PyTorch refuses",
    Cause.PARAMETER: "writes to a parameter while autograd records, which PyTorch refuses",
    Cause.OUT_ARGUMENT: "has `out=` and inputs that require grad, which PyTorch refuses",
}


def printable(text: str) -> str:
    """Users' names and source may hold control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def headline(hazard: Hazard) -> str:
    writer = (hazard.writer or "an unseen writer").replace("__setitem__", "item assignment")
    writer = writer if " " in writer else f"`{writer}`"
    if hazard.cause in (Cause.OPTIMIZER_STEP, Cause.CARRIED_GRAPH):
        writer = f"a weight update ({writer})"
    if hazard.cause in _REFUSED:
        return f"{writer} {_REFUSED[hazard.cause]}"
    when = {Kind.NEXT_CALL: " in the next call", Kind.UNSEEN_WRITE: " unnoticed"}.get(
        hazard.kind, ""
    )
    saver = hazard.saver if " " in (hazard.saver or "") else f"`{hazard.saver}`"
    return f"{writer} overwrites{when} a tensor that {saver} saved for backward"


def as_text(report: Contents) -> Text:
    blocks = [diagnostic(hazard) for hazard in report.hazards]
    return Text("\n\n").join([*blocks, Text("\n").join(map(Text, summary(report)))])


def diagnostic(hazard: Hazard) -> Text:
    places = [place for place in (hazard.saved_at, hazard.written_at) if place]
    places += [place.caller for place in places if place.caller]
    margin = " " * max((len(str(place.line)) for place in places), default=1)
    title = (f"error[{hazard.kind}]", "bold red"), (f": {printable(headline(hazard))}", "bold")
    lines = [Text.assemble(*title)]
    for place, label, mark, style in (
        (hazard.saved_at, "saved here", "-", "bold cyan"),
        (hazard.written_at, "written here", "^", "bold red"),
    ):
        if place is not None:
            lines += _excerpt(place, label, mark, style, margin)
        if place is not None and place.caller is not None:
            lines += _excerpt(place.caller, "called from here", mark, style, margin)
    more = f", and {hazard.count - 1} more at these lines" if hazard.count > 1 else ""
    notes = [("tensor", printable(hazard.tensor) + more)]
    inside = hazard.written_at and hazard.written_at.inside
    if inside and hazard.kind not in (Kind.OVERWRITTEN, Kind.NEXT_CALL) and hazard.saver:
        notes.append(("note", f"the write itself is in {_in_package(inside)}"))
    if hazard.kind is Kind.UNSEEN_WRITE:
        notes.append(("note", "PyTorch raises no error here, and the gradient is wrong"))
    for label, note in [*notes, ("help", hazard.advice)]:
        indent = " " * (len(margin) + len(label) + 5)
        body = textwrap.fill(note, WIDTH, initial_indent=indent, subsequent_indent=indent,
                             break_long_words=False, break_on_hyphens=False)  # fmt: skip
        lines.append(
            Text.assemble((f"{margin} = ", _GUTTER), (f"{label}: ", "bold"), body.lstrip())
        )
    return Text("\n").join(lines)


def summary(report: Contents) -> list[str]:
    lines = [
        f"Found {_count(len(report.hazards), 'hazard')}." if report.hazards else "No hazards found."
    ]
    modes: dict[object, list[str]] = {}
    for mode, obstacle in report.obstacles.items():
        modes.setdefault(obstacle, []).append(mode)
    for obstacle, names in modes.items():  # type: ignore[assignment]
        when = f" in {names[0]} mode" if len(modes) > 1 else ""
        if obstacle is not None:
            lines.append(printable(f"Tier{when}: guard, because {obstacle}."))
        elif report.kept:
            lines.append(
                f"Tier{when}: graph, which keeps {_count(report.kept, 'harmless in-place op')}."
            )
        else:
            lines.append(f"Tier{when}: graph.")
    if not report.complete:
        lines.append(
            "Only the traceable parts were checked. Give example inputs to check the rest."
        )
    elif report.hazards and not report.has_examples:
        lines.append(
            "Without example inputs, any input may require grad and any reshape may be a view."
        )
    return lines


def character_column(place: Place, line: int, column: int) -> int:
    """Python counts a column in UTF-8 bytes, and editors count it in characters."""
    return len(linecache.getline(place.file, line).encode()[:column].decode(errors="ignore"))


def _excerpt(place: Place, label: str, mark: str, style: str, margin: str) -> list[Text]:
    source = linecache.getline(place.file, place.line).rstrip()
    start = len(source) - len(source.lstrip())
    end = len(source)
    if place.column is not None:
        start = character_column(place, place.line, place.column)
    if place.end_column is not None and place.end_line == place.line:
        end = character_column(place, place.line, place.end_column)
    header = Text.assemble((f"{margin}--> ", _GUTTER), printable(f"{place}:{start + 1}"))
    if not source:
        return [header + Text(f" ({label}; no source file)")]
    before, span, whole = (
        printable(s.replace("\t", "    ")) for s in (source[:start], source[start:end], source)
    )
    underline = " " * cell_len(before) + mark * max(cell_len(span), 1)
    return [
        header,
        Text.assemble((f"{place.line:>{len(margin)}} | ", _GUTTER), whole),
        Text.assemble((f"{margin} | ", _GUTTER), (f"{underline} {label}", style)),
    ]


def _in_package(place: Place) -> str:
    return f"torch/{path_in_torch(place.file)}:{place.line}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
