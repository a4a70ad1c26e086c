"""Matches a traced call with the expression that made it."""

from __future__ import annotations

import ast
from typing import NamedTuple

from ...effects.calls import name_of, slots_of
from ...ir.trace import OpRecord, Value
from .fixes import CannotPatch, Edit
from .source import Source
from .static.trees import called_name

_NEEDS_NO_BRACKETS = ast.Name, ast.Attribute, ast.Call, ast.Subscript
_LONGEST_QUOTE = 40
INSIDE_TORCH = "the op runs inside torch, and has no expression of its own"


class Operand(NamedTuple):
    """A tensor that an op got, and the expression that gave it."""

    expression: ast.expr
    value: Value


def cloned(source: Source, node: ast.expr) -> list[Edit]:
    if isinstance(node, _NEEDS_NO_BRACKETS):
        return source.around(node, "", ".clone()")
    return source.around(node, "(", ").clone()")


def renamed(source: Source, call: ast.Call, name: str) -> Edit:
    """Calls the method or function `name` of the same object or module."""
    if not isinstance(call.func, ast.Attribute):
        raise CannotPatch(f"`{name}` may not be imported here")
    end = source.end(call.func)
    return Edit(source.file, end - len(call.func.attr), end, name)


def quoted(node: ast.AST) -> str:
    """An expression as a description shows it: in backticks, and short."""
    text = ast.unparse(node)
    if len(text) > _LONGEST_QUOTE and isinstance(node, ast.Call):
        text = f"{ast.unparse(node.func)}(...)"
    return f"`{text}`"


def is_pure(node: ast.AST) -> bool:
    """Whether evaluating `node` twice gives the same as evaluating it once."""
    calls = (part for part in ast.walk(node) if isinstance(part, ast.Call | ast.NamedExpr))
    return all(called_name(call) in ("len", "size") for call in calls)


def is_own_call(op: OpRecord, node: ast.AST) -> bool:
    """Whether `node` calls this very op, and not some torch code that leads to it."""
    if op.passage is not None:
        return False
    if not isinstance(node, ast.Call):
        return not op.is_layer and name_of(op.callee).startswith("Tensor.")
    called = called_name(node)  # `linalg.eigh` is traced as `linalg_eigh`.
    is_named = called == op.name or op.name.endswith(f"_{called}")
    return is_named or op.is_layer or op.saves_last


def arguments_of(op: OpRecord, node: ast.AST) -> dict[str, object]:
    """The expression in each of the call's slots, or the default of a slot that it leaves out."""
    args: tuple[ast.expr, ...]
    match node:
        case ast.Call(func=function, keywords=keywords):
            if unpacks(node):
                raise CannotPatch("the call unpacks its arguments")
            args = tuple(node.args)
            if op.is_method and isinstance(function, ast.Attribute):
                args = function.value, *args
            return slots_of(op.callee, args, {str(k.arg): k.value for k in keywords})
        case ast.BinOp(left=left, right=right):
            args = (right, left) if op.name.startswith("__r") else (left, right)
        case ast.AugAssign():
            args = node.target, node.value
        case ast.Subscript():
            args = node.value, node.slice
        case _:
            raise CannotPatch("the op's operands have no expressions of their own")
    return slots_of(op.callee, args, {})


def operands_of(op: OpRecord, node: ast.AST) -> list[Operand]:
    """Each operand that has an expression of its own."""
    if op.passage is not None and isinstance(node, ast.Call):
        pairs = () if unpacks(node) else zip(node.args, op.passage.inputs)
        return [Operand(expression, value) for expression, value in pairs if value]
    if not is_own_call(op, node):
        raise CannotPatch(INSIDE_TORCH)
    traced, written = slots_of(op.callee, op.args, op.kwargs), arguments_of(op, node)
    slots = (slot for slot in traced if slot in written)
    return [operand for slot in slots for operand in _operands(written[slot], traced[slot])]


def target_of(op: OpRecord, node: ast.AST) -> ast.expr | None:
    """The expression for the tensor that `op` writes."""
    return next(
        (each.expression for each in operands_of(op, node) if each.value in op.writes), None
    )


def _operands(expression: object, argument: object) -> list[Operand]:
    if isinstance(argument, Value) and isinstance(expression, ast.expr):
        return [Operand(expression, argument)]
    items = getattr(expression, "elts", ())
    is_listed = isinstance(argument, tuple | list) and len(items) == len(argument)
    if is_listed and not any(isinstance(item, ast.Starred) for item in items):
        return [each for pair in zip(items, argument) for each in _operands(*pair)]  # type: ignore[call-overload]
    return []


def unpacks(call: ast.Call) -> bool:
    """Whether the call has `*args` or `**kwargs`."""
    is_starred = any(isinstance(argument, ast.Starred) for argument in call.args)
    return is_starred or any(keyword.arg is None for keyword in call.keywords)
