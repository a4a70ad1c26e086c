"""Decides why a saved tensor has changed, and makes the hazard."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir.hazard import Cause, Hazard, Kind
from ...ir.site import place_of
from .events import Save, Stack, Write
from .naming import Names, op_name

_INSIDE = {
    Cause.INPLACE_OP: Kind.OVERWRITTEN,
    Cause.STATE_UPDATE: Kind.NEXT_CALL,
    Cause.BACKWARD_WRITE: Kind.BACKWARD_WRITE,
}


@dataclass(frozen=True)
class Finding:
    """A saved tensor that a backward pass has found changed."""

    save: Save
    is_noticed: bool
    """Whether PyTorch alone would raise."""
    backward: Stack
    """Where the pass was started."""
    updates: set[Write]
    """The writes whose updated weights the same pass goes through."""


def hazard_of(finding: Finding, names: Names) -> Hazard:
    save, write = finding.save, finding.save.write
    cause = _cause(finding)
    return Hazard(
        _INSIDE.get(cause, Kind.OUTSIDE_WRITE) if finding.is_noticed else Kind.UNSEEN_WRITE,
        cause,
        names.of_saved(save),
        op_name(write.function, write.within) if write else None,
        place_of(write.spot) if write else None,
        op_name(save.function, save.within),
        place_of(save.spot),
    )


def _cause(finding: Finding) -> Cause:
    save, write = finding.save, finding.save.write
    if write is None:
        return Cause.UNKNOWN_WRITER
    if write.cause is not None:
        return write.cause
    saver, writer = save.within, write.within
    if write.optimizer or (save.is_weight and writer is None and not write.is_recorded):
        is_carried = any(update.spot[0] == write.spot[0] for update in finding.updates)
        return Cause.CARRIED_GRAPH if is_carried else Cause.OPTIMIZER_STEP
    if not save.is_write_seen:
        return Cause.DATA_WRITE
    if saver and writer and saver.root is writer.root:
        is_state = saver.number != writer.number and not save.is_result
        return Cause.STATE_UPDATE if is_state else Cause.INPLACE_OP
    if not save.is_activation:
        return Cause.INPLACE_OP if write.is_recorded else Cause.CALLER
    is_loss = writer is None or next(writer.root.parameters(), None) is None
    return Cause.LOSS if saver and is_loss else Cause.INPLACE_OP


def lines_of(hazard: Hazard) -> str:
    """What is added to PyTorch's message."""
    lines = [f"tensor  {hazard.tensor}"]
    if hazard.saver:
        lines.append(f"saved   by {hazard.saver} at {hazard.saved_at or 'an unknown line'}")
    writer = f"by {hazard.writer} " if hazard.writer else ""
    lines.append(f"written {writer}at {hazard.written_at or 'an unknown line'}")
    if hazard.written_at and hazard.written_at.caller:
        lines.append(f"        called from {hazard.written_at.caller}")
    return "".join(f"\n  {line}" for line in (*lines, f"help    {hazard.advice}"))
