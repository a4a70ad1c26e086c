"""What the branches that no trace took may have done to a variable before a write."""

from __future__ import annotations

import ast
from typing import Any

from .source import Source

_REFERENCES = ast.Name, ast.Attribute, ast.Subscript


def may_be_shared(source: Source, node: Any, name: str) -> bool:
    """Whether, on some path to `node`, other code holds the tensor in `name` too."""
    scopes = list(source.ancestors(node))
    function = next((s for s in scopes if isinstance(s, ast.FunctionDef | ast.Lambda)), source.tree)

    def is_optional(use: ast.Name) -> bool:
        branches = (s for s in source.ancestors(use) if isinstance(s, ast.If | ast.IfExp))
        return any(branch not in scopes for branch in branches)

    named = (use for use in ast.walk(function) if isinstance(use, ast.Name) and use.id == name)
    uses = sorted((u for u in named if source.start(u) < source.start(node)), key=source.start)
    # What the traced path itself shares, the trace has seen.
    loads = (use for use in uses if isinstance(use.ctx, ast.Load) and is_optional(use))
    if any(_keeps(source.parents[use], use) for use in loads):
        return True
    values: list[ast.expr] = []
    for use in reversed(uses):
        statement = source.parents[use]
        if (
            isinstance(statement, ast.Assign)
            and use in statement.targets
            and statement not in scopes
        ):
            values += _arms(statement.value)
            if not is_optional(use):
                break
    else:
        values.append(ast.Name(name))  # The argument itself.
    return len(values) > 1 and any(isinstance(value, _REFERENCES) for value in values)


def _arms(value: ast.expr) -> list[ast.expr]:
    return _arms(value.body) + _arms(value.orelse) if isinstance(value, ast.IfExp) else [value]


def _keeps(parent: Any, use: ast.Name) -> bool:
    if isinstance(parent, ast.Call):
        return getattr(parent.func, "attr", "") in ("append", "insert", "setdefault", "add")
    if isinstance(parent, ast.Attribute):
        return parent.attr not in ("shape", "size", "dim", "ndim", "dtype", "device")
    return not isinstance(
        parent, ast.BinOp | ast.Compare | ast.UnaryOp | ast.Return | ast.AugAssign
    )
