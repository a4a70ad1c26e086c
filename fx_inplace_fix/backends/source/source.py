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
from typing import Any

from ...ir.site import Place
from .changes import lines_of
from .fixes import CannotPatch, Edit

_BOM = "\ufeff"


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
        self.by_end: dict[tuple[int, int], list[Any]] = defaultdict(list)
        for node in ast.walk(self.tree):
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, ast.expr | ast.AugAssign):
                self.by_end[node.end_lineno, node.end_col_offset].append(node)  # type: ignore[index]

    def node_at(self, place: Place) -> Any:
        """The expression or augmented assignment that ran at `place`."""
        ending = self.by_end.get((place.end_line, place.end_column), [])  # type: ignore[arg-type]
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
        line, column, end_line, end_column = _span(node)
        return Place(self.file, line, "", column, end_line, end_column)

    def ancestors(self, node: ast.AST) -> Iterator[Any]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def start(self, node: Any) -> int:
        return self._offset(node.lineno, node.col_offset)

    def end(self, node: Any) -> int:
        return self._offset(node.end_lineno, node.end_col_offset)

    def segment(self, node: Any) -> str:
        return self.text[self.start(node) : self.end(node)]

    def replace(self, node: Any, text: str) -> Edit:
        return Edit(self.file, self.start(node), self.end(node), text)

    def around(self, node: Any, before: str, after: str) -> list[Edit]:
        """Inner nodes get the inner places, where several begin or end at one point."""
        start, end = self.start(node), self.end(node)
        edits = [
            Edit(self.file, start, start, before, -end),
            Edit(self.file, end, end, after, -start),
        ]
        return [edit for edit in edits if edit.text]

    def before_statement(self, statement: ast.stmt, text: str) -> Edit:
        start, line = self.start(statement), self.lines[statement.lineno - 1]
        lead = self.text[self.starts[statement.lineno - 1] : start]
        joint = "; " if lead.strip() else (line[len(line.rstrip("\r\n")) :] or self.newline) + lead
        return Edit(self.file, start, start, text + joint, -len(self.text) - 1)

    def after_statement(self, statement: ast.stmt, text: str) -> Edit:
        assert statement.end_lineno is not None
        lead = self.text[self.starts[statement.lineno - 1] : self.start(statement)]
        end, line_end = self.end(statement), self.starts[statement.end_lineno]
        rest = self.text[end:line_end]
        if lead.strip() or rest.strip()[:1] not in ("", "#") or not rest.endswith(("\r", "\n")):
            return Edit(self.file, end, end, f"; {text}", 1)
        return Edit(self.file, line_end, line_end, lead + text + self.newline, -len(self.text) - 2)

    @property
    def newline(self) -> str:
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

    def at(self, place: Place | None) -> tuple[Source, Any]:
        if place is None:
            raise CannotPatch("the op runs inside torch, and has no line of its own")
        return self[place.file], self[place.file].node_at(place)


def _span(node: Any) -> tuple[int, int, int, int]:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def _read(file: str) -> bytes:
    if os.path.isfile(file):
        return Path(file).read_bytes()
    if cell := linecache.getlines(file):  # IPython keeps the text of its cells there.
        return "".join(cell).encode()
    raise CannotPatch("there is no source file to patch")
