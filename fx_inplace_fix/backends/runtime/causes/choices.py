"""What users get for a write that has no repair: its line, and the choices."""

from __future__ import annotations

from torch import Tensor

from ....effects.calls import Op, short_name
from ....errors import InplaceError
from ....ir.causes import REFUSED
from ....ir.hazard import Hazard
from ....ir.rules import Rule
from ....ir.site import Spot, here, place_of
from ..policy import ScopeState


def error_with_choices(state: ScopeState, rule: Rule, target: Tensor, function: Op) -> InplaceError:
    state.found(rule, target, function)
    write = f"`{short_name(function)}` at {here()}"
    return InplaceError(f"{write} has no single right meaning. {rule.by_hand}")


def unrepairable(
    state: ScopeState, rule: Rule, target: Tensor | None, function: Op | str, at: Spot
) -> Hazard:
    """The hazard that PyTorch's error gains, even where no monitor is watching."""
    writer = function if isinstance(function, str) else short_name(function)
    facts = REFUSED[rule.cause], rule.cause, "the written tensor", writer, place_of(at)
    return state.found(rule, target, function, at) or Hazard(*facts, own_rule=rule)
