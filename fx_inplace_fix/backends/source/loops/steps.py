"""What kind of step a statement is, which decides how it can be moved."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from ....ir.loop import Role, Stack
from ....ir.site import Place
from ..fixes import CannotPatch
from .frame import Frame
from .layout import Compound, header_of
from .statements import (
    block_of,
    contains,
    dotted,
    enclosing,
    method_calls,
    names_bound,
    names_read,
    overlapping,
    quoted,
    statement_at,
)

# Calls that give the same result when a header is run again.
_REPEATABLE = frozenset({"zip", "enumerate", "len", "reversed", "torch.no_grad"})


def reads_gradients(frames: Sequence[Frame], statement: ast.stmt) -> bool:
    """Whether the write in `statement` is a descent step, unlike clipping or a moving average."""
    code = [statement]
    for helpers in _helpers_of(frames, statement):
        code += [inner for place in helpers for inner in _body_around(frames[0], place)]
    nodes = (node for part in code for node in ast.walk(part))
    return any(getattr(node, "attr", "") in ("step", "grad") for node in nodes)


def is_only_loss(frame: Frame, step: ast.stmt) -> bool:
    """Whether the loop has one backward pass and one `step`, and only their order is wrong."""
    steps = method_calls(frame.source.parents[step], "step")
    optimizers = [each for _, each in steps if frame.role_of(each) is Role.OPTIMIZER]
    return len(frame.loop.passes) == len(optimizers) == 1 and frame.trains_only_written()


def is_whole_update(frames: Sequence[Frame], statement: ast.stmt) -> bool:
    """Whether it calls a helper that trains one network from scratch, whatever has run before."""
    frame = frames[-1]
    if not isinstance(statement, ast.Expr | ast.Assign):
        return False
    for helpers in _helpers_of(frames, statement):
        body = _body_around(frame, helpers[-1]) if helpers else []
        first = next((s for s in body if any(method_calls(s, "zero_grad", "backward"))), None)
        if not isinstance(first, ast.Expr) or not any(method_calls(first, "zero_grad")):
            return False
    # It will run after the other network's step, so it must not depend on that network.
    behind = [frame.variable(name).behind for name in names_read(statement)]
    needed = frame.held_by(statement).union(*behind)
    return not any(needed & (each.loop.reached - each.loop.written) for each in frames)


def check_repeatable(
    frame: Frame, compound: Compound, staying: list[ast.stmt], moving: list[ast.stmt]
) -> None:
    """Raises unless a second copy of the header does for `moving` what the first one did."""
    header = header_of(compound)
    calls = [node for part in header for node in ast.walk(part) if isinstance(node, ast.Call)]
    read = {name for part in header for name in names_read(part)} - _REPEATABLE
    bound = {name for inner in compound.body for name in names_bound(inner)}
    conditions = [
        not overlapping(read, bound),
        all(dotted(call.func) in _REPEATABLE for call in calls),
    ]
    if isinstance(compound, ast.For):
        # The loop is cut in two, so its iterations must not depend on each other.
        moved = {name for inner in moving for name in names_read(inner)}
        shared = {name for inner in compound.body for name in names_read(inner)}
        shared -= overlapping(shared, names_bound(compound.target) | bound)
        stepped = frame.held_by(*header) & frame.loop.reached
        conditions += [
            all(frame.variable(name).role is Role.SEQUENCE for name in read),
            not any(frame.variable(name).holds & stepped for name in shared),
            not any(overlapping(moved, names_bound(inner)) for inner in staying),
        ]
    if not all(conditions):
        raise CannotPatch(f"the step cannot be taken out of {quoted(compound)}")


def _helpers_of(frames: Sequence[Frame], statement: ast.stmt) -> Iterator[Stack]:
    """For each write that `statement` leads to, the lines of the user's functions in between."""
    for frame in frames:
        depth = frame.loop.depth
        for stack in (stack for stack in frame.loop.writes if len(stack) > depth):
            if contains(statement, [statement_at(frame.sources[stack[depth].file], stack[depth])]):
                yield stack[depth + 1 :]


def _body_around(frame: Frame, place: Place) -> list[ast.stmt]:
    """The body of the function that has `place` in it."""
    source = frame.sources[place.file]
    return block_of(source, enclosing(source, statement_at(source, place))[-1])
