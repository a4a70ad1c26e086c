"""The error for a write that has no single right meaning."""

from __future__ import annotations

from torch import Tensor

from ....effects.calls import Op, short_name
from ....errors import InplaceError
from ....ir.advice import ADVICE
from ....ir.hazard import Cause
from ....ir.site import here
from ..policy import ScopeState


def error_with_choices(
    state: ScopeState, cause: Cause, target: Tensor, function: Op
) -> InplaceError:
    state.found(cause, target, function)
    write = f"`{short_name(function)}` at {here()}"
    return InplaceError(f"{write} has no single right meaning. {ADVICE[cause]}")
