"""Edits that take a write out of place: `x = x + y`, `.div(n)`, `inplace=False`."""

from __future__ import annotations

import ast
from typing import Any

from ...analysis.hazards import Conflict
from ...ir.hazard import Cause
from ...ir.trace import OpRecord
from ...pipeline import Analysis
from . import syntax
from .branches import may_be_shared
from .lines import Lines
from .source import CannotPatch, Edit, Source

_CASTS = frozenset({"to", "type", "double", "half", "bfloat16", "float", "long", "int"})


def out_of_place(lines: Lines, op: OpRecord) -> list[Edit]:
    if syntax.is_layer(op):
        flag = lines.constructors.flag_of(op.callee)
        if flag and lines.once(_all_may_leave_place, flag, type(op.callee)):
            return [flag[0].replace(flag[1], "False")]
        if op.passage is not None or op.hooked:
            raise CannotPatch(
                "another use of this layer needs its write"
                if flag
                else "the line that makes this layer was not found"
            )
    return lines.once(_line_out_of_place, op.place)


def _all_may_leave_place(lines: Lines, flag: Any, kind: type) -> bool:
    writers = (s for s in lines.analysis_of if type(s.callee) is kind and s.writes)
    return all(
        lines.holders(op) == []
        for op in writers
        if lines.constructors.flag_of(op.callee) in (flag, None)
    )


def _line_out_of_place(lines: Lines, place: Any) -> list[Edit]:
    source, node = lines.sources.at(place)
    ops = [op for op in lines.at_place[place] if op.writes]
    op = ops[0]
    if not all(syntax.is_own_call(s, node) and s.name == op.name for s in ops):
        raise CannotPatch("the line serves different ops")
    pairs = syntax.operands_by_expression(op, node)
    target = next((expression for expression, value in pairs if value in op.writes), None)
    name = getattr(target, "id", None)
    holders = [lines.holders(s) for s in ops]
    if target is None or None in holders or (name and may_be_shared(source, node, name)):
        raise CannotPatch("other code reads the written tensor afterwards")
    if isinstance(node, ast.AugAssign) and name and _serves_other_types(lines, place, node, name):
        raise CannotPatch("the line may also change a list or an array")
    has_twin = all(_has_plain_twin(lines, s) for s in ops) and not syntax.is_layer(op)
    statement = node if isinstance(node, ast.stmt) else source.parents[node]
    if not any(holders):  # Code goes on with the op's result alone.
        if has_twin:
            return _without_write(source, node, op)
        if isinstance(node, ast.Call):
            return syntax.cloned(source, target)
    elif not all(_is_only(name, found) for found in holders):
        raise CannotPatch("other code reads the written tensor afterwards")
    elif has_twin and isinstance(statement, ast.Expr):
        return [*source.around(statement, f"{name} = ", ""), *_without_write(source, node, op)]
    if name is None or not isinstance(statement, ast.Expr | ast.Assign | ast.AugAssign):
        raise CannotPatch("the write is a part of a larger expression")
    for op in ops:
        _check_clone_before(lines, statement, op, is_in_loop=len(ops) > len(lines.analyses))
    return [source.before_statement(statement, f"{name} = {name}.clone()")]


def _serves_other_types(lines: Lines, place: Any, node: ast.AugAssign, name: str) -> bool:
    variable = place.file, place.function, name
    loops = (n for n in lines.sources[place.file].ancestors(node) if isinstance(n, ast.For))
    items = (getattr(part, "id", None) for loop in loops for part in ast.walk(loop.target))
    return name in items or any(variable in a.trace.not_tensors for a in lines.analyses)


def _check_clone_before(lines: Lines, statement: Any, op: OpRecord, is_in_loop: bool) -> None:
    findings = lines.findings_of[op]
    savers = [f.save.op.place for f in findings if isinstance(f, Conflict)]
    span = range(statement.lineno, statement.end_lineno + 1)
    if any(p and op.place and p.file == op.place.file and p.line in span for p in savers):
        raise CannotPatch("the statement saves the tensor that it writes")
    if is_in_loop and any(getattr(finding, "cause", None) is Cause.LEAF for finding in findings):
        raise CannotPatch("the leaf would be copied in each turn of a loop")


def _is_only(name: str | None, holders: Any) -> bool:
    """Whether the write is seen through a local variable `name`, and in no other way."""
    if not all(variable.instruction for variable in holders):
        return False
    code = holders[0].instruction[0] if holders else None
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
    return name not in parameters and all(
        (v.name, v.depth, v.is_tensor) == (name, 0, True) for v in holders
    )


def _has_plain_twin(lines: Lines, op: OpRecord) -> bool:
    """Source has no `like(...)`, so the twin must give the same dtype by itself."""
    analysis = lines.analysis_of[op]
    is_certain = analysis.shape_specialized or len(op.operands) == 1
    return op.has_twin and (is_certain or not lines.once(_mixes_dtypes, analysis))


def _mixes_dtypes(lines: Lines, analysis: Analysis) -> bool:
    model = analysis.model
    tensors = [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
    return (
        len({tensor.dtype for tensor in tensors}) > 1
        or any(op.name in _CASTS or "dtype" in op.node.kwargs for op in analysis.trace.ops)
        or any("autocast" in node.name for node in analysis.trace.graph.nodes)
    )


def _without_write(source: Source, node: Any, op: OpRecord) -> list[Edit]:
    if isinstance(node, ast.AugAssign):
        if any(isinstance(part, ast.Call) for part in ast.walk(node.target)):
            raise CannotPatch("the assignment's target would be evaluated twice")
        between = source.text[source.end(node.target) : source.start(node.value)]
        symbol = between.partition("=")[0].strip(" \t\\\r\n)")
        start = source.end(node.target) + between.index(symbol)
        swap = Edit(
            source.file, start, start + len(symbol) + 1, f"= {source.segment(node.target)} {symbol}"
        )
        probe = ast.unparse(ast.BinOp(ast.Name("_"), node.op, node.value))
        needs_brackets = probe != f"_ {symbol} {ast.unparse(node.value)}" and "(" not in between
        return [swap, *(source.around(node.value, "(", ")") if needs_brackets else ())]
    flag = syntax.arguments_of(op, node).get("inplace")
    if isinstance(flag, ast.expr):
        return [source.replace(flag, "False")]
    return [syntax.renamed(source, node, op.name.removesuffix("_"))]
