"""Runs a stale forward pass again, so that backward goes through the present weights.

    score = critic(fake)                        score = critic(fake)
    loss_d(score).backward(retain_graph=True)   loss_d(score).backward(retain_graph=True)
    opt_d.step()                           ->   opt_d.step()
                                                score = critic(fake)
    loss_g(score).backward()                    loss_g(score).backward()

The statements to repeat are those that the stale variables were computed by. One whose first result
nothing else reads is moved instead.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Sequence

from ....ir.loop import LoopEvidence, Remedy, Role, Variable
from ..fixes import CannotPatch, Edit, Fix
from ..source import Sources
from .detach import outermost_loop_keeping
from .frame import Frame
from .layout import Piece, insertion_above, insertion_below, removal
from .statements import (
    block_of,
    contains,
    dotted,
    loops_around,
    names_bound,
    names_read,
    overlapping,
    quoted,
    span_of,
)


def recompute_after_step(loop: LoopEvidence, sources: Sources) -> Fix:
    """Repeats the forward pass between the step and the backward pass."""
    frame = Frame(loop, sources)
    span = span_of(frame.source, [*frame.writes, frame.backward])
    steps = [i for i, statement in enumerate(span) if contains(statement, frame.writes)]
    if not steps or span[steps[-1]] is span[-1]:
        raise CannotPatch("there is no place between the two to run the forward pass again")
    step, after = span[steps[-1]], span[steps[-1] + 1 :]
    if not _means_new_weights(frame, after):
        raise CannotPatch(
            "the loop does not show whether this loss is meant for the weights before the step, "
            "or is to be recomputed after it"
        )
    needed: set[str] = set()
    for statement in reversed(after):
        if isinstance(statement, ast.Assign):
            needed -= names_bound(statement)
        needed |= _chosen(frame, names_read(statement), _is_stale)
    block = block_of(frame.source, step)
    before = _pieces_of(block[: block.index(step) + 1])
    chain = _computing(frame, needed, before, _is_stale)
    edits = [*_removals(frame, chain, before), insertion_below(frame.source, step, chain)]
    return Fix(
        f"Compute {_listed(needed)} after {quoted(frame.writes[-1])}. The loss and its gradient "
        "are then those at the new weights.",
        tuple(edits),
        is_safe=False,
    )


def recompute_in_loop(loop: LoopEvidence, sources: Sources) -> Fix:
    """Moves a forward pass from ahead of the loop to the start of each iteration."""
    frame = Frame(loop, sources)
    if any(carrier.remedy is not Remedy.RECOMPUTE for carrier in loop.carriers):
        raise CannotPatch("some of the carried tensors need detaching, and others recomputing")
    needed = [carrier.expression for carrier in loop.carriers]
    outer = outermost_loop_keeping(frame, needed)
    block = block_of(frame.source, outer)
    position = block.index(outer)
    chain = _computing(frame, set(needed), _pieces_of(block[: position + 1]), _has_graph)
    inner = loops_around(frame.source, frame.backward)[0]
    edits = [insertion_above(frame.source, inner.body[0], chain)]
    if inner is outer:
        header = inner.iter if isinstance(inner, ast.For) else inner.test
        others = [*block[:position], ast.Expr(header), *block[position + 1 :]]
        edits += _removals(frame, chain, _pieces_of(others))
    description = f"Compute {_listed(needed)} in each iteration"
    if dropped := frame.without_retain_graph():
        description += ", and drop `retain_graph=True`"
    return Fix(f"{description}. It then follows the weights.", (*edits, *dropped), is_safe=False)


def _means_new_weights(frame: Frame, after_step: list[ast.stmt]) -> bool:
    """Whether the step has to come first: the loss trains its weights again, or calls them anew."""
    calls = (n.func for each in after_step for n in ast.walk(each) if isinstance(n, ast.Call))
    models = [function for function in calls if frame.role_of(function) is Role.MODULE]
    return frame.trains_only_written() or bool(frame.held_by(*models) & frame.loop.written)


def _is_stale(variable: Variable) -> bool:
    return variable.is_stale


def _has_graph(variable: Variable) -> bool:
    return variable.has_graph


def _chosen(frame: Frame, names: Iterable[str], test: Callable[[Variable], bool]) -> set[str]:
    """The variables behind `names` that pass `test`: `score` for `score.mean`, or `self.score`."""
    chosen = set()
    for name in names:
        parts = name.partition("[")[0].split(".")
        owner = ".".join(parts[:2]) if parts[0] == "self" else parts[0]
        variable = frame.loop.variables.get(owner)
        # A model may keep its last output, and is not computed from it for that.
        if variable and test(variable) and not variable.trains & frame.loop.parameters:
            chosen.add(owner)
    return chosen


def _pieces_of(block: Sequence[ast.stmt], headers: tuple[ast.With, ...] = ()) -> list[Piece]:
    """The statements of a block. Those under a `with`, such as autocast, are taken singly."""
    pieces = []
    for statement in block:
        if isinstance(statement, ast.With):
            pieces += _pieces_of(statement.body, (*headers, statement))
        else:
            pieces.append(Piece(statement, headers))
    return pieces


def _computing(
    frame: Frame, needed: set[str], before: list[Piece], test: Callable[[Variable], bool]
) -> list[Piece]:
    """The assignments among `before` that compute `needed` anew when they run after the last."""
    if not needed:
        raise CannotPatch("no variable here holds the result of the stale forward pass")
    chain: list[Piece] = []
    rebound: set[str] = set()  # What the statements that are not repeated have assigned since.
    for piece in reversed(before):
        statement, bound = piece.statement, names_bound(piece.statement)
        if not overlapping(needed, bound | _changed_by_method(statement)):
            rebound |= bound
            continue
        read = names_read(statement)
        if not _is_plain_assignment(statement) or frame.runs_backward(statement):
            raise CannotPatch(f"{quoted(statement)} cannot simply be run again")
        if changed := overlapping(read | bound, rebound):
            raise CannotPatch(f"`{min(changed)}` changes after {quoted(statement)}")
        chain.insert(0, piece)
        # `x = net(x)` overwrites its own input, which has to be made again as well.
        overwritten = overlapping(bound, read)
        needed = (needed - bound) | overwritten | _chosen(frame, read, test)
    if needed:
        raise CannotPatch(f"`{min(needed)}` is not computed in the same block")
    return chain


def _is_plain_assignment(statement: ast.stmt) -> bool:
    stores = (n for n in ast.walk(statement) if isinstance(getattr(n, "ctx", None), ast.Store))
    is_assignment = isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign)
    return is_assignment and not any(isinstance(node, ast.Subscript) for node in stores)


def _changed_by_method(statement: ast.stmt) -> set[str]:
    """The objects that calls such as `scores.append(s)` or `score.mul_(2)` may change."""
    changed = set()
    for node in ast.walk(statement):
        match node:
            case ast.Expr(ast.Call(ast.Attribute(value=receiver, attr=method))):
                if method not in ("backward", "retain_grad") and (name := dotted(receiver)):
                    changed.add(name)
    return changed - {"self"}


def _removals(frame: Frame, chain: list[Piece], around: list[Piece]) -> list[Edit]:
    """Takes out those statements of `chain` whose results the others `around` them do not read."""
    read: set[str] = set()
    removed: list[ast.stmt] = []
    for piece in reversed(around):
        is_unread = piece in chain and not overlapping(names_bound(piece.statement), read)
        if is_unread and len(set(block_of(frame.source, piece.statement)) - set(removed)) > 1:
            removed.append(piece.statement)
        else:
            read |= names_read(piece.statement)
    return [removal(frame.source, statement) for statement in removed]


def _listed(names: Iterable[str]) -> str:
    return " and ".join(f"`{name}`" for name in sorted(names))
