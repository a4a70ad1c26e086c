"""Turns one planned repair into edits."""

from __future__ import annotations

import ast
from contextlib import suppress
from itertools import accumulate
from typing import Any

from ...ir.plan import (
    ComputeThenCopy,
    CopyOperand,
    CopyResult,
    OutOfPlace,
    Repair,
    SeparateViews,
    WriteViaCopy,
)
from ...ir.trace import OpRecord
from . import syntax
from .copies import copy_operand, copy_result
from .lines import Lines
from .out_of_place import out_of_place
from .source import CannotPatch, Edit


def edits_for(lines: Lines, repair: Repair) -> list[Edit]:
    match repair:
        case OutOfPlace(op, _):
            return out_of_place(lines, op)
        case CopyOperand(op, value):
            return copy_operand(lines, op, value)
        case CopyResult(value):
            return copy_result(lines, value)
        case WriteViaCopy(op, _):
            return copy_result(lines, op.results[0])
        case SeparateViews(op):
            return _separate_views(lines, op)
        case ComputeThenCopy(op):
            return _compute_then_copy(lines, op)


def _separate_views(lines: Lines, op: OpRecord) -> list[Edit]:
    if op.place and op.place.inside and op.place.inside.function == "__iter__":
        raise CannotPatch("iterating gives pieces that refuse writes: index with `range(len(...))`")
    source, node = lines.sources.at(op.place)
    if isinstance(node, ast.Call) and syntax.is_own_call(op, node):
        given = [a for a in syntax.arguments_of(op, node).values() if isinstance(a, ast.expr)]
        if op.name == "unbind" and isinstance(given[0], ast.Name):
            name, dim = given[0].id, source.segment(given[1]) if given[1:] else "0"
            i = "i" if "i" not in (name, dim) else "index"
            text = f"tuple({name}.select({dim}, {i}) for {i} in range({name}.size({dim})))"
            return [source.replace(node, text)]
        sizes = node.args[op.node.op != "call_method" :][:1]
        if op.name == "split" and sizes:
            with suppress(ValueError, TypeError):
                ends = list(accumulate(ast.literal_eval(sizes[0])))[:-1]
                return [
                    syntax.renamed(source, node, "tensor_split"),
                    source.replace(sizes[0], str(ends)),
                ]
    raise CannotPatch(
        "the pieces need `narrow` or `select`, with sizes that the source does not give"
    )


def _compute_then_copy(lines: Lines, op: OpRecord) -> list[Edit]:
    source, node = lines.sources.at(op.place)
    if not (isinstance(node, ast.Call) and syntax.is_own_call(op, node)):
        raise CannotPatch(syntax.INSIDE_TORCH)
    ordered = sorted([*node.args, *node.keywords], key=source.start)
    out: Any = ordered[-1]
    if (
        getattr(out, "arg", None) != "out"
        or not lines.analysis_of[op].shape_specialized
        or op.resizes_out
    ):
        raise CannotPatch("`out=` may be resized here, which `copy_` would not do")
    before = source.text[: source.start(out)].rstrip()
    removal = Edit(source.file, len(before) - before.endswith(","), source.end(out), "")
    return [*source.around(node, f"{source.segment(out.value)}.copy_(", ")"), removal]
