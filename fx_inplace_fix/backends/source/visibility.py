"""Whether any code would notice if a write went to a copy.

The traces show which variables held the tensor in the calls that ran. The source shows what each
path does with them afterwards, and who else calls the function. A write that a trace shows to be
seen gets no such edit. One that only the source puts in doubt gets an unsafe one.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace

from ...ir.trace import OpRecord, Value, Variable
from . import syntax
from .fixes import CannotPatch
from .lines import Lines
from .source import Source
from .static.tokens import Mark, Move, Tokens, memory_of
from .static.trees import scope_of

READ_AFTERWARDS = "other code reads the written tensor afterwards"


def doubt_about_writes(lines: Lines, ops: list[OpRecord], rebound: str | None = None) -> str | None:
    """Who would notice if these writes were out of place. `rebound` would get the result."""
    if any(op not in lines.trace_of[op].plan.movable for op in ops):
        raise CannotPatch(READ_AFTERWARDS)
    doubt = first_doubt(_doubt_about_write(lines, op, rebound) for op in ops)
    if doubt is None and not all(rebound or _is_handed_on(lines, op) for op in ops):
        raise CannotPatch(READ_AFTERWARDS)
    return doubt


def doubt_about_move(
    lines: Lines, op: OpRecord, depth: int, move: Move, is_returned: bool = False
) -> str | None:
    """Who would notice `move`, made in the frame at `depth`, in place of the write of `op`.

    `is_returned` tells that the edit makes the function return the copy to a caller that takes it.
    """
    holders = holders_of(lines, op)
    source = lines.node_of(op, depth)[0]
    move = replace(move, holders=frozenset(holders[depth]))
    is_called = is_returned or depth + 1 < len(op.stack)
    doubts = [lines.once(_who_sees, source, move, is_called)]
    if not is_returned:
        _check_write_is_not_for_caller(lines, op, depth, source, move)
    for outer in sorted(level for level in holders if level > depth):
        source, call = lines.node_of(op, outer)
        move = Move(call, holders=frozenset(holders[outer]))
        doubts.append(lines.once(_who_sees, source, move, outer + 1 < len(op.stack)))
    return first_doubt(doubts)


def holders_of(lines: Lines, op: OpRecord) -> dict[int, set[str]]:
    """The variables that hold the written memory, by the depth of their frame."""
    found = defaultdict(set)
    for variable in op.variables:
        if _overlaps(lines, op, variable) and _key(op, variable) not in lines.once(_other_pieces):
            if variable.instruction is None:
                raise CannotPatch(READ_AFTERWARDS)
            found[variable.depth].add(variable.name)
    return found


def _overlaps(lines: Lines, op: OpRecord, variable: Variable) -> bool:
    flow, values = lines.trace_of[op].flow, variable.values
    return values is None or any(flow.overlap(v, target) for v in values for target in op.writes)


def _other_pieces(lines: Lines) -> set[Hashable]:
    """The local variables that hold another output of the split that a write goes to.

    A run searches the variables at the first write of a line. For its later writes it lists the
    same variables with the written tensor, so only the first shows that they do not overlap it.
    """
    found: set[Hashable] = set()
    for op, planned in lines.trace_of.items():
        for variable in op.variables:
            if variable.is_tensor and variable.instruction and variable.values and op.writes:
                memory = planned.flow.memory
                is_piece = memory.get(variable.values[0]) is memory[op.writes[0]]
                if is_piece and not _overlaps(lines, op, variable):
                    found.add(_key(op, variable))
    return found


def _key(op: OpRecord, variable: Variable) -> Hashable:
    return op.place, variable.name, variable.depth


def doubt_about_copy(lines: Lines, source: Source, node: ast.AST, operand: ast.expr) -> str | None:
    """Why the call or operator `node` might not do the same with a copy of `operand`."""
    if isinstance(node, ast.Call):
        effect = lines.program.effect_of(source, node)
        if operand in (*effect.returns, *effect.keeps, *effect.writes):
            return f"{syntax.quoted(node.func)} may write, keep or return its argument"
    return doubt_about_type(lines, source, operand)


def doubt_about_type(lines: Lines, source: Source, node: ast.expr) -> str | None:
    """Why `node.clone()` might fail on some path where `node` alone does not."""
    return doubt_about_kinds(node, lines.program.kinds_of(source, node) - _refused(source, node))


def doubt_about_kinds(node: ast.expr, kinds: Tokens) -> str | None:
    return f"{syntax.quoted(node)} may not always be a tensor" if kinds else None


def first_doubt(doubts: Iterable[str | None]) -> str | None:
    """All are looked at, since a later one may rule the edit out altogether."""
    return next(filter(None, list(doubts)), None)


def _doubt_about_write(lines: Lines, op: OpRecord, rebound: str | None) -> str | None:
    if not op.stack:  # No code of the user's runs, as in a bare Sequential.
        return None
    source, node = lines.node_of(op, 0)
    try:
        target = syntax.target_of(op, node)
    except CannotPatch:
        target = None
    targets: tuple[ast.expr, ...] = (target,) if target else ()
    if not targets and isinstance(node, ast.Call):
        targets = lines.program.effect_of(source, node).returns
    return doubt_about_move(lines, op, 0, Move(node, targets, rebound))


def _is_handed_on(lines: Lines, op: OpRecord) -> bool:
    """Whether the trace goes on with the result of the write alone, and never with its operand."""
    return lines.trace_of[op].flow.last_read[op.writes[0]] <= op.index


def _who_sees(lines: Lines, source: Source, move: Move, is_called: bool) -> str | None:
    return lines.program.who_sees(source, move, is_called)


def _check_write_is_not_for_caller(
    lines: Lines, op: OpRecord, depth: int, source: Source, move: Move
) -> None:
    """Torch reads what a hook has written, though no variable of the user's shows it."""
    found = lines.program.run(source, scope_of(source, move.at), move)
    if found.parameters and not memory_of(found.returned) & found.moved:
        values = [op.writes[0], *_values_in(op, move.rebound, depth)]
        if any(_outlives_frame(lines, op, depth, value) for value in values):
            raise CannotPatch(READ_AFTERWARDS)


def _values_in(op: OpRecord, name: str | None, depth: int) -> list[Value]:
    variables = (v for v in op.variables if (v.name, v.depth) == (name, depth))
    return [value for variable in variables for value in variable.values or ()]


def _outlives_frame(lines: Lines, op: OpRecord, depth: int, value: Value) -> bool:
    reader, code = lines.last_reader(op, value), op.stack[depth][0]
    return reader is None or all(other is not code for other, _ in reader.stack)


def _refused(source: Source, node: ast.expr) -> set[Mark]:
    """What the code around `node` would fail on already."""
    parent = source.parents[node]
    only_tensors = {Mark.NONE, Mark.NUMBER, Mark.UNBOUND}
    match parent:
        case ast.Attribute() | ast.Subscript() | ast.BinOp(op=ast.MatMult()):
            return only_tensors
        case ast.Call(args=[first, *_]) if first is node:
            return only_tensors
        case ast.BinOp() | ast.AugAssign():
            return {Mark.NONE, Mark.UNBOUND}
    return {Mark.UNBOUND}
