"""A write to an expanded tensor. Several elements share one place, so it has no single meaning.

h = query.expand(n, -1)
h += x
"""

from __future__ import annotations

from ....compat import messages
from ....ir.causes import Cause
from ....ir.rules import Rule
from ....ir.site import spot
from .choices import unrepairable
from .failed_op import FailedOp

RULE = Rule(
    Cause.EXPANDED,
    headline="{writer} writes to an expanded tensor, which PyTorch refuses",
    by_hand=(
        "Several elements of an expanded tensor are one location in memory. To give each its own "
        "value, write to a `.clone()` of it, or rewrite the op out of place. To change the shared "
        "value once, write to the tensor before it is expanded."
    ),
)


def on_error(failed: FailedOp) -> bool:
    if not (messages.is_expanded_error(failed.error) and failed.written):
        return False
    failed.hazard = unrepairable(failed.state, RULE, failed.written[0], failed.function, spot())
    return True
