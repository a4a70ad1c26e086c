"""The edit `x = x.clone()`, once, and as near to the write as it can be.

The copy goes before the statement that writes. If a caller reads the tensor afterwards, it goes
before the caller's statement. If a loop holds the write and not the saver, it goes before the loop.
"""

from __future__ import annotations

import ast
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from heapq import nlargest

from ...analysis.aliases import Memory
from ...ir.trace import OpRecord, Value, Variable
from ...pipeline import PlannedTrace
from .fixes import CannotPatch, Edit
from .layouts import check_may_be_dense
from .lines import Frame, Lines
from .proposals import Proposal, first_of, propose
from .source import Source
from .static.project import Function
from .static.tokens import Move
from .static.trees import Scope, defaults_of, scope_of
from .visibility import (
    READ_AFTERWARDS,
    doubt_about_kinds,
    doubt_about_move,
    doubt_about_type,
    first_doubt,
)

_SIMPLE = ast.Expr | ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return


def copy_before(lines: Lines, op: OpRecord, target: Value, after: int) -> Proposal:
    """A copy between op number `after` and the write of `op` to `target`."""
    return first_of(*_ways(lines, op, target, after))


def _ways(
    lines: Lines, op: OpRecord, target: Value, after: int
) -> Iterator[Callable[[], Proposal]]:
    flow = lines.trace_of[op].flow
    for variable in sorted(op.variables, key=lambda variable: variable.depth):
        value = _tensor_in(variable)
        if value is None or not flow.overlap(value, target):
            continue
        try:
            source, node = lines.node_of(op, variable.depth)
        except CannotPatch:
            continue
        for statement in _statements_around(source, node, variable.name):
            yield partial(_copy_at, lines, op, after, source, statement, variable.name)


def _tensor_in(variable: Variable) -> Value | None:
    is_local_tensor = variable.is_tensor and variable.instruction is not None
    return variable.values[0] if is_local_tensor and variable.values else None


def _statements_around(source: Source, node: ast.AST, name: str) -> list[ast.stmt]:
    """The loops around `node` that keep `name`, outermost first, and then its statement."""
    found: list[ast.stmt] = []
    for part in node, *source.ancestors(node):
        if isinstance(part, Scope | ast.ClassDef) or (isinstance(part, ast.With) and found):
            break
        if not found and isinstance(part, ast.stmt) and not isinstance(part, _SIMPLE):
            break  # The write is in the head of an `if`, a `while` or the like.
        if isinstance(part, _SIMPLE):
            found.append(part)
        elif isinstance(part, ast.For | ast.While):
            if _assigns(source, part, name):
                break
            found.append(part)
    return found[::-1]


def _assigns(source: Source, block: ast.AST, name: str) -> bool:
    stores = (n for n in _uses(block, name) if not isinstance(n.ctx, ast.Load))
    return any(not isinstance(source.parents[store], ast.AugAssign) for store in stores)


def _uses(block: ast.AST, name: str) -> list[ast.Name]:
    return [node for node in ast.walk(block) if isinstance(node, ast.Name) and node.id == name]


def _copy_at(
    lines: Lines, op: OpRecord, after: int, source: Source, statement: ast.stmt, name: str
) -> Proposal:
    starts = lines.starts(statement)
    is_in_loop = (
        not isinstance(statement, _SIMPLE) and lines.trace_of[op].trace.ops[after] in starts
    )
    if starts[op] <= after or (after >= 0 and is_in_loop):
        raise CannotPatch("the statement saves the tensor that it writes")
    return lines.once(_proposal, source, statement, name)


