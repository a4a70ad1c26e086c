"""Moves and copies whole statements as text, so that their comments and layout stay."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import NamedTuple

from ..fixes import CannotPatch, Edit
from ..source import Source
from .statements import quoted

Compound = ast.If | ast.For | ast.With


class Piece(NamedTuple):
    """A statement to put elsewhere, under copies of the headers that it is to keep.

    For the `opt.step()` in `if ready: loss.backward(); opt.step()`, the header is `if ready:`.
    """

    statement: ast.stmt
    headers: tuple[Compound, ...] = ()

    def parts(self) -> list[ast.AST]:
        """The code that runs with the piece: its statement, and the expressions of its headers."""
        return [*(part for header in self.headers for part in header_of(header)), self.statement]


def header_of(compound: Compound) -> list[ast.AST]:
    """The expressions between a compound statement's keyword and its colon."""
    return [child for child in ast.iter_child_nodes(compound) if not isinstance(child, ast.stmt)]


def removal(source: Source, statement: ast.stmt) -> Edit:
    """Takes out the lines of `statement`, with the comment above it."""
    lines = _lines_of(source, statement)
    return Edit(source.file, source.starts[lines.start], source.starts[lines.stop], "")


def insertion_below(source: Source, anchor: ast.stmt, pieces: Sequence[Piece]) -> Edit:
    """Puts `pieces` on new lines below `anchor`."""
    last = _lines_of(source, anchor).stop
    text = _rendered(source, pieces, _indent_of(source, anchor))
    if not source.lines[last - 1].endswith(("\n", "\r")):
        text = source.newline + text
    return Edit(source.file, source.starts[last], source.starts[last], text)


def insertion_above(source: Source, anchor: ast.stmt, pieces: Sequence[Piece]) -> Edit:
    """Puts `pieces` on new lines above `anchor` and its comment."""
    start = source.starts[_lines_of(source, anchor).start]
    return Edit(source.file, start, start, _rendered(source, pieces, _indent_of(source, anchor)))


def _rendered(source: Source, pieces: Sequence[Piece], indent: str) -> str:
    text = ""
    open_headers: tuple[Compound, ...] = ()
    for statement, headers in pieces:
        numbers: list[int] = []
        for level, header in enumerate(headers, 1):
            if headers[:level] != open_headers[:level]:
                numbers += _header_lines(source, header)
        numbers += _lines_of(source, statement)
        open_headers = headers
        old_indent = _indent_of(source, (*headers, statement)[0])
        if old_indent != indent and _has_long_string(statement):
            raise CannotPatch(f"{quoted(statement)} has a string that indenting would change")
        for line in (source.lines[number] for number in numbers):
            text += indent + line.removeprefix(old_indent) if line.strip() else line
    return text


def _lines_of(source: Source, statement: ast.stmt) -> range:
    """The positions in `source.lines` of a statement, and of the comment above it."""
    first, stop = statement.lineno - 1, statement.end_lineno or statement.lineno
    rest = source.text[source.end(statement) : source.starts[stop]].strip()
    indent = _indent_of(source, statement)
    if indent.strip() or rest[:1] not in ("", "#"):
        raise CannotPatch(f"{quoted(statement)} shares its line with another statement")
    # The first two lines of a file may be a shebang and an encoding, which have to stay there.
    while first > 2 and source.lines[first - 1].startswith(f"{indent}#"):
        first -= 1
    return range(first, stop)


def _header_lines(source: Source, compound: Compound) -> list[int]:
    numbers = range(compound.lineno - 1, compound.body[0].lineno - 1)
    return [number for number in numbers if source.lines[number].strip()[:1] not in ("", "#")]


def _indent_of(source: Source, statement: ast.stmt) -> str:
    return source.text[source.starts[statement.lineno - 1] : source.start(statement)]


def _has_long_string(statement: ast.stmt) -> bool:
    strings = (n for n in ast.walk(statement) if isinstance(n, ast.Constant | ast.JoinedStr))
    return any(string.lineno != string.end_lineno for string in strings)
