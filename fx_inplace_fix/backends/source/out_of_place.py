"""Edits that take a write out of place: `x = x + y`, `.div(n)`, `inplace=False`.

Each is made only where all of these hold, on every path and for every caller:

1. No other name for the tensor, and no view of it, is read afterwards (see `visibility`).
2. The new tensor has the old one's dtype and strides (see `layouts`).
3. The line only ever gets tensors, or numbers: `a += b` also changes a list for all its holders.
"""

from __future__ import annotations

import ast
from bisect import bisect_right
from collections import defaultdict
from functools import partial

from ...analysis.aliases import Memory
from ...ir.site import Place
from ...ir.trace import OpRecord
from ...pipeline import PlannedTrace
from . import syntax
from .fixes import CannotPatch, Edit
from .flags import has_option, turn_flag_off
from .layouts import check_may_be_dense, has_plain_twin
from .lines import Lines
from .proposals import Proposal, first_of, propose
from .rebinding import copy_before
from .source import Source
from .static.tokens import Mark
from .static.trees import called_name, names_in
from .visibility import doubt_about_type, doubt_about_writes

# Code refills a buffer to keep its pinned memory, or the address that a CUDA graph has captured.
_REFILLS = frozenset({"copy_", "fill_", "normal_", "uniform_"})


def out_of_place(lines: Lines, op: OpRecord) -> Proposal:
    """The plainest edit that is right, in the order in which a maintainer would think of them."""
    if op.name in _REFILLS:
        raise CannotPatch("the tensor is refilled so that its memory stays the same")
    on_a_copy = partial(lines.once, _write_to_a_copy, op.place)
    rebind = partial(_rebind, lines, op)
    if not op.is_layer:
        return first_of(partial(lines.once, _twin, op.place), on_a_copy, rebind)
    flag = partial(turn_flag_off, lines, op)
    if op.hooked:  # Its hooks hand it a view of whatever it gets.
        return flag()
    # A layer that has an option keeps it, if the call can change instead.
    ways = [on_a_copy, rebind, flag] if has_option(lines, op) else [flag, on_a_copy, rebind]
    return first_of(*ways)


def _writes_at(lines: Lines, place: Place | None) -> tuple[list[OpRecord], ast.expr]:
    """The writes of one expression, and the expression for what they write."""
    node = lines.sources.at(place)[1]
    ops = [op for op in lines.at_place[place] if op.writes]
    targets = {syntax.target_of(op, node) for op in ops}
    target = targets.pop()
    if targets or target is None:
        raise CannotPatch("the written tensor has no expression of its own")
    for op in ops:
        check_may_be_dense(lines, op, op.writes[0])
    return ops, target


def _twin(lines: Lines, place: Place | None) -> Proposal:
    """`h = h + x`, `h.div(n)` or `F.relu(h, inplace=False)`."""
    source, node = lines.sources.at(place)
    ops, target = _writes_at(lines, place)
    if not all(op.name == ops[0].name and syntax.is_own_call(op, node) for op in ops):
        raise CannotPatch("the line serves different ops")
    if not all(has_plain_twin(lines, op, source, target) for op in ops):
        raise CannotPatch("the op has no out-of-place form with the same dtype and strides")
    rebound: str | None
    if isinstance(node, ast.AugAssign):
        rebound = _updated_variable(lines, ops, source, node)
        edits = _expanded(source, node)
        description = f"Compute {syntax.quoted(target)} out of place."
    elif isinstance(node, ast.Call):
        edits = _without_write(source, node, ops[0])
        description = f"Compute `{called_name(node)}` out of place."
        statement, rebound = _chain_of(source, node, ops[0], target)
        edits += source.around(statement, f"{rebound} = ", "") if rebound else []
    else:
        raise CannotPatch("item assignment has no out-of-place form")
    return propose(description, edits, doubt_about_writes(lines, ops, rebound))


def _write_to_a_copy(lines: Lines, place: Place | None) -> Proposal:
    """`self.relu(h.clone())`, where code goes on with the result alone."""
    source, node = lines.sources.at(place)
    ops, target = _writes_at(lines, place)
    if not isinstance(node, ast.Call) or isinstance(source.parents[node], ast.Expr):
        raise CannotPatch("the write has no result to go on with")
    doubt = doubt_about_writes(lines, ops) or doubt_about_type(lines, source, target)
    description = f"Write to a copy of {syntax.quoted(target)}."
    return propose(description, syntax.cloned(source, target), doubt, lines.count_calls(place))