def _proposal(lines: Lines, source: Source, statement: ast.stmt, name: str) -> Proposal:
    """Checks the copy against each write that any run of the statement made to the variable."""
    uses = _uses(statement, name)
    loops = (node for node in ast.walk(statement) if isinstance(node, ast.comprehension))
    if not uses or any(_assigns(source, loop, name) for loop in loops):
        raise CannotPatch("the written tensor has no variable of its own here")
    starts, scope = lines.starts(statement), scope_of(source, statement)
    edits = [source.before_statement(statement, f"{name} = {name}.clone()")]
    description = f"Copy `{name}` before it is written."
    returns = _return_from_hook(lines, source, scope, name)
    if returns:
        description = f"Copy `{name}` before it is written, and return the copy from the hook."
    move, doubts = Move(statement, rebound=name, is_before=True), []
    for frame in lines.frames_in(statement):
        if value := _written_through(lines, frame, name):
            start = starts[frame.op]
            _check_only_holder(lines, frame.op, _held_at(value, start), start)
            doubts.append(doubt_about_move(lines, *frame, move, is_returned=bool(returns)))
    doubts += [doubt_about_type(lines, source, use) for use in uses[:1]]
    if not isinstance(statement, _SIMPLE):  # The loop may never come to use the variable.
        moved = lines.program.run(source, scope, move).moved
        doubts.append(doubt_about_kinds(uses[0], lines.program.kinds_in(moved)))
    return propose(description, edits + returns, first_doubt(doubts), lines.count_runs(statement))


def _written_through(lines: Lines, frame: Frame, name: str) -> Value | None:
    """The tensor in the frame's variable `name`, if the op writes to its memory."""
    flow = lines.trace_of[frame.op].flow
    for variable in frame.op.variables:
        if (variable.name, variable.depth) == (name, frame.depth):
            value = _tensor_in(variable)
            if value is None:
                raise CannotPatch(f"`{name}` is not always a tensor here")
            if any(flow.overlap(value, target) for target in frame.op.writes):
                return value
    return None


def _held_at(value: Value, start: int) -> Value:
    """A run names the written view for a repeated write. The variable holds what it was made of."""
    while value.identity.sources and value.identity.op and value.identity.op.index >= start:
        value = value.identity.sources[0]
    return value


def _check_only_holder(lines: Lines, op: OpRecord, value: Value, start: int) -> None:
    """The conditions of `CopyBeforeWrite`, for a copy of `value` just before op number `start`."""
    planned = lines.trace_of[op]
    memory, first = planned.flow.memory[value], planned.trace.ops[start]
    if not memory.is_local or memory.tangled:
        raise CannotPatch("the write reaches a tensor of the caller's or the model's")
    if value.requires_grad and not (op.grad_enabled and first.grad_enabled):
        raise CannotPatch("a copy without grad would lose the tensor's history")
    check_may_be_dense(lines, op, value)
    births, longest_lived = lines.once(_lifetimes, planned, memory)
    for other in longest_lived[bisect_left(births, start)]:
        is_read_later = other is not value.identity and planned.flow.last_use(other) >= start
        # The other outputs of a split are left behind, so the planner must have moved this one.
        is_apart = op in planned.plan.movable and op.writes[0].identity is value.identity
        if is_read_later and not is_apart:
            raise CannotPatch(READ_AFTERWARDS)


def _lifetimes(
    lines: Lines, planned: PlannedTrace, memory: Memory
) -> tuple[list[int], list[list[Value]]]:
    """When each tensor of `memory` is made, and which two of the first `n` are read longest."""

    def birth(value: Value) -> int:
        return value.op.index if value.op else -1

    tensors = sorted({value.identity for value in memory.values}, key=birth)
    longest_lived: list[list[Value]] = [[]]
    for tensor in tensors:
        longest_lived.append(nlargest(2, [*longest_lived[-1], tensor], key=planned.flow.last_use))
    return [birth(tensor) for tensor in tensors], longest_lived


def _return_from_hook(lines: Lines, source: Source, scope: Scope, name: str) -> list[Edit]:
    """A forward hook that only writes its `output` can return a copy in its place."""
    if not isinstance(scope, Function) or list(defaults_of(scope))[-1:] != [name]:
        return []
    uses = lines.program.callers.of_definition(source, scope)
    leaves_early = any(isinstance(node, ast.Return) for node in ast.walk(scope))
    is_only_hook = uses.is_forward_hook and not (uses.calls or uses.is_partial)
    if not is_only_hook or leaves_early or _assigns(source, scope, name):
        return []
    return [source.after_statement(scope.body[-1], f"return {name}")]
