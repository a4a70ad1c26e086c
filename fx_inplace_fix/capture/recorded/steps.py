"""Decides which steps of a long run are worth keeping. A backward pass ends each step."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby

from torch import nn

from .entries import Entry

# Code that never calls backward is cut into steps of this many entries.
LONGEST_STEP = 50_000
_MOST_RECENT_STEPS = 16
_MOST_RECENT_ENTRIES = 100_000
_MOST_KEPT_ENTRIES = 200_000


@dataclass(eq=False)
class TrainingStep:
    """The entries from the end of one backward pass to the end of the next."""

    number: int
    entries: list[Entry] = field(default_factory=list)
    models: dict[int, nn.Module] = field(default_factory=dict)
    """The weightless copies of the models that it called, by their ids."""
    has_news: bool = False
    """Whether it showed a new hazard, or a write from a new chain of calls."""
    has_gaps: bool = False
    """Whether the log has rested in it."""
    reaches_back_to: int = 0
    """The earliest step whose saved tensors its backward pass read."""


class Steps:
    """Keeps each step with news, and those that built its graph. Memory is bounded.

    A loop usually shows all its writes in the first step, so the others are dropped soon after
    they end. A GAN's second backward pass reads what was saved before the first, so the two
    steps are kept together.
    """

    def __init__(self) -> None:
        self.current = TrainingStep(0)
        self._recent: deque[TrainingStep] = deque(maxlen=_MOST_RECENT_STEPS)
        self._kept: dict[int, TrainingStep] = {}

    def end(self) -> None:
        ended, number = self.current, self.current.number + 1
        self.current = TrainingStep(number, reaches_back_to=number)
        self._kept |= self._needed_for(ended)
        self._recent.append(ended)
        while len(self._recent) > 1 and _size_of(self._recent) > _MOST_RECENT_ENTRIES:
            self._recent.popleft()
        while len(self._kept) > 1 and _size_of(self._kept.values()) > _MOST_KEPT_ENTRIES:
            del self._kept[min(self._kept)]

    def stretches(self) -> list[list[TrainingStep]]:
        """The steps that were kept, with the present one if it has news, as unbroken stretches."""
        kept = self._kept | self._needed_for(self.current)
        numbered = enumerate(sorted(kept))
        groups = groupby(numbered, key=lambda pair: pair[1] - pair[0])
        return [[kept[number] for _, number in group] for _, group in groups]

    def _needed_for(self, step: TrainingStep) -> dict[int, TrainingStep]:
        candidates = (*self._recent, step) if step.has_news else ()
        return {each.number: each for each in candidates if each.number >= step.reaches_back_to}


def _size_of(steps: Iterable[TrainingStep]) -> int:
    return sum(len(step.entries) for step in steps)
