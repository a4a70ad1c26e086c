"""Turns one planned repair into the edits that make it."""

from __future__ import annotations

import ast

from ...ir.plan import (
    ComputeThenCopy,
    CopyBeforeWrite,
    CopyOperand,
    CopyResult,
    OutOfPlace,
    Repair,
    SeparateViews,
    WriteViaCopy,
)
from ...ir.site import Place
from . import syntax
from .copies import copy_operand, copy_result, write_via_copy
from .fixes import CannotPatch, Edit
from .lines import Lines
from .out_of_place import out_of_place
from .pieces import separate_views
from .proposals import Proposal, propose
from .rebinding import copy_before


def proposal_for(lines: Lines, repair: Repair) -> Proposal:
    """Raises `CannotPatch` if the source has no place for `repair`."""
    match repair:
        case OutOfPlace(op, _):
            return out_of_place(lines, op)
        case CopyOperand(op, value):
            return copy_operand(lines, op, value)
        case CopyResult(value):
            return copy_result(lines, value)
        case CopyBeforeWrite(op, target, after):
            return copy_before(lines, op, target, after)
        case WriteViaCopy(op, _):
            return write_via_copy(lines, op)
        case SeparateViews(op):
            return separate_views(lines, op)
        case ComputeThenCopy(op):
            return lines.once(_compute_then_copy, op.place)


def _compute_then_copy(lines: Lines, place: Place | None) -> Proposal:
    """`y.copy_(torch.exp(x))` for `torch.exp(x, out=y)`."""
    source, node = lines.sources.at(place)
    ops = lines.at_place[place]
    if not (isinstance(node, ast.Call) and syntax.is_own_call(ops[0], node)):
        raise CannotPatch(syntax.INSIDE_TORCH)
    arguments: list[ast.expr | ast.keyword] = [*node.args, *node.keywords]
    out = max(arguments, key=source.start)
    if not (isinstance(out, ast.keyword) and out.arg == "out"):
        raise CannotPatch("`out=` is not the call's last argument")
    if any(op.out is None for op in ops) or lines.program.kinds_of(source, out.value):
        raise CannotPatch("`out=` does not always get a tensor")
    if any(op.resizes_out or not lines.trace_of[op].trace.shape_specialized for op in ops):
        raise CannotPatch("`out=` may be resized here, which `copy_` would not do")
    before = source.text[: source.start(out)].rstrip()
    removal = Edit(source.file, len(before) - before.endswith(","), source.end(out), "")
    edits = [*source.around(node, f"{source.segment(out.value)}.copy_(", ")"), removal]
    return propose(f"Compute the result, then copy it into {syntax.quoted(out.value)}.", edits)
