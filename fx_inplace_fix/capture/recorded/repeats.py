"""Counts the healthy training steps that each call of a model has been a part of.

Logging each op, and searching the loop's variables, is most of what `diagnose` costs. A step that
repeats healthy ones would only show the same again, so the monitor then does without both.
"""

from __future__ import annotations

import weakref
from collections import Counter

from torch import nn

from .events import Stack

CallSite = tuple[object, ...]
"""Where a model is called from, and in which mode."""

# The counts outlive a block, because a loop may open a new one for each step.
_healthy_steps: weakref.WeakKeyDictionary[nn.Module, Counter[CallSite]]
_healthy_steps = weakref.WeakKeyDictionary()


class Repeats:
    """The calls of outermost modules in the present step, and how often each has gone well."""

    def __init__(self) -> None:
        self._calls: dict[tuple[int, CallSite], Counter[CallSite]] = {}

    def add(self, model: nn.Module, stack: Stack) -> int:
        """Notes a call of `model` from `stack`. Returns how many healthy steps have had it."""
        counts = _healthy_steps.get(model)
        if counts is None:
            counts = _healthy_steps[model] = Counter()
        # Hashing a code object is slow, and a reused id costs no more than a shorter log.
        site = model.training, *[(id(code), offset) for code, offset in stack]
        self._calls[id(counts), site] = counts
        return counts[site]

    def fewest(self) -> int:
        """How many healthy steps have had the least familiar call of the present step."""
        return min((counts[site] for (_, site), counts in self._calls.items()), default=0)

    def end_step(self, is_healthy: bool) -> None:
        """After a hazard the count starts again, so that a second try is logged in full."""
        calls, self._calls = self._calls, {}
        for (_, site), counts in calls.items():
            counts[site] = counts[site] + 1 if is_healthy else 0
