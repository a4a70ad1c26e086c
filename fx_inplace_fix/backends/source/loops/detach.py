"""Detaches the tensors that carry an old graph, and drops the `retain_graph=True` that kept it.

    out, state = lstm(x, state)                 out, state = lstm(x, state)
    loss(out).backward(retain_graph=True)  ->   loss(out).backward()
    opt.step()                                  opt.step()
                                                state = tuple(t.detach() for t in state)

State is detached after the backward pass, and not ahead of the forward pass, because there it is
sure to be a tensor: before the first iteration it is often None or 0.
"""

from __future__ import annotations

import ast

from ....ir.loop import Carrier, LoopEvidence, Remedy
from ..fixes import CannotPatch, Edit, Fix
from ..source import Sources
from .frame import Frame
from .statements import block_of, loops_around, names_bound, names_read, overlapping

_ITEMS = "t", "part", "group"  # The variables of nested comprehensions, innermost first.


def detach(loop: LoopEvidence, sources: Sources) -> Fix:
    """Detaches each of the loop's carriers, at the place that its remedy says."""
    frame = Frame(loop, sources)
    edits = [_detaching(frame, carrier) for carrier in loop.carriers]
    names = " and ".join(f"`{carrier.expression}`" for carrier in loop.carriers)
    is_state = loop.carriers[0].remedy is Remedy.DETACH_AFTER_BACKWARD
    description = f"Detach {names} {'after each backward pass' if is_state else 'before the loop'}"
    if dropped := frame.without_retain_graph():
        description += ", and drop `retain_graph=True`"
    return Fix(f"{description}. Gradients then stop there.", (*edits, *dropped), is_safe=False)


def outermost_loop_keeping(frame: Frame, names: list[str]) -> ast.stmt:
    """The outermost loop around the backward pass in which `names` are never assigned."""
    loops = loops_around(frame.source, frame.backward)
    keeping = [loop for loop in loops if not overlapping(names, names_bound(loop))]
    if not keeping:
        raise CannotPatch(f"`{names[0]}` is not made ahead of a loop in this function")
    return keeping[-1]


def _detaching(frame: Frame, carrier: Carrier) -> Edit:
    name = carrier.expression
    statement = f"{name} = {_detached(name, carrier.nesting)}"
    if carrier.remedy is Remedy.DETACH_BEFORE_LOOP:
        return frame.source.before_statement(outermost_loop_keeping(frame, [name]), statement)
    return frame.source.after_statement(_end_of_step(frame, name), statement)


def _detached(expression: str, nesting: tuple[str, ...]) -> str:
    if not nesting:
        return f"{expression}.detach()"
    item = _ITEMS[len(nesting) - 1]
    items = f"{_detached(item, nesting[1:])} for {item} in {expression}"
    return f"[{items}]" if nesting[0] == "list" else f"tuple({items})"


def _end_of_step(frame: Frame, name: str) -> ast.stmt:
    """The last backward pass of the iteration, or the calls such as `opt.step()` that follow it."""
    block = block_of(frame.source, frame.backward)
    position = max(i for i, statement in enumerate(block) if frame.runs_backward(statement))
    if isinstance(block[position], ast.Return):
        raise CannotPatch("the function returns straight from the backward pass")
    while position + 1 < len(block) and _is_plain_step(block[position + 1], name):
        position += 1
    return block[position]


def _is_plain_step(statement: ast.stmt, name: str) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(attr=method))):
            is_step = method in ("step", "zero_grad", "update", "unscale_", "clip_grad_norm_")
            return is_step and name not in names_read(statement)
    return False
