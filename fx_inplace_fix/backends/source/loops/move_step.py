"""Moves a write, such as an optimizer's step, below the backward pass that needs the old values.

    d_loss.backward(retain_graph=True)          d_loss.backward(retain_graph=True)
    opt_d.step()                          ->    g_loss.backward(inputs=list(generator.parameters()))
    g_loss.backward()                           opt_d.step()

The result is that of the original order with gradients at the old weights, provided that:

1. No statement that the write moves past uses what it writes, or can skip it by `continue`.
   One that only follows up on it, such as a scheduler's step, moves along.
2. The step reads the same gradients as before. So the pass is restricted to the other weights.
3. The gradient that this restriction leaves out was never used. If that is not plain from a
   `zero_grad`, the edit is unsafe.

A helper that clears the gradients, runs backward and steps moves whole, and needs no `inputs=`.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence

from ....ir.loop import LoopEvidence, Role, Tensors
from ..fixes import CannotPatch, Edit, Fix
from ..source import Sources
from .frame import Frame
from .layout import Compound, Piece, insertion_below, removal
from .restrict import is_cleared_unused, restriction
from .statements import (
    block_of,
    contains,
    dotted,
    method_calls,
    names_bound,
    names_read,
    overlapping,
    quoted,
    span_of,
)
from .steps import check_repeatable, is_only_loss, is_whole_update, reads_gradients

_JUMPS = ast.Return, ast.Continue, ast.Break, ast.Yield, ast.YieldFrom


def move_step(loop: LoopEvidence, others: Sequence[LoopEvidence], sources: Sources) -> Fix:
    """Moves the writes of `loop`. Those of `others` that share a write get the same fix."""
    frames = [Frame(each, sources) for each in _sharing_writes(loop, others)]
    move = _Move(frames)
    for statement in move.span:
        move.pass_over(statement)
    return move.fix()


def _sharing_writes(loop: LoopEvidence, others: Sequence[LoopEvidence]) -> list[LoopEvidence]:
    """One step can spoil several backward passes, and must then move below the last of them."""
    group = {loop.backward: loop}
    for _ in others:
        writes = {stack for member in group.values() for stack in member.writes}
        group |= {other.backward: other for other in others if writes & set(other.writes)}
    if len({member.backward[: member.depth] for member in group.values()}) > 1:
        raise CannotPatch("backward passes in several functions need the old values")
    return sorted(group.values(), key=lambda member: member.backward[member.depth].line)


class _Move:
    """Goes through the statements from the first write to the last backward pass.

    Each either stays, or joins the `pieces` that move to the end.
    """

    def __init__(self, frames: list[Frame]) -> None:
        self.frames, self.frame = frames, frames[-1]
        self.writes = [write for frame in frames for write in frame.writes]
        if not self.writes:
            raise CannotPatch("the write has no line in your own code")
        backwards = [frame.backward for frame in frames]
        self.span = span_of(self.frame.source, [*self.writes, *backwards])
        if contains(self.span[0], backwards) or contains(self.span[-1], self.writes):
            raise CannotPatch("the step is not a statement of its own ahead of the backward pass")
        self.pieces: list[Piece] = []
        self.used: Tensors = frozenset()
        """The tensors that the moved statements may read or write."""
        self.stepped: Tensors = frozenset()
        """The weights whose gradients they read."""
        self.restrictions: list[tuple[Edit, str]] = []
        self.dropped: list[ast.stmt] = []
        self.caveats: list[str] = []
        """The ways in which the edit may change what is learned."""

    def pass_over(self, statement: ast.stmt) -> None:
        """Decides whether the next statement stays or moves."""
        if any(isinstance(node, _JUMPS) for node in ast.walk(statement)):
            raise CannotPatch(f"the step cannot move past {quoted(statement)}, which may skip it")
        for frame in self.frames:
            if contains(statement, [frame.backward]):
                self._restrict(frame)
        if contains(statement, self.writes):
            self._move_write(statement)
        elif self._is_extra_update(statement):
            self.dropped.append(statement)
            self.caveats.append("The scaler then updates once in each iteration.")
        elif self._depends_on_pieces(statement):
            self._move_along(statement)

    def fix(self) -> Fix:
        """The edits, once every statement has been passed over."""
        source = self.frame.source
        edits = [removal(source, piece.statement) for piece in self.pieces]
        edits += [removal(source, statement) for statement in self.dropped]
        edits += [edit for edit, _ in self.restrictions]
        edits.append(insertion_below(source, self.span[-1], self.pieces))
        moved = " and ".join(dict.fromkeys(map(quoted, self.writes)))
        description = f"Move {moved} below the backward pass"
        if self.restrictions:
            trained = " and ".join(names for _, names in self.restrictions)
            description += f", and restrict that pass to {trained}"
        description = " ".join([f"{description}.", *dict.fromkeys(self.caveats)])
        return Fix(description, tuple(edits), is_safe=not self.caveats)

    def _move_write(self, statement: ast.stmt) -> None:
        for piece in self._split(statement, ()):
            self.pieces.append(piece)
            held = self.frame.held_by(*piece.parts())
            self.used |= held
            if self.frame.runs_backward(piece.statement):
                self.caveats.append("The backward passes then run in another order.")
            elif reads_gradients(self.frames, piece.statement) and is_only_loss(
                self.frame, self.span[0]
            ):
                self.caveats.append("The step then follows the gradient of this iteration.")
            elif reads_gradients(self.frames, piece.statement):
                self.stepped |= held
        for frame in self.frames:
            if contains(statement, frame.writes) and not frame.loop.written & self.used:
                raise CannotPatch(f"it is not plain what {quoted(statement)} writes")

    def _is_extra_update(self, statement: ast.stmt) -> bool:
        """Whether it updates a scaler that the other backward pass uses, and updates later."""
        scalers = self._scalers_in(statement, "update") & self._moved_scalers("step")
        block = block_of(self.frame.source, self.span[-1])
        later = block[block.index(self.span[-1]) + 1 :]
        updates = [inner for inner in later if isinstance(inner, ast.Expr)]
        is_repeated = any(scalers & self._scalers_in(inner, "update") for inner in updates)
        return isinstance(statement, ast.Expr) and is_repeated

    def _split(self, statement: ast.stmt, headers: tuple[Compound, ...]) -> list[Piece]:
        """The statement whole, or, if it also runs a backward pass, the part from the write on."""
        if not self.frame.runs_backward(statement) or is_whole_update(self.frames, statement):
            return [Piece(statement, headers)]
        if not isinstance(statement, Compound) or getattr(statement, "orelse", None):
            raise CannotPatch(f"{quoted(statement)} runs a backward pass as well as the step")
        first = next(i for i, inner in enumerate(statement.body) if contains(inner, self.writes))
        staying, (write, *rest) = statement.body[:first], statement.body[first:]
        if any(map(self.frame.runs_backward, rest)) or self._depends_on_pieces(statement):
            raise CannotPatch(f"{quoted(statement)} runs a backward pass after a step")
        check_repeatable(self.frame, statement, staying, [write, *rest])
        headers = (*headers, statement)
        return [*self._split(write, headers), *(Piece(inner, headers) for inner in rest)]

    def _depends_on_pieces(self, statement: ast.stmt) -> bool:
        parts = [part for piece in self.pieces for part in piece.parts()]
        read = {name for part in parts for name in names_read(part)}
        bound = {name for piece in self.pieces for name in names_bound(piece.statement)}
        if overlapping(names_read(statement), bound):
            return True
        if overlapping(names_bound(statement), read | bound):
            return True
        if self._scalers_in(statement, "update") & self._moved_scalers("step"):
            return True
        if self._scalers_in(statement, "scale") & self._moved_scalers("update"):
            return True
        is_zero_grad = isinstance(statement, ast.Expr) and any(method_calls(statement, "zero_grad"))
        return bool(self.frame.held_by(statement) & (self.stepped if is_zero_grad else self.used))

    def _scalers_in(self, node: ast.AST, method: str) -> set[str | None]:
        receivers = (receiver for _, receiver in method_calls(node, method))
        return {dotted(each) for each in receivers if self.frame.role_of(each) is Role.SCALER}

    def _moved_scalers(self, method: str) -> set[str | None]:
        return {name for piece in self.pieces for name in self._scalers_in(piece.statement, method)}

    def _move_along(self, statement: ast.stmt) -> None:
        held = self.frame.held_by(statement)
        trained = frozenset().union(*(frame.loop.reached for frame in self.frames)) - self.stepped
        if self.frame.runs_backward(statement) or held & trained:
            raise CannotPatch(f"the step cannot move past {quoted(statement)}, which depends on it")
        self.pieces.append(Piece(statement))
        self.used |= held

    def _restrict(self, frame: Frame) -> None:
        stepped = self.stepped & frame.loop.reached
        if stepped:
            if not is_cleared_unused(frame, stepped):
                self.caveats.append(
                    "Its gradient then no longer reaches the stepped weights, where no `zero_grad` "
                    "was seen to clear it unused."
                )
            self.restrictions.append(restriction(frame.innermost(), self.stepped))
