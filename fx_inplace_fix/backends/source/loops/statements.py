"""Finds the statements of a loop, and says which names they read and bind."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from ....ir.site import Place
from ..fixes import CannotPatch
from ..source import Source

_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.Module
# These methods only pass their arguments on, however much the object that has them holds.
_PASSES_ON = frozenset({"backward", "manual_backward", "log", "log_dict"})


def statement_at(source: Source, place: Place) -> ast.stmt:
    """The innermost statement that was running at `place`."""
    point = place.line, place.column or 0
    found = [
        node
        for node in ast.walk(source.tree)
        if isinstance(node, ast.stmt) and (node.lineno, node.col_offset) <= point <= _end_of(node)
    ]
    if not found:
        raise CannotPatch("the file has changed since it was imported")
    return found[-1]


def _end_of(node: ast.stmt) -> tuple[int, int]:
    return node.end_lineno or node.lineno, node.end_col_offset or 0


def enclosing(source: Source, statement: ast.stmt) -> list[ast.stmt]:
    """`statement` and the compound statements around it in its function, innermost first."""
    found = [statement]
    for node in source.ancestors(statement):
        if isinstance(node, _SCOPES):
            break
        if isinstance(node, ast.stmt):
            found.append(node)
    return found


def loops_around(source: Source, statement: ast.stmt) -> list[ast.For | ast.While]:
    """The loops that repeat `statement` in its function, innermost first."""
    around = enclosing(source, statement)[1:]
    return [node for node in around if isinstance(node, ast.For | ast.While)]


def block_of(source: Source, statement: ast.stmt) -> list[ast.stmt]:
    """The list of statements that has `statement` in it."""
    fields = (value for _, value in ast.iter_fields(source.parents[statement]))
    return next(value for value in fields if isinstance(value, list) and statement in value)


def span_of(source: Source, statements: list[ast.stmt]) -> list[ast.stmt]:
    """The shortest run of neighbouring statements that contains all of `statements`."""
    for candidate in enclosing(source, statements[0]):
        block = block_of(source, candidate)
        holders = [
            next((outer for outer in enclosing(source, statement) if outer in block), None)
            for statement in statements
        ]
        if None not in holders:
            positions = [block.index(holder) for holder in holders if holder]
            return block[min(positions) : max(positions) + 1]
    raise CannotPatch("the write and the backward pass are not in one function")


def contains(outer: ast.AST, statements: Iterable[ast.AST]) -> bool:
    """Whether any of `statements` is `outer`, or a part of it."""
    return not set(statements).isdisjoint(ast.walk(outer))


def method_calls(node: ast.AST, *names: str) -> Iterator[tuple[ast.Call, ast.expr]]:
    """Each call of a method with one of these `names`, and the object that it is called on."""
    for call in ast.walk(node):
        match call:
            case ast.Call(func=ast.Attribute(value=receiver, attr=name)) if name in names:
                yield call, receiver


def dotted(node: ast.AST) -> str | None:
    """The text of a name with its attributes and fixed keys, such as `self.nets['critic']`."""
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return (owner := dotted(node.value)) and f"{owner}[{node.slice.value!r}]"
    if isinstance(node, ast.Attribute) and (owner := dotted(node.value)):
        return f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def owner_in(name: str) -> str:
    """`a.b` for `a.b.c` and for `a.b[0]`. It is empty for a plain name."""
    return name[: max(name.rfind("."), name.rfind("["), 0)]


def names_read(node: ast.AST) -> set[str]:
    """The longest dotted names that `node` reads: `a.b.c(d)` reads `a.b.c` and `d`."""
    if isinstance(node, ast.AugAssign):
        return {dotted(node.target) or "", *names_read(node.target), *names_read(node.value)} - {""}
    if name := dotted(node):
        return {name} if isinstance(getattr(node, "ctx", None), ast.Load) else set()
    return {name for child in ast.iter_child_nodes(node) for name in names_read(child)}


def objects_used(node: ast.AST) -> set[str]:
    """The names that `node` reads, but for methods that only pass their arguments on."""
    return {name for name in names_read(node) if name.rpartition(".")[2] not in _PASSES_ON}


def names_bound(node: ast.AST) -> set[str]:
    """The names that `node` assigns or deletes. `a[i] = b` counts as binding `a`."""
    if isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
        return set()  # Their variables are their own.
    if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
        while isinstance(node, ast.Subscript):
            node = node.value
        if name := dotted(node):
            return {name}
    return {name for child in ast.iter_child_nodes(node) for name in names_bound(child)}


def overlapping(names: Iterable[str], others: Iterable[str]) -> set[str]:
    """Those of `names` that are one of `others`, an attribute of one, or the owner of one."""
    others = list(others)
    return {
        name
        for name in names
        for other in others
        if name == other or _is_part_of(name, other) or _is_part_of(other, name)
    }


def _is_part_of(name: str, owner: str) -> bool:
    return name.startswith((f"{owner}.", f"{owner}["))


def quoted(node: ast.AST) -> str:
    """A statement for a message: its first line, in backticks."""
    return f"`{ast.unparse(node).splitlines()[0]}`"
