"""Edits for mistakes in the order of a training loop.

These need no trace. They work on the statements of the loop, and on the `LoopEvidence` that says
what the loop's variables held. There are three, each in its own file:

- `move_step` puts an early step below the backward pass that needs the old weights.
- `detach` cuts a carried tensor off from the graph of the earlier iteration.
- `recompute` runs a stale forward pass again, with the new weights.

Only the first can be safe, because the other two change what is learned.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.causes import Cause
from ....ir.hazard import Hazard
from ....ir.loop import Remedy
from ..fixes import CannotPatch, Fix
from ..source import Sources
from .detach import detach
from .move_step import move_step
from .recompute import recompute_after_step, recompute_in_loop


def fix_loop(hazard: Hazard, hazards: Sequence[Hazard], sources: Sources) -> Fix:
    """The edit of the loop that mends `hazard`, which is one of a report's `hazards`.

    Raises:
        CannotPatch: No edit is known to be right. The message says why.
    """
    loop = hazard.loop
    if loop is None:
        raise CannotPatch(
            "the loop could not be followed: it is not your own code, or its graph is too deep"
        )
    if hazard.cause in (Cause.CARRIED_GRAPH, Cause.SECOND_BACKWARD):
        remedies = {carrier.remedy for carrier in loop.carriers}
        if not remedies:
            raise CannotPatch(_why_not_detached(hazard))
        if Remedy.RECOMPUTE in remedies:
            return recompute_in_loop(loop, sources)
        return detach(loop, sources)
    others = [other.loop for other in hazards if other.loop and other.cause is hazard.cause]
    try:
        return move_step(loop, others, sources)
    except CannotPatch as no_move:
        if hazard.cause is not Cause.OPTIMIZER_STEP:
            raise
        try:
            return recompute_after_step(loop, sources)
        except CannotPatch as no_repeat:
            raise CannotPatch(f"{no_move}; and {no_repeat}") from None


def _why_not_detached(hazard: Hazard) -> str:
    if hazard.carried is None:
        return "no variable was found that carries the old graph"
    return (
        f"`{hazard.carried.name}` carries the old graph, and whether to detach it or to "
        "recompute it depends on what it is meant to train"
    )
