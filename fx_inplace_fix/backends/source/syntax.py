"""Matches a traced call with the expression that made it."""

from __future__ import annotations

import ast
from typing import Any

from torch import fx, nn

from ...effects.calls import name_of, slots_of
from ...ir.trace import OpRecord, Value
from .source import CannotPatch, Edit, Source

_NEEDS_NO_BRACKETS = ast.Name, ast.Attribute, ast.Call, ast.Subscript
INSIDE_TORCH = "the op runs inside torch, and has no expression of its own"


def cloned(source: Source, node: Any) -> list[Edit]:
    if isinstance(node, _NEEDS_NO_BRACKETS):
        return source.around(node, "", ".clone()")
    return source.around(node, "(", ").clone()")


def called_name(node: Any) -> str:
    """`f` for `f(x)` and for `a.f(x)`. Empty for any other node."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", "") or getattr(function, "id", "")


def is_own_call(op: OpRecord, node: Any) -> bool:
    """Whether `node` calls this very op, and not some torch code that leads to it."""
    if op.passage is not None:
        return False
    if not isinstance(node, ast.Call):
        return name_of(op.callee).startswith("Tensor.") and op.node.op != "call_module"
    called = called_name(node)  # `linalg.eigh` is traced as `linalg_eigh`.
    is_named = called == op.name or op.name.endswith(f"_{called}")
    return is_named or op.node.op == "call_module" or op.saves_last


def arguments_of(op: OpRecord, node: Any) -> dict[str, Any]:
    """The expression in each of the call's slots."""
    if isinstance(node, ast.Call):
        if any(isinstance(a, ast.Starred) for a in node.args) or not all(
            k.arg for k in node.keywords
        ):
            raise CannotPatch("the call unpacks its arguments")
        is_method = op.node.op == "call_method" and isinstance(node.func, ast.Attribute)
        args = (node.func.value, *node.args) if is_method else tuple(node.args)  # type: ignore[attr-defined]
        return slots_of(op.callee, args, {str(k.arg): k.value for k in node.keywords})
    if isinstance(node, ast.BinOp):
        args = (node.right, node.left) if op.name.startswith("__r") else (node.left, node.right)
    elif isinstance(node, ast.AugAssign):
        args = node.target, node.value
    elif isinstance(node, ast.Subscript):
        args = node.value, node.slice
    else:
        raise CannotPatch("the op's operands have no expressions of their own")
    return slots_of(op.callee, args, {})


def operands_by_expression(op: OpRecord, node: Any) -> list[tuple[Any, Value]]:
    """Each operand that has an expression of its own, with that expression."""
    if op.passage is not None and isinstance(node, ast.Call):
        plain = not any(isinstance(argument, ast.Starred) for argument in node.args)
        return [(a, v) for a, v in zip(node.args, op.passage.inputs) if v and plain]
    if not is_own_call(op, node):
        raise CannotPatch(INSIDE_TORCH)
    args, kwargs = op.node.args, op.node.kwargs
    traced, written = slots_of(op.callee, args, kwargs), arguments_of(op, node)
    return [
        pair for slot in traced if slot in written for pair in _pairs(written[slot], traced[slot])
    ]


def _pairs(expression: Any, argument: Any) -> list[tuple[Any, Value]]:
    if (
        isinstance(argument, fx.Node)
        and "value" in argument.meta
        and isinstance(expression, ast.expr)
    ):
        return [(expression, argument.meta["value"])]
    items = getattr(expression, "elts", ())
    if isinstance(argument, tuple | list) and len(items) == len(argument):
        return [pair for parts in zip(items, argument) for pair in _pairs(*parts)]
    return []


def is_layer(op: OpRecord) -> bool:
    return isinstance(op.callee, nn.Module)


def renamed(source: Source, call: ast.Call, name: str) -> Edit:
    if not isinstance(call.func, ast.Attribute):
        raise CannotPatch(f"`{name}` may not be imported here")
    end = source.end(call.func)
    return Edit(source.file, end - len(call.func.attr), end, name)
