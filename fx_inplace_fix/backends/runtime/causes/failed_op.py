"""An op that PyTorch has rejected, as each cause is shown it."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from ....effects.calls import Args, Kwargs, Op
from ....ir.hazard import Hazard
from ..policy import ScopeState


@dataclass
class FailedOp:
    """A cause's `on_error` returns whether the error is its own, and then fills in the outcome."""

    state: ScopeState
    error: RuntimeError
    function: Op
    args: Args
    kwargs: Kwargs
    operands: list[Tensor]
    written: list[Tensor]
    may_repair: bool
    hazard: Hazard | None = None
    """The hazard whose lines the error gains."""
    retry: tuple[Args, Kwargs] | None = None
    """The arguments with which the op will succeed."""
