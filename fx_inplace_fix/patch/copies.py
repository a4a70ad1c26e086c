"""Edits that add a `.clone()`, and leave the write as it is."""

from __future__ import annotations

import ast
from typing import Any

from ..effects.facts import Alias
from ..trace.records import Step, Value
from . import syntax
from .lines import Lines
from .source import CannotPatch, Edit, Source


def copy_operand(lines: Lines, step: Step, value: Value) -> list[Edit]:
    source, node = lines.sources.at(step.place)
    found = [e for e, v in syntax.operands_by_expression(step, node) if v is value]
    found = found[1:] if value in step.writes else found
    if not found or any(isinstance(getattr(e, "ctx", None), ast.Store) for e in found):
        raise CannotPatch("the saved tensor has no expression of its own")
    for expression in found:
        lines.once(_check_only_read, step.place, expression)
    return [edit for expression in found for edit in syntax.cloned(source, expression)]


def _check_only_read(lines: Lines, place: Any, expression: Any) -> None:
    node = lines.sources.at(place)[1]
    for step in lines.at_place[place]:
        pairs = syntax.operands_by_expression(step, node)
        for position, (candidate, value) in enumerate(pairs):
            is_target = value in step.writes and all(v is not value for _, v in pairs[:position])
            passes_on = any(value in r.sources and r.alias is not Alias.SAME for r in step.results)
            if candidate is expression and (is_target or passes_on):
                raise CannotPatch("another call from this line writes that operand, or returns it")


def copy_result(lines: Lines, value: Value) -> list[Edit]:
    step = value.step
    if step is None:
        raise CannotPatch("a copy of the argument would also hide the write from other callers")
    source, node = lines.sources.at(step.place)
    if step.passage is not None:
        if step.passage.output is not value:
            raise CannotPatch("the tensor never leaves the torch container that makes it")
    elif not syntax.is_own_call(step, node):
        raise CannotPatch(syntax.INSIDE_TORCH)
    lines.once(_check_fresh, step.place)
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        return [source.after_statement(node, f"{node.target.id} = {node.target.id}.clone()")]
    if isinstance(node, ast.expr) and (value.node is step.node or step.passage):
        return syntax.cloned(source, node)
    return _copy_unpacked(source, node, value)


def _check_fresh(lines: Lines, place: Any) -> None:
    """No call from this line may return memory that other code still reads or writes."""
    for step in lines.at_place[place]:
        outputs = [step.passage.output] if step.passage else step.results
        for value in (v for v in outputs if v is not None and v.step is step and v.sources):
            is_flag = value.leaf and not step.writes
            if not is_flag and not (step.writes and lines.holders(step) == []):
                raise CannotPatch("a call from this line returns a tensor that other code holds")


def _copy_unpacked(source: Source, node: Any, value: Value) -> list[Edit]:
    """`out, weights = attention(...)` gains a `weights = weights.clone()`."""
    statement = source.parents[node]
    assert value.node is not None and value.step is not None
    whole, position = value.node.args[:2]
    if (
        isinstance(statement, ast.Assign)
        and whole is value.step.node
        and len(statement.targets) == 1
    ):
        names = getattr(statement.targets[0], "elts", [])
        is_plain = names and not any(isinstance(name, ast.Starred) for name in names)
        if is_plain and isinstance(name := names[position], ast.Name):  # type: ignore[index]
            return [source.after_statement(statement, f"{name.id} = {name.id}.clone()")]
    raise CannotPatch("the saved tensor is one of several results, and has no name of its own here")
