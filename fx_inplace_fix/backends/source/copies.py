"""Edits that add a `.clone()`, and leave the write as it is."""

from __future__ import annotations

import ast
from typing import Any

from ...effects.facts import Alias
from ...ir.trace import OpRecord, Value
from . import syntax
from .lines import Lines
from .source import CannotPatch, Edit, Source


def copy_operand(lines: Lines, op: OpRecord, value: Value) -> list[Edit]:
    source, node = lines.sources.at(op.place)
    found = [e for e, v in syntax.operands_by_expression(op, node) if v is value]
    found = found[1:] if value in op.writes else found
    if not found or any(isinstance(getattr(e, "ctx", None), ast.Store) for e in found):
        raise CannotPatch("the saved tensor has no expression of its own")
    for expression in found:
        lines.once(_check_only_read, op.place, expression)
    return [edit for expression in found for edit in syntax.cloned(source, expression)]


def _check_only_read(lines: Lines, place: Any, expression: Any) -> None:
    node = lines.sources.at(place)[1]
    for op in lines.at_place[place]:
        pairs = syntax.operands_by_expression(op, node)
        for position, (candidate, value) in enumerate(pairs):
            is_target = value in op.writes and all(v is not value for _, v in pairs[:position])
            passes_on = any(value in r.sources and r.alias is not Alias.SAME for r in op.results)
            if candidate is expression and (is_target or passes_on):
                raise CannotPatch("another call from this line writes that operand, or returns it")


def copy_result(lines: Lines, value: Value) -> list[Edit]:
    op = value.op
    if op is None:
        raise CannotPatch("a copy of the argument would also hide the write from other callers")
    source, node = lines.sources.at(op.place)
    if op.passage is not None:
        if op.passage.output is not value:
            raise CannotPatch("the tensor never leaves the torch container that makes it")
    elif not syntax.is_own_call(op, node):
        raise CannotPatch(syntax.INSIDE_TORCH)
    lines.once(_check_fresh, op.place)
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        return [source.after_statement(node, f"{node.target.id} = {node.target.id}.clone()")]
    if isinstance(node, ast.expr) and (value.node is op.node or op.passage):
        return syntax.cloned(source, node)
    return _copy_unpacked(source, node, value)


def _check_fresh(lines: Lines, place: Any) -> None:
    """No call from this line may return memory that other code still reads or writes."""
    for op in lines.at_place[place]:
        outputs = [op.passage.output] if op.passage else op.results
        for value in (v for v in outputs if v is not None and v.op is op and v.sources):
            is_flag = value.leaf and not op.writes
            if not is_flag and not (op.writes and lines.holders(op) == []):
                raise CannotPatch("a call from this line returns a tensor that other code holds")


def _copy_unpacked(source: Source, node: Any, value: Value) -> list[Edit]:
    """`out, weights = attention(...)` gains a `weights = weights.clone()`."""
    statement = source.parents[node]
    assert value.node is not None and value.op is not None
    whole, position = value.node.args[:2]
    if isinstance(statement, ast.Assign) and whole is value.op.node and len(statement.targets) == 1:
        names = getattr(statement.targets[0], "elts", [])
        is_plain = names and not any(isinstance(name, ast.Starred) for name in names)
        if is_plain and isinstance(name := names[position], ast.Name):  # type: ignore[index]
            return [source.after_statement(statement, f"{name.id} = {name.id}.clone()")]
    raise CannotPatch("the saved tensor is one of several results, and has no name of its own here")
