"""Matches a traced call with the expression that made it."""

from __future__ import annotations

import ast
from typing import Any

from torch import fx, nn

from ..effects.calls import name_of, slots_of
from ..trace.records import Step, Value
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


def is_own_call(step: Step, node: Any) -> bool:
    """Whether `node` calls this very op, and not some torch code that leads to it."""
    if step.passage is not None:
        return False
    if not isinstance(node, ast.Call):
        return name_of(step.callee).startswith("Tensor.") and step.node.op != "call_module"
    called = called_name(node)  # `linalg.eigh` is traced as `linalg_eigh`.
    is_named = called == step.name or step.name.endswith(f"_{called}")
    return is_named or step.node.op == "call_module" or step.saves_last


def arguments_of(step: Step, node: Any) -> dict[str, Any]:
    """The expression in each of the call's slots."""
    if isinstance(node, ast.Call):
        if any(isinstance(a, ast.Starred) for a in node.args) or not all(
            k.arg for k in node.keywords
        ):
            raise CannotPatch("the call unpacks its arguments")
        is_method = step.node.op == "call_method" and isinstance(node.func, ast.Attribute)
        args = (node.func.value, *node.args) if is_method else tuple(node.args)  # type: ignore[attr-defined]
        return slots_of(step.callee, args, {str(k.arg): k.value for k in node.keywords})
    if isinstance(node, ast.BinOp):
        args = (node.right, node.left) if step.name.startswith("__r") else (node.left, node.right)
    elif isinstance(node, ast.AugAssign):
        args = node.target, node.value
    elif isinstance(node, ast.Subscript):
        args = node.value, node.slice
    else:
        raise CannotPatch("the op's operands have no expressions of their own")
    return slots_of(step.callee, args, {})


def operands_by_expression(step: Step, node: Any) -> list[tuple[Any, Value]]:
    """Each operand that has an expression of its own, with that expression."""
    if step.passage is not None and isinstance(node, ast.Call):
        plain = not any(isinstance(argument, ast.Starred) for argument in node.args)
        return [(a, v) for a, v in zip(node.args, step.passage.inputs) if v and plain]
    if not is_own_call(step, node):
        raise CannotPatch(INSIDE_TORCH)
    args, kwargs = step.node.args, step.node.kwargs
    traced, written = slots_of(step.callee, args, kwargs), arguments_of(step, node)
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


def is_layer(step: Step) -> bool:
    return isinstance(step.callee, nn.Module)


def renamed(source: Source, call: ast.Call, name: str) -> Edit:
    if not isinstance(call.func, ast.Attribute):
        raise CannotPatch(f"`{name}` may not be imported here")
    end = source.end(call.func)
    return Edit(source, end - len(call.func.attr), end, name)