def _rebind(lines: Lines, op: OpRecord) -> Proposal:
    """`h = h.clone()`, after all that the write would harm or be refused for."""
    planned, target = lines.trace_of[op], op.writes[0]
    saves = lines.once(_saves_by_memory, planned)[planned.flow.memory[target]]
    earlier = saves[: bisect_right(saves, op.index)][-1:]
    born = target.identity.op.index if target.identity.op else -1
    leaf = target.op.index if target.op and target.leaf else -1
    return copy_before(lines, op, target, max(born, leaf, *earlier))


def _saves_by_memory(lines: Lines, planned: PlannedTrace) -> dict[Memory, list[int]]:
    """For each memory, the indices of its savers. What a write saves of its result comes later."""
    found: dict[Memory, list[int]] = defaultdict(list)
    for conflict in planned.findings.conflicts:
        found[planned.flow.memory[conflict.target]].append(conflict.save.op.index)
    return defaultdict(list, {memory: sorted(indices) for memory, indices in found.items()})


def _updated_variable(
    lines: Lines, ops: list[OpRecord], source: Source, node: ast.AugAssign
) -> str:
    """The `h` of `h += x`, or the `outs` of `outs[k] += x` where that is a list or a dict."""
    target = node.target
    if Mark.MUTABLE in lines.program.kinds_of(source, target):
        raise CannotPatch("the line may also change a list or an array")
    if isinstance(target, ast.Name):
        place = ops[0].place
        variable = place and (place.file, place.function, target.id)
        if any(variable in planned.trace.not_tensors for planned in lines.traces):
            raise CannotPatch("the line may also change a list or an array")
        return target.id
    name = getattr(getattr(target, "value", None), "id", "")
    is_item = isinstance(target, ast.Subscript) and syntax.is_pure(target)
    if not (is_item and all(_is_item_of(lines, op, name) for op in ops)):
        raise CannotPatch("the written tensor is a part of another")
    return name


def _is_item_of(lines: Lines, op: OpRecord, name: str) -> bool:
    """Whether the variable `name` is a container that holds the written memory just once."""
    flow = lines.trace_of[op].flow
    for variable in op.variables:
        if (variable.name, variable.depth, variable.is_tensor) == (name, 0, False):
            return sum(flow.overlap(value, op.writes[0]) for value in variable.values or ()) == 1
    return False


def _expanded(source: Source, node: ast.AugAssign) -> list[Edit]:
    """`a = a * (b + c)` for `a *= b + c`."""
    between = source.text[source.end(node.target) : source.start(node.value)]
    symbol = between.partition("=")[0].strip(" \t\\\r\n)")
    start = source.end(node.target) + between.index(symbol)
    text = f"= {source.segment(node.target)} {symbol}"
    swap = Edit(source.file, start, start + len(symbol) + 1, text)
    # `unparse` adds brackets exactly where the operand binds less tightly than the operator.
    probe = ast.unparse(ast.BinOp(ast.Name("_"), node.op, node.value))
    needs_brackets = probe != f"_ {symbol} {ast.unparse(node.value)}" and "(" not in between
    return [swap, *(source.around(node.value, "(", ")") if needs_brackets else ())]


def _without_write(source: Source, call: ast.Call, op: OpRecord) -> list[Edit]:
    flag = syntax.arguments_of(op, call).get("inplace")
    if isinstance(flag, ast.Constant):
        return [source.replace(flag, "False")]
    if isinstance(flag, ast.expr):
        raise CannotPatch(f"the call would ignore `{ast.unparse(flag)}`")
    return [syntax.renamed(source, call, op.name.removesuffix("_"))]


def _chain_of(
    source: Source, call: ast.Call, op: OpRecord, target: ast.expr
) -> tuple[ast.AST, str | None]:
    """For a write in a statement such as `h.sqrt_().mul_(2)`: that statement, and the `h`.

    The name is None where the result of the chain is used.
    """
    last: ast.AST = call
    later: set[str] = set()
    while _is_inplace_method(outer := source.parents.get(source.parents[last]), last):
        assert isinstance(outer, ast.Call)
        later.update(*map(names_in, [*outer.args, *outer.keywords]))
        last = outer
    statement = source.parents[last]
    if not isinstance(statement, ast.Expr):
        return statement, None
    first: ast.AST = target
    while isinstance(first, ast.Call) and _is_inplace_method(first):
        first = getattr(first.func, "value", first)
    tensors = {v.name for v in op.variables if v.is_tensor and v.depth == 0} - later
    if not isinstance(first, ast.Name) or first.id not in tensors:
        raise CannotPatch("the written tensor has no variable to take the result")
    return statement, first.id


def _is_inplace_method(node: ast.AST | None, receiver: ast.AST | None = None) -> bool:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return False
    return node.func.attr.endswith("_") and receiver in (None, node.func.value)
