"""The order in which source code puts layers into a `Sequential`, however it builds one.

layers = [conv, nn.Tanh()]
layers += [nn.Dropout()]
layers.append(nn.ReLU(True))      # Before it come the Dropout, the Tanh and `conv`.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from itertools import takewhile

from ..source import Source
from .callers import ADDERS
from .trees import arms_of, assigned_to, called_name, scope_of


def is_shielded(
    source: Source, layer: ast.expr, passes_on: Callable[[ast.AST], bool | None]
) -> bool:
    """Whether some layer that makes a new tensor always runs before `layer`.

    One that the files do not show, such as `norm_layer(8)`, is taken to make one.
    """
    return any(
        not any(passes_on(arm) for arm in arms_of(earlier))
        for earlier, _ in neighbours(source, layer, before=True)
    )


def neighbours(source: Source, layer: ast.expr, before: bool) -> Iterator[tuple[ast.expr, bool]]:
    """The layers that always come before or after `layer`, the nearest first.

    With each comes whether nothing else can lie between it and the one before it here.
    """
    item = _as_item(source, layer)
    step = -1 if before else 1
    holder = source.parents[item]
    items = _items_of(holder)
    is_adjacent = True
    others: list[ast.expr | None] = []
    if item in items:
        others += items[::step][items[::step].index(item) + 1 :]
    for other in [*others, *_added_around(source, item, step)]:
        if other is None or isinstance(other, ast.Starred):
            is_adjacent = False
        else:
            yield _constructor_of(source, other), is_adjacent


def always_added(source: Source, container: ast.expr) -> list[ast.expr]:
    """The layers that statements outside any `if` add to `net`, after `net = container`."""
    start = source.parents[container]
    if not isinstance(start, ast.Assign):
        return []
    name, added = ast.unparse(start.targets[0]), []
    for statement in ast.walk(source.parents[start]):
        addition = _addition(statement) if isinstance(statement, ast.Expr) else None
        around = takewhile(
            lambda node: node is not source.parents[start], source.ancestors(statement)
        )
        if addition and addition[0] == name and not any(isinstance(n, ast.If) for n in around):
            added += addition[1]
    return added


def _as_item(source: Source, layer: ast.expr) -> ast.expr:
    """The expression under which `layer` enters a list: itself, its name, or a named pair."""
    parent = source.parents[layer]
    if isinstance(parent, ast.IfExp) or _is_named(parent):
        return _as_item(source, parent)  # type: ignore[arg-type]
    if isinstance(parent, ast.Assign) and isinstance(name := parent.targets[0], ast.Name):
        uses = _uses(source, name, ast.Load)
        if len(uses) == 1:
            return _as_item(source, uses[0])
    return layer


def _constructor_of(source: Source, item: ast.expr) -> ast.expr:
    """The reverse of `_as_item`."""
    if _is_named(item):
        return _constructor_of(source, item.elts[1])  # type: ignore[attr-defined]
    if isinstance(item, ast.Name) and len(stores := _uses(source, item, ast.Store)) == 1:
        return assigned_to(source, stores[0]) or item
    return item


def _is_named(node: ast.AST) -> bool:
    """Whether `node` is a pair such as `("relu", nn.ReLU())`."""
    match node:
        case ast.Tuple(elts=[ast.Constant() | ast.JoinedStr() | ast.BinOp(), _]):
            return True
    return False


def _uses(source: Source, name: ast.Name, kind: type) -> list[ast.Name]:
    names = (n for n in ast.walk(scope_of(source, name)) if isinstance(n, ast.Name))
    return [use for use in names if use.id == name.id and isinstance(use.ctx, kind)]


def _items_of(node: ast.AST) -> list[ast.expr]:
    """The layers that one expression lists."""
    if isinstance(node, ast.List | ast.Tuple):
        return node.elts
    if isinstance(node, ast.Call) and called_name(node) in ("Sequential", "__init__"):
        return node.args
    return []


def _added_around(source: Source, item: ast.expr, step: int) -> Iterator[ast.expr | None]:
    """What other statements always add to the same list. None stands for what they may add."""
    blocks = [node for node in source.ancestors(item) if isinstance(node, ast.stmt)]
    own = _addition(blocks[0])
    if own is None or item not in own[1] or (step < 0 and isinstance(blocks[0], ast.Assign)):
        return
    for statement in blocks:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            return
        fields = (value for _, value in ast.iter_fields(source.parents[statement]))
        block = next(f for f in fields if isinstance(f, list) and statement in f)[::step]
        for other in block[block.index(statement) + 1 :]:
            added = _addition(other)
            if added is None or added[0] != own[0]:
                if any(
                    ast.unparse(n) == own[0]
                    for n in ast.walk(other)
                    if isinstance(n, ast.Name | ast.Attribute)
                ):
                    yield None
                continue
            is_start = isinstance(other, ast.Assign)
            if step < 0 or not is_start:
                yield from added[1][::step]
            if is_start:
                return
        yield None  # A loop's next turn may come between.


def _addition(statement: ast.stmt) -> tuple[str, list[ast.expr]] | None:
    """The list that `statement` starts or extends at its end, and the items."""
    match statement:
        case ast.Assign(targets=[target], value=value) | ast.AugAssign(target=target, value=value):
            is_listed = isinstance(value, ast.List) or called_name(value) == "Sequential"
            return (ast.unparse(target), _items_of(value)) if is_listed else None
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=target, attr=name), args=[*_, last])):
            if name in ADDERS - {"insert"}:
                return ast.unparse(target), [last]
            if name == "extend" and isinstance(last, ast.List | ast.Tuple):
                return ast.unparse(target), last.elts
    return None
