"""What a scope does about the writes that it sees."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, UntypedStorage

from ...capture.recorded.log import RunLog
from ...capture.recorded.monitor import Monitor
from ...capture.recorded.saved import SavedTensor
from ...effects.calls import Op
from ...ir.causes import NEVER_REPAIRED, Cause
from ...ir.hazard import Hazard
from ...ir.rules import Rule
from ...ir.site import Spot


@dataclass(frozen=True)
class Policy:
    """The options of a scope. It holds no tensor, so that autograd's graph may keep it.

    |                             | repairs | outside_writes | monitors                |
    | --------------------------- | ------- | -------------- | ----------------------- |
    | a converted model           | yes     | on request     |                         |
    | `copy_on_write()`           | yes     | yes            |                         |
    | `diagnose()`                |         |                | one                     |
    | `run --keep-going`          |         |                | one, with `keep_going`  |
    """

    repairs: bool = False
    """Whether the user has asked for repairs. What is repaired on request is not reported."""
    outside_writes: bool = False
    """Whether that covers optimizers, and the writes that come after the scope has ended."""
    monitors: tuple[Monitor, ...] = ()

    def within(self, outer: Policy) -> Policy:
        return Policy(
            self.repairs or outer.repairs,
            self.outside_writes or outer.outside_writes,
            tuple(dict.fromkeys(outer.monitors + self.monitors)),
        )

    @property
    def keeps_going(self) -> bool:
        """Whether every hazard is repaired, and reported too."""
        return any(monitor.keep_going for monitor in self.monitors)

    @property
    def run_log(self) -> RunLog | None:
        """That of the innermost monitor. What is repaired on request needs no patch."""
        return self.monitors[-1].run if self.monitors and not self.repairs else None

    @property
    def may_repair(self) -> bool:
        return self.repairs or self.keeps_going


@dataclass(eq=False)
class ScopeState:
    """What one scope has met so far."""

    policy: Policy
    exposed: weakref.WeakSet[SavedTensor] | None = None
    """With `outside_writes`, the saved tensors to protect when the scope ends."""
    exported: set[weakref.ref[UntypedStorage]] = field(default_factory=set)
    """The memory that was handed to NumPy or DLPack in the scope."""
    causes: set[Cause] = field(default_factory=set)
    """What has needed the guard, apart from plain copies."""
    needs_all_saves: bool = False
    """Whether something has run, such as a checkpoint, that no plan of savers can describe."""
    before_write: list[Callable[[Tensor, Any], None]] = field(default_factory=list)
    """Each is shown the target and the op of every write, before it happens."""

    def found(
        self, rule: Rule, target: Tensor | None, function: Op | str, at: Spot | None = None
    ) -> Hazard | None:
        """Notes a write that is a hazard by itself. Returns the hazard, if it was reported."""
        self.causes.add(rule.cause)
        if self.policy.repairs and rule.cause not in NEVER_REPAIRED:
            return None
        hazards = [m.report_write(rule, target, function, at) for m in self.policy.monitors]
        return next(iter(hazards), None)
