"""A write that `torch.func` refuses, because the transform does not track its target.

total = torch.zeros(())
torch.vmap(lambda row: total.add_(row.sum()))(x)
"""

from __future__ import annotations

from ....compat import messages
from ....ir.causes import Cause
from ....ir.rules import Rule
from ....ir.site import spot
from .choices import unrepairable
from .failed_op import FailedOp

RULE = Rule(
    Cause.TRANSFORM,
    headline="{writer} makes a write that a `torch.func` transform refuses",
    by_hand=(
        "A `torch.func` transform cannot write its own values to a tensor that it does not track. "
        "Make that tensor from one of the function's arguments (`x.new_zeros(...)`), or build "
        "the result out of place, as with `torch.stack`."
    ),
)


def on_error(failed: FailedOp) -> bool:
    if not (messages.is_transform_refusal(failed.error) and failed.written):
        return False
    failed.hazard = unrepairable(failed.state, RULE, failed.written[0], failed.function, spot())
    return True
