"""Decides why a saved tensor has changed, and makes the hazard with its evidence."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from ...ir.causes import LOOP_MISTAKES, Cause, Kind
from ...ir.hazard import Hazard
from ...ir.site import Owner, Place, owner_of, place_at, place_of
from .events import Save, Stack, Write
from .explanation import Explainer, Explanation
from .naming import Names, op_name
from .passes import RunningPass

_KINDS = {
    Cause.INPLACE_OP: Kind.OVERWRITTEN,
    Cause.STATE_UPDATE: Kind.NEXT_CALL,
    Cause.BACKWARD_WRITE: Kind.BACKWARD_WRITE,
}
# The writes that the loop could as well make after backward.
_MOVABLE = Cause.CALLER, Cause.DATA_WRITE


@dataclass(frozen=True)
class Finding:
    """A saved tensor that a backward pass has found changed."""

    save: Save
    is_noticed: bool
    """Whether PyTorch alone would raise."""


class Blame:
    """Makes the hazards of backward passes, with the tensors' names from `names`."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._explainer = Explainer()

    def hazards_of(
        self, findings: list[Finding], updates: set[Write], running: RunningPass | None
    ) -> dict[Save, Hazard]:
        """The hazard of each finding of one backward pass.

        Args:
            findings: What the pass has found.
            updates: The writes whose updated weights the same pass goes through.
            running: The pass, unless it began where it was not seen.
        """
        with self._names.indexed():
            hazards = {finding.save: _hazard_of(finding, self._names) for finding in findings}
        updated_at = {update.spot[0] for update in updates}
        for causes in (Cause.OPTIMIZER_STEP,), _MOVABLE:
            writes = {
                save: write
                for save, hazard in hazards.items()
                if hazard.cause in causes and (write := save.write) and _is_the_loops(write)
            }
            explanation = Explanation()
            if writes and running is not None:
                stacks = [write.stack for write in writes.values()]
                explanation = self._explainer.of_writes(running, stacks, _written_by(writes))
            for save, write in writes.items():
                # Where iterations are written out one by one, no call repeats. The sign of a
                # carried graph is then that the pass uses the weights from both sides of the step.
                is_unrolled = not explanation.is_in_loop and write.spot[0] in updated_at
                hazards[save] = _in_loop(hazards[save], save, explanation, is_unrolled)
        return hazards

    def second_backward(self, running: RunningPass) -> Hazard:
        """The hazard behind PyTorch's error for a second backward pass through one graph."""
        explanation = self._explainer.of_freed_graph(running)
        return Hazard(
            Kind.SECOND_BACKWARD,
            Cause.SECOND_BACKWARD,
            explanation.carried.name if explanation.carried else "the graph of an earlier pass",
            writer=None,
            written_at=explanation.stored_at,
            backward_at=explanation.backward_at,
            carried=explanation.carried,
            loop=explanation.loop,
            convertible=None,
        )


def _hazard_of(finding: Finding, names: Names) -> Hazard:
    save, write = finding.save, finding.save.write
    cause = _cause(save, names)
    kind = _KINDS.get(cause, Kind.OUTSIDE_WRITE)
    if kind is Kind.NEXT_CALL and _is_same_call(save):
        kind = Kind.OVERWRITTEN
    if cause in _KINDS and write is not None:
        convertible = names.convertible(write.within, write.stack, save)
    else:  # `outside_writes=True` guards only what a model saves.
        convertible = "model" if save.within else None
    return Hazard(
        kind if finding.is_noticed else Kind.UNSEEN_WRITE,
        cause,
        names.of_saved(save),
        op_name(write.function, write.within) if write else None,
        place_of(write.spot) if write else None,
        op_name(save.function, save.within),
        place_of(save.spot),
        layer=names.layer(write.within) if write else None,
        convertible=convertible,
    )


def _cause(save: Save, names: Names) -> Cause:
    """Why the tensor has changed, as far as its save and its write alone can tell."""
    write = save.write
    if write is None:
        return Cause.UNKNOWN_WRITER
    if write.cause is not None:
        return write.cause
    saver, writer = save.within, write.within
    if write.optimizer or (writer is None and not write.is_recorded and _is_weight(save, names)):
        return Cause.OPTIMIZER_STEP
    if not (save.is_write_seen or write.is_recorded):
        return Cause.DATA_WRITE
    if saver and writer and saver.root is writer.root:
        if _is_same_call(save):
            is_state = save.tensor is not None and names.of_state(save.tensor, saver) is not None
        else:
            is_state = not save.is_result
        return Cause.STATE_UPDATE if is_state else Cause.INPLACE_OP
    if not save.is_activation:
        return Cause.INPLACE_OP if write.is_recorded else Cause.CALLER
    is_loss = writer is None or next(writer.root.parameters(), None) is None
    return Cause.LOSS if saver and is_loss else Cause.INPLACE_OP


def _is_weight(save: Save, names: Names) -> bool:
    """A gradient penalty saves what backward has unpacked, which only shares a weight's memory."""
    return save.is_weight or (save.tensor is not None and names.is_weight(save.tensor))


def _is_the_loops(write: Write) -> bool:
    return write.optimizer is not None or write.within is None


def _written_by(writes: dict[Save, Write]) -> list[Tensor]:
    """The changed tensors, and the other weights of the same steps, which no op had to save."""
    optimizers = {write.optimizer() for write in writes.values() if write.optimizer}
    groups = [group for each in optimizers if each is not None for group in each.param_groups]
    changed = [save.tensor for save in writes if save.tensor is not None]
    return changed + [weight for group in groups for weight in group["params"]]


def _is_same_call(save: Save) -> bool:
    saver, writer = save.within, save.write.within if save.write else None
    return saver is not None and writer is not None and saver.number == writer.number


def _in_loop(hazard: Hazard, save: Save, explanation: Explanation, is_unrolled: bool) -> Hazard:
    """Adds what the training loop has to do with a write that is outside the model."""
    hazard = replace(hazard, backward_at=explanation.backward_at, loop=explanation.loop)
    if hazard.cause not in LOOP_MISTAKES:
        return hazard
    hazard = replace(hazard, forward_at=_users_line(save.stack))
    if explanation.is_carried or is_unrolled:
        return replace(hazard, cause=Cause.CARRIED_GRAPH, carried=explanation.carried)
    return hazard


def _users_line(stack: Stack) -> Place | None:
    own = (place_at(*step) for step in stack if owner_of(step[0].co_filename) is Owner.USER)
    return next(own, None)


def lines_of(hazard: Hazard) -> str:
    """What is added to PyTorch's message."""
    lines = [f"tensor  {hazard.tensor}"]
    if hazard.forward_at and hazard.forward_at != hazard.saved_at:
        lines.append(f"forward at {hazard.forward_at}")
    if hazard.saver:
        lines.append(f"saved   by {hazard.saver} at {hazard.saved_at or 'an unknown line'}")
    writer = f"by {hazard.writer} " if hazard.writer else ""
    if hazard.written_at or hazard.cause is not Cause.SECOND_BACKWARD:
        lines.append(f"written {writer}at {hazard.written_at or 'an unknown line'}")
    if hazard.written_at and hazard.written_at.caller:
        lines.append(f"        called from {hazard.written_at.caller}")
    if hazard.layer:
        lines.append(f"        in the layer {hazard.layer.path}")
    if (carried := hazard.carried) and carried.detach_at:
        lines.append(f"detach  {carried.expression} after {carried.detach_at}")
    return "".join(f"\n  {line}" for line in (*lines, f"help    {hazard.advice}"))
