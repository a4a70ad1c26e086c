"""The edits `block(x.clone())` and `block(x).clone()`, for what code inside `block` saves.

They serve where the saver's own line is in an installed package, or in a layer that many other
calls share. A copy of the result is right where the call always returns a new tensor. A copy of an
argument is right where the whole call only reads it:

1. No op of the call writes a tensor from before the call, a layer's own state apart.
2. No view of such a tensor outlives the call.
3. No other path of the callee writes, keeps or returns the argument.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress

from ...ir.trace import OpRecord, Value
from . import syntax
from .fixes import CannotPatch
from .lines import Lines
from .proposals import Proposal, propose
from .source import Source
from .static.project import Function
from .static.trees import arguments_for, defaults_of, scope_of
from .visibility import doubt_about_copy


def copies_of_argument(lines: Lines, op: OpRecord, value: Value) -> Iterator[Proposal]:
    """For as many frames as hand `value` down to `op` unchanged, the innermost first."""
    with suppress(CannotPatch):
        source, node = lines.sources.at(op.place)
        operands = syntax.operands_of(op, node)
        expression = next((each.expression for each in operands if each.value is value), None)
        for depth in range(1, len(op.stack)):
            function = _function_of_parameter(source, expression)
            source, call = lines.node_of(op, depth)
            if not (function and isinstance(call, ast.Call) and isinstance(expression, ast.Name)):
                return
            given = arguments_for(function, expression.id, call)
            if len(given) != 1 or syntax.unpacks(call) or _birth(value) >= lines.starts(call)[op]:
                return
            expression = given[0]
            yield lines.once(_argument_proposal, source, call, expression)


def _function_of_parameter(source: Source, node: ast.expr | None) -> Function | None:
    """The function that `node` is a parameter of, if nothing has been assigned to it so far."""
    if not isinstance(node, ast.Name):
        return None
    function = scope_of(source, node)
    if not isinstance(function, Function) or node.id not in defaults_of(function):
        return None
    statement = next(part for part in source.ancestors(node) if isinstance(part, ast.stmt))
    stores = (
        name
        for name in ast.walk(function)
        if isinstance(name, ast.Name) and name.id == node.id and isinstance(name.ctx, ast.Store)
    )
    return None if any(store.lineno < statement.lineno for store in stores) else function


def _birth(value: Value) -> int:
    """The index of the op that made the memory of `value`, or -1."""
    while value.sources:
        value = value.sources[0]
    return value.op.index if value.op else -1


def _argument_proposal(
    lines: Lines, source: Source, call: ast.Call, argument: ast.expr
) -> Proposal:
    starts = lines.starts(call)
    for op, start in starts.items():
        if any(_birth(target) < start for target in op.writes if target not in op.fixed):
            raise CannotPatch("the call also writes a tensor of its caller's")
        for view in (result for result in op.results if _birth(result) < start):
            reader = lines.last_reader(op, view)
            if reader is None or starts.get(reader) != start:
                raise CannotPatch("the call returns a view of a tensor from before it")
    description = f"Give {syntax.quoted(call.func)} a copy of {syntax.quoted(argument)}."
    doubt = doubt_about_copy(lines, source, call, argument)
    return propose(description, syntax.cloned(source, argument), doubt, lines.count_runs(call))


def copies_of_returned(lines: Lines, value: Value) -> Iterator[Proposal]:
    """`block(x).clone()`, for as many frames as return `value` at once, the innermost first."""
    op = value.op
    if (
        op is None
        or not op.stack
        or value.position
        or (op.passage and op.passage.output is not value)
    ):
        return
    with suppress(CannotPatch):
        source, node = lines.node_of(op, 0)
        for depth in range(1, len(op.stack)):
            if not _is_returned(source, node):
                return
            source, node = lines.node_of(op, depth)
            # In a container, other layers may have run after the one that returned it.
            if not (isinstance(node, ast.Call) and _ends_run(lines, node, op)):
                return
            yield lines.once(_result_proposal, source, node)


def _is_returned(source: Source, node: ast.AST) -> bool:
    """Whether `node` is all of `return node`, or of `x = node` just before a last `return x`."""
    statement = source.parents[node]
    match getattr(scope_of(source, node), "body", None):
        case [
            *_,
            ast.Assign(targets=[ast.Name(id=name)]) as last,
            ast.Return(ast.Name() as result),
        ]:
            if last is statement and name == result.id:
                return True
    return isinstance(statement, ast.Return)


def _ends_run(lines: Lines, call: ast.Call, op: OpRecord) -> bool:
    following = lines.trace_of[op].trace.ops[op.index + 1 : op.index + 2]
    return not any(other in lines.starts(call) for other in following)


def _result_proposal(lines: Lines, source: Source, call: ast.Call) -> Proposal:
    starts = lines.starts(call)
    for op, start in starts.items():
        is_fresh = len(op.results) == 1 and _birth(op.results[0]) >= start
        if _ends_run(lines, call, op) and not is_fresh:
            raise CannotPatch("another call from this line may return something else")
    effect, doubt = lines.program.effect_of(source, call), None
    if effect.returns or effect.marks:
        doubt = f"{syntax.quoted(call.func)} may return a tensor that other code holds"
    description = f"Go on with a copy of {syntax.quoted(call)}."
    return propose(description, syntax.cloned(source, call), doubt, lines.count_runs(call))
