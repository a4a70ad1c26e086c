"""Edits that give the saver a `.clone()`, and leave the write as it is."""

from __future__ import annotations

import ast

from ...ir.site import Place
from ...ir.trace import Alias, OpRecord, Value
from . import syntax
from .fixes import CannotPatch
from .lines import Lines
from .outer_copies import copies_of_argument, copies_of_returned
from .proposals import Proposal, first_of, propose
from .source import Source
from .static.tokens import Mark, Move
from .visibility import doubt_about_copy, doubt_about_type, doubt_about_writes, first_doubt


def copy_operand(lines: Lines, op: OpRecord, value: Value) -> Proposal:
    """`f(x.clone())`, at the saver, or at a caller if fewer calls pay for it there."""
    proposals = [_copy_at_saver(lines, op, value), *copies_of_argument(lines, op, value)]
    return min(proposals, key=lambda proposal: proposal.cost)


def _copy_at_saver(lines: Lines, op: OpRecord, value: Value) -> Proposal:
    source, node = lines.sources.at(op.place)
    found = [each.expression for each in syntax.operands_of(op, node) if each.value is value]
    found = found[1:] if value in op.writes else found  # In `x.mul_(x)`, the first is written.
    if not found or any(isinstance(getattr(e, "ctx", None), ast.Store) for e in found):
        raise CannotPatch("the saved tensor has no expression of its own")
    doubt = first_doubt(lines.once(_doubt_about_operand, op.place, each) for each in found)
    edits = [edit for expression in found for edit in syntax.cloned(source, expression)]
    saver = syntax.quoted(node.func) if isinstance(node, ast.Call) else syntax.quoted(node)
    if any(each is getattr(getattr(node, "func", None), "value", None) for each in found):
        saver = f"`{op.name}`"
    description = f"Give {saver} a copy of {syntax.quoted(found[0])}."
    return propose(description, edits, doubt, lines.count_calls(op.place))


def _doubt_about_operand(lines: Lines, place: Place, expression: ast.expr) -> str | None:
    """Every call from this line must only read the operand, which must be a tensor."""
    source, node = lines.sources.at(place)
    for op in lines.at_place[place]:
        operands = syntax.operands_of(op, node)
        value = next((each.value for each in operands if each.expression is expression), None)
        if value is None:
            raise CannotPatch(f"{syntax.quoted(expression)} is not a tensor in every call")
        passes_on = any(value in r.sources and r.alias is not Alias.SAME for r in op.results)
        if passes_on or syntax.target_of(op, node) is expression:
            raise CannotPatch("another call from this line writes that operand, or returns it")
    return doubt_about_copy(lines, source, node, expression)


def copy_result(lines: Lines, value: Value) -> Proposal:
    """`f(x).clone()`, at the op that makes `value`, or at a caller that it is returned to."""
    proposals = [_copy_at_maker(lines, value), *copies_of_returned(lines, value)]
    return min(proposals, key=lambda proposal: proposal.cost)


def _copy_at_maker(lines: Lines, value: Value) -> Proposal:
    op = value.op
    if op is None:
        raise CannotPatch("a copy of the argument would also hide the write from other callers")
    source, node = lines.sources.at(op.place)
    if op.passage is not None:
        if op.passage.output is not value:
            raise CannotPatch("the tensor never leaves the torch container that makes it")
    elif not syntax.is_own_call(op, node):
        raise CannotPatch(syntax.INSIDE_TORCH)
    if isinstance(node, ast.expr) and (op.passage or not value.position):
        name, edits = syntax.quoted(node), syntax.cloned(source, node)
    else:
        statement, variable = _variable_for(source, node, value)
        name = f"`{variable}`"
        edits = [source.after_statement(statement, f"{variable} = {variable}.clone()")]
    doubt = lines.once(_doubt_about_result, op.place)
    return propose(f"Go on with a copy of {name}.", edits, doubt, lines.count_calls(op.place))


def _variable_for(source: Source, node: ast.AST, value: Value) -> tuple[ast.stmt, str]:
    """The `h` of `h **= 2`, or the `weights` of `out, weights = attention(...)`."""
    statement = node if isinstance(node, ast.stmt) else source.parents[node]
    target: ast.expr | None = None
    match statement:
        case ast.AugAssign() if statement is node:
            target = statement.target
        case ast.Assign(targets=[only]):
            target = only
            for index in value.position:
                names = getattr(target, "elts", [])
                is_plain = names and not any(isinstance(name, ast.Starred) for name in names)
                target = names[index] if is_plain else None
    if isinstance(statement, ast.stmt) and isinstance(target, ast.Name):
        return statement, target.id
    raise CannotPatch("the saved tensor has no name of its own here")


def _doubt_about_result(lines: Lines, place: Place) -> str | None:
    """No call from this line may return memory that other code still reads or writes."""
    source, node = lines.sources.at(place)
    writers = []
    for op in lines.at_place[place]:
        outputs = [op.passage.output] if op.passage else op.results
        for value in (v for v in outputs if v is not None and v.op is op and v.sources):
            if op.writes:
                writers.append(op)
            elif not value.leaf:  # `requires_grad_` returns a tensor that nothing else needs.
                raise CannotPatch("a call from this line returns a tensor that other code holds")
    rebound = getattr(getattr(node, "target", None), "id", None)
    doubt = doubt_about_writes(lines, writers, rebound)
    if isinstance(node, ast.Call) and not doubt:
        effect = lines.program.effect_of(source, node)
        if Mark.OUTSIDE in effect.marks:
            return f"{syntax.quoted(node)} may return a tensor that other code holds"
        if effect.returns:
            return lines.program.who_sees(source, Move(node, effect.returns), bool(writers))
    elif isinstance(node, ast.BinOp):
        return doubt_about_type(lines, source, node)
    return doubt


def write_via_copy(lines: Lines, op: OpRecord) -> Proposal:
    """For an in-place op that saves its result: a copy of that, or else a write through a copy."""
    return first_of(lambda: copy_result(lines, op.results[0]), lambda: _copy_back(lines, op))


def _copy_back(lines: Lines, op: OpRecord) -> Proposal:
    """`x.copy_(relu_(x.clone()))` writes `x` as before, so it is right for every alias."""
    source, node = lines.sources.at(op.place)
    target = syntax.target_of(op, node) if syntax.is_own_call(op, node) else None
    if not (isinstance(node, ast.Call) and target and syntax.is_pure(target)):
        raise CannotPatch("the written tensor has no expression that can be repeated")
    if not all(_always_writes(lines, other, node) for other in lines.at_place[op.place]):
        raise CannotPatch("another call from this line may not write in place")
    text = source.segment(target)
    text = text if isinstance(target, ast.Name | ast.Attribute | ast.Subscript) else f"({text})"
    edits = [*source.around(node, f"{text}.copy_(", ")"), *syntax.cloned(source, target)]
    description = f"Compute on a copy of {syntax.quoted(target)}, and write the result back."
    return propose(description, edits, copies=2 * lines.count_calls(op.place))


def _always_writes(lines: Lines, op: OpRecord, call: ast.Call) -> bool:
    if not (op.writes and op.results and op.results[0].alias is Alias.SAME) or op.results[1:]:
        return False
    if op.is_layer:
        source = lines.sources.at(op.place)[0]
        flags = [made.flag for made in lines.constructors.of(op.callee)]
        is_only_layer = len(lines.program.attribute_values(source, call.func)) == len(flags) == 1
        return is_only_layer and isinstance(flags[0], ast.Constant)
    return op.name.endswith("_") or isinstance(
        syntax.arguments_of(op, call).get("inplace"), ast.Constant
    )
