"""A report as HTML: the diagnostics, a picture of each hazard, and the graph diff."""

from __future__ import annotations

from html import escape
from importlib.resources import files

from rich.text import Text

from ..ir.hazard import Hazard
from .contents import Contents
from .picture import as_svg, pictures_of
from .text import MAX_WIDTH, diagnostic
from .wording import fix_of, summary

MAX_PICTURES = 50
_DIFF_COLOURS = {"+": "green", "-": "red", "@": "blue"}


def as_page(report: Contents) -> str:
    """A whole page, which loads nothing from elsewhere."""
    return (
        '<!doctype html>\n<html lang="en">\n<head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        "<title>In-place hazards</title></head>\n"
        f"<body>{as_fragment(report)}</body>\n</html>\n"
    )


def as_fragment(report: Contents) -> str:
    """The body of the page with its style sheet, as a notebook shows it."""
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    title, *notes = map(escape, summary(report))
    if len(report.hazards) > MAX_PICTURES:
        notes.append(f"The first {MAX_PICTURES} hazards have pictures.")
    parts = [f"<h1>{title}</h1>", *(f"<p>{note}</p>" for note in notes)]
    for position, hazard in enumerate(report.hazards):
        pictures = _pictures(hazard, report) if position < MAX_PICTURES else ""
        text = diagnostic(hazard, MAX_WIDTH, fix_of(hazard, report))
        parts.append(f"<section><pre>{_styled(text)}</pre>{pictures}</section>")
    if diff := report.diff():
        lines = (_span(line, _DIFF_COLOURS.get(line[:1], "")) for line in diff.splitlines(True))
        parts.append(f"<h2>Graph diff</h2><section><pre>{''.join(lines)}</pre></section>")
    return f'<style>{style}</style><div class="fx-report">{"".join(parts)}</div>'


def _pictures(hazard: Hazard, report: Contents) -> str:
    pictures = pictures_of(hazard, report.traces)
    try:
        figures = [
            f"<figure><figcaption>{caption}</figcaption>{as_svg(drawing)}</figure>"
            for caption, drawing in (("Before", pictures.before), ("After", pictures.after))
            if drawing is not None
        ]
    except ImportError:
        return "<p>For a picture, install the <code>picture</code> extra (pygraphviz).</p>"
    return f'<div class="pictures">{"".join(figures)}</div>'


def _styled(text: Text) -> str:
    parts, position = [], 0
    for span in sorted(text.spans):
        parts += [escape(text.plain[position : span.start])]
        parts += [_span(text.plain[span.start : span.end], str(span.style))]
        position = span.end
    return "".join([*parts, escape(text.plain[position:])])


def _span(text: str, classes: str) -> str:
    return f'<span class="{classes}">{escape(text)}</span>' if classes else escape(text)
