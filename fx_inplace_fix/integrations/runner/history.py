"""The losses and gradients of a run, and the comparison of two runs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Sketch:
    """A tensor's norm and a few random projections of it.

    The projections of two tensors differ by about the norm of their difference, so sketches can be
    compared with a tolerance. A hash cannot, and whole gradients would fill the memory.
    """

    shape: tuple[int, ...]
    is_of_parameter: bool
    numbers: tuple[float, ...]
    """The norm comes first."""
    precision: float
    """The relative error that rounding alone may cause in one step."""

    def matches(self, other: Sketch, steps: int, smallest_norm: float = 0) -> bool:
        """Whether the tensors are equal but for the rounding of so many `steps`."""
        allowed = self.precision * steps * max(self.numbers[0], smallest_norm)
        return self.shape == other.shape and all(
            abs(a - b) <= allowed if math.isfinite(a) else repr(a) == repr(b)
            for a, b in zip(self.numbers, other.numbers)
        )


@dataclass(frozen=True)
class Event:
    """One backward pass, or one step of an optimizer."""

    name: str
    losses: Sequence[Sketch]
    gradients: Sequence[Sketch]
    is_restricted: bool = False
    """Whether the pass was given `inputs=`, and so leaves other gradients out on purpose."""


History = dict[str, list[Event]]
"""The events of each thread and each optimizer, in order. A patch may move a step past a pass."""


def first_difference(expected: History, actual: History, is_cut_short: bool) -> str | None:
    """Says where `actual` first departs from `expected`, or gives None.

    Where the runs were stopped, a step that was moved may fall behind the stop in one of them.
    """
    for series in sorted(expected.keys() | actual.keys()):
        wanted, got = expected.get(series, []), actual.get(series, [])
        for steps, (want, event) in enumerate(zip(wanted, got), start=1):
            if fault := _difference(want, event, steps):
                return f"{fault} in {event.name}"
        is_excused = is_cut_short and (got or not any(want.losses for want in wanted))
        if len(wanted) != len(got) and not is_excused:
            return f"there are {len(got)} {series}, and not {len(wanted)}"
    return None


def _difference(expected: Event, actual: Event, steps: int) -> str | None:
    if len(expected.losses) != len(actual.losses) or not all(
        want.matches(got, steps) for want, got in zip(expected.losses, actual.losses)
    ):
        return "the loss differs"
    # A gradient that is zero but for rounding has no scale of its own.
    norms = [want.numbers[0] for want in expected.gradients]
    smallest_norm = max(filter(math.isfinite, norms), default=0) / 100
    # Tensors have no identity across processes, so each gradient looks for one like it.
    unmatched: dict[tuple[int, ...], list[Sketch]] = defaultdict(list)
    for want in expected.gradients:
        unmatched[want.shape].append(want)
    strays = []
    for got in actual.gradients:
        candidates = unmatched[got.shape]
        twin = next((want for want in candidates if want.matches(got, steps, smallest_norm)), None)
        if twin is None:
            strays.append(got)
        else:
            candidates.remove(twin)
    # An edit may add or remove a leaf that is no parameter, such as `zeros(1, requires_grad=True)`.
    for got in strays:
        if got.is_of_parameter or unmatched[got.shape]:
            return f"the gradient of a tensor of shape {list(got.shape)} differs"
    missing = [want for group in unmatched.values() for want in group if want.is_of_parameter]
    if missing and not actual.is_restricted:
        return f"a parameter of shape {list(missing[0].shape)} gets no gradient"
    return None
