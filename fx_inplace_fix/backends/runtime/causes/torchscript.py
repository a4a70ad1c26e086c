"""A write inside TorchScript. No mode sees it, so its error is explained as it leaves the scope."""

from __future__ import annotations

from ....compat import messages
from ....ir.causes import Cause
from ....ir.hazard import Hazard
from ....ir.rules import Rule
from ....ir.site import Spot, is_model_code
from ..policy import ScopeState
from .choices import unrepairable

RULE = Rule(
    Cause.TORCHSCRIPT,
    headline="a write in TorchScript code breaks autograd",
    by_hand=(
        "TorchScript runs this write, so it cannot be repaired at run time. Rewrite the op out of "
        "place in the scripted function, or call that function without scripting it."
    ),
)


def hazard_of(state: ScopeState, error: BaseException) -> Hazard | None:
    """The hazard behind `error`, at the innermost line that has called the scripted code."""
    if not messages.is_torchscript_refusal(error):
        return None
    at: Spot = None, None, None
    entry = error.__traceback__
    while entry is not None:
        if is_model_code(entry.tb_frame.f_code.co_filename):
            at = (entry.tb_frame.f_code, entry.tb_lasti), None, None
        entry = entry.tb_next
    return unrepairable(state, RULE, None, "scripted code", at)
