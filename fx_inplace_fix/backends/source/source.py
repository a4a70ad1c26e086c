"""A source file as it is on disk, with its syntax tree, and edits that keep all else as it is."""

from __future__ import annotations

import ast
import io
import tokenize
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from ...ir.site import Place

_BOM = "\ufeff"


class CannotPatch(Exception):
    """There is no safe edit. The message says why."""


@dataclass(frozen=True)
class Edit:
    source: Source
    start: int
    end: int
    text: str
    order: int = 0
    """Among insertions at one point, the lowest comes first."""


class Source:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.data = self.path.read_bytes()
        encoding = tokenize.detect_encoding(io.BytesIO(self.data).readline)[0]
        self.encoding = encoding.removesuffix("-sig")  # The BOM stays in the text, and in the diff.
        self.text = self.data.decode(self.encoding)
        self.lines = lines_of(self.text.removeprefix(_BOM))
        self.starts = list(accumulate(map(len, self.lines), initial=self.text.startswith(_BOM)))
        self.tree = ast.parse(self.data)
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
        return Edit(self, self.start(node), self.end(node), text)

    def around(self, node: Any, before: str, after: str) -> list[Edit]:
        """Inner nodes get the inner places, where several begin or end at one point."""
        start, end = self.start(node), self.end(node)
        edits = [Edit(self, start, start, before, -end), Edit(self, end, end, after, -start)]
        return [edit for edit in edits if edit.text]

    def before_statement(self, statement: ast.stmt, text: str) -> Edit:
        start, line = self.start(statement), self.lines[statement.lineno - 1]
        lead = self.text[self.starts[statement.lineno - 1] : start]
        joint = "; " if lead.strip() else (line[len(line.rstrip("\r\n")) :] or self.newline) + lead
        return Edit(self, start, start, text + joint, -len(self.text) - 1)

    def after_statement(self, statement: ast.stmt, text: str) -> Edit:
        assert statement.end_lineno is not None
        lead = self.text[self.starts[statement.lineno - 1] : self.start(statement)]
        end, line_end = self.end(statement), self.starts[statement.end_lineno]
        rest = self.text[end:line_end]
        if lead.strip() or rest.strip()[:1] not in ("", "#") or not rest.endswith(("\r", "\n")):
            return Edit(self, end, end, f"; {text}", 1)
        return Edit(self, line_end, line_end, lead + text + self.newline, -len(self.text) - 2)

    @property
    def newline(self) -> str:
        first = self.lines[0]
        return first[len(first.rstrip("\r\n")) :] or "\n"

    def edited(self, edits: Iterable[Edit]) -> str:
        parts, position = [], 0
        for edit in sorted(set(edits), key=lambda e: (e.start, e.end, e.order, e.text)):
            if edit.start < position:
                raise CannotPatch("two edits overlap")
            parts += [self.text[position : edit.start], edit.text]
            position = edit.end
        return "".join([*parts, self.text[position:]])

    def _offset(self, line: int, column: int) -> int:
        return self.starts[line - 1] + len(self.lines[line - 1].encode()[:column].decode())


class Sources(dict[str, Source]):
    def __missing__(self, path: str) -> Source:
        if not Path(path).is_file():
            raise CannotPatch("there is no source file to patch")
        try:
            return self.setdefault(path, Source(path))
        except (OSError, SyntaxError, UnicodeError) as error:
            raise CannotPatch(f"the file cannot be read as Python ({error})") from None

    def at(self, place: Place | None) -> tuple[Source, Any]:
        if place is None:
            raise CannotPatch("the op runs inside torch, and has no line of its own")
        return self[place.file], self[place.file].node_at(place)


def lines_of(text: str) -> list[str]:
    """Splits as Python's tokenizer does. `str.splitlines` would split at a form feed too."""
    return io.StringIO(text, newline="").readlines()
