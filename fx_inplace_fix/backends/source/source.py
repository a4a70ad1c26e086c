"""A source file as it is on disk, with its syntax tree, and edits that keep all else as it is."""

from __future__ import annotations

import ast
import io
import linecache
import os
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from ...ir.site import Place
from .changes import lines_of
from .fixes import CannotPatch, Edit

_BOM = "\ufeff"
_POSITIONS = "lineno", "col_offset", "end_lineno", "end_col_offset"


class Span(NamedTuple):
    """Where a node lies. Lines count from 1, and columns count UTF-8 bytes from 0."""

    line: int
    column: int
    end_line: int
    end_column: int

    @classmethod
    def of(cls, node: ast.AST) -> Span:
        return cls(*(getattr(node, name) for name in _POSITIONS))


class Source:
    """One file or notebook cell. Its methods make edits, and never change its text."""

    def __init__(self, file: str, data: bytes) -> None:
        self.file, self.path, self.data = file, Path(file), data
        encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        self.encoding = encoding.removesuffix("-sig")  # The BOM stays in the text, and in the diff.
        self.text = data.decode(self.encoding)
        self.lines = lines_of(self.text.removeprefix(_BOM))
        self.starts = list(accumulate(map(len, self.lines), initial=self.text.startswith(_BOM)))
        with warnings.catch_warnings(action="ignore"):  # Python has warned of this file already.
            self.tree = ast.parse(data)
        self.parents: dict[ast.AST, ast.AST] = {}
        self._by_end: dict[tuple[int | None, int | None], list[ast.expr | ast.AugAssign]] = (
            defaultdict(list)
        )
        for node in ast.walk(self.tree):
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, ast.expr | ast.AugAssign):
                self._by_end[node.end_lineno, node.end_col_offset].append(node)

    def node_at(self, place: Place) -> ast.expr | ast.AugAssign:
        """The expression or augmented assignment that ran at `place`."""
        ending = self._by_end.get((place.end_line, place.end_column), [])
        exact = [n for n in ending if (n.lineno, n.col_offset) == (place.line, place.column)]
        # Python starts a method call that spans lines at the method's name.
        calls = [n for n in ending if isinstance(n, ast.Call) and n.func.end_lineno == place.line]
        if not (exact or calls):
            raise CannotPatch(
                "the op is implicit here, or the file has changed since it was imported"
            )
        return (exact or calls)[-1]

    def place_of(self, node: ast.AST) -> Place:
        """The reverse of `node_at`."""
        line, column, end_line, end_column = Span.of(node)
        return Place(self.file, line, "", column, end_line, end_column)

    def ancestors(self, node: ast.AST) -> Iterator[Any]:
        """The nodes around `node`, the innermost first."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def start(self, node: ast.AST) -> int:
        """The index in `text` at which `node` begins."""
        span = Span.of(node)
        return self._offset(span.line, span.column)

    def end(self, node: ast.AST) -> int:
        span = Span.of(node)
        return self._offset(span.end_line, span.end_column)

    def segment(self, node: ast.AST) -> str:
        return self.text[self.start(node) : self.end(node)]

    def replace(self, node: ast.AST, text: str) -> Edit:
        return Edit(self.file, self.start(node), self.end(node), text)

    def around(self, node: ast.AST, before: str, after: str) -> list[Edit]:
        """Inner nodes get the inner places, where several begin or end at one point."""
        start, end = self.start(node), self.end(node)
        edits = [
            Edit(self.file, start, start, before, -end),
            Edit(self.file, end, end, after, -start),
        ]
        return [edit for edit in edits if edit.text]

    def before_statement(self, statement: ast.stmt, text: str) -> Edit:
        """Adds the statement `text`, on a line of its own if `statement` has one."""
        start, line = self.start(statement), self.lines[statement.lineno - 1]
        lead = self.text[self.starts[statement.lineno - 1] : start]
        joint = "; " if lead.strip() else (line[len(line.rstrip("\r\n")) :] or self.newline) + lead
        return Edit(self.file, start, start, text + joint, -len(self.text) - 1)

    def after_statement(self, statement: ast.stmt, text: str) -> Edit:
        """The same after `statement`, which keeps any comment at its end."""
        assert statement.end_lineno is not None
        lead = self.text[self.starts[statement.lineno - 1] : self.start(statement)]
        end, line_end = self.end(statement), self.starts[statement.end_lineno]
        rest = self.text[end:line_end]
        if lead.strip() or rest.strip()[:1] not in ("", "#"):
            return Edit(self.file, end, end, f"; {text}", 1)
        is_ended = rest.endswith(("\r", "\n"))  # A file's last line may not be.
        line = lead + text + self.newline if is_ended else self.newline + lead + text
        return Edit(self.file, line_end, line_end, line, -len(self.text) - 2)

    @property
    def newline(self) -> str:
        """The line end that the file uses."""
        first = self.lines[0]
        return first[len(first.rstrip("\r\n")) :] or "\n"

    def _offset(self, line: int, column: int) -> int:
        return self.starts[line - 1] + len(self.lines[line - 1].encode()[:column].decode())


class Sources(dict[str, Source]):
    """Reads each file on first use. A file has one `Source`, under however many names."""

    def __missing__(self, name: str) -> Source:
        file = os.path.realpath(name) if os.path.isfile(name) else name
        if file not in self:
            try:
                self[file] = Source(file, _read(file))
            except (OSError, SyntaxError, ValueError) as error:
                raise CannotPatch(f"the file cannot be read as Python ({error})") from None
        return self.setdefault(name, self[file])

    def at(self, place: Place | None) -> tuple[Source, ast.expr | ast.AugAssign]:
        """The file of `place`, and the node that ran there."""
        if place is None:
            raise CannotPatch("the op runs inside torch, and has no line of its own")
        return self[place.file], self[place.file].node_at(place)


def _read(file: str) -> bytes:
    if os.path.isfile(file):
        return Path(file).read_bytes()
    if cell := linecache.getlines(file):  # IPython keeps the text of its cells there.
        return "".join(cell).encode()
    raise CannotPatch("there is no source file to patch")
