"""A write that breaks backward, as users see it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum

from .advice import ADVICE
from .site import Place


class Kind(StrEnum):
    """What goes wrong."""

    OVERWRITTEN = "overwritten"
    NEXT_CALL = "next-call"
    OUTSIDE_WRITE = "outside-write"
    UNSEEN_WRITE = "unseen-write"
    SPLIT_OUTPUT = "split-output"
    PASSED_THROUGH = "passed-through"
    NO_GRAD_VIEW = "no-grad-view"
    LEAF = "leaf"
    OUT_ARGUMENT = "out-argument"


class Cause(StrEnum):
    """Why it goes wrong, which decides the advice."""

    INPLACE_OP = "inplace-op"
    STATE_UPDATE = "state-update"
    LOSS = "loss"
    CALLER = "caller"
    OPTIMIZER_STEP = "optimizer-step"
    CARRIED_GRAPH = "carried-graph"
    DDP_BROADCAST = "ddp-broadcast"
    COLLECTIVE = "collective"
    DATA_WRITE = "data-write"
    RUNNING_STATISTICS = "running-statistics"
    THREAD = "thread"
    UNKNOWN_WRITER = "unknown-writer"
    SPLIT_OUTPUT = "split-output"
    PASSED_THROUGH = "passed-through"
    NO_GRAD_VIEW = "no-grad-view"
    LEAF = "leaf"
    PARAMETER = "parameter"
    OUT_ARGUMENT = "out-argument"


# The writes that PyTorch refuses in forward.
REFUSED = {
    Cause.SPLIT_OUTPUT: Kind.SPLIT_OUTPUT,
    Cause.PASSED_THROUGH: Kind.PASSED_THROUGH,
    Cause.NO_GRAD_VIEW: Kind.NO_GRAD_VIEW,
    Cause.LEAF: Kind.LEAF,
    Cause.PARAMETER: Kind.LEAF,
    Cause.OUT_ARGUMENT: Kind.OUT_ARGUMENT,
}
# The refused writes that have no single right meaning, and so no repair.
UNDECIDED = Cause.PARAMETER, Cause.NO_GRAD_VIEW


@dataclass(frozen=True)
class Hazard:
    kind: Kind
    cause: Cause
    tensor: str
    """The tensor's name, such as `critic.2.weight` or `output of features.3`."""
    writer: str | None
    written_at: Place | None
    saver: str | None = None
    saved_at: Place | None = None
    count: int = 1
    """How many tensors meet this hazard at these two lines."""

    @property
    def advice(self) -> str:
        return ADVICE[self.cause]


@dataclass(frozen=True)
class Obstacle:
    """Why a forward runs guarded instead of as a graph."""

    reason: str
    place: Place | None = None

    def __str__(self) -> str:
        return f"{self.reason} ({self.place})" if self.place else self.reason


def merge_key(hazard: Hazard) -> tuple[object, ...]:
    places = hazard.saved_at, hazard.written_at
    lines = [place and (place.file, place.line) for place in places]
    # Layers of a bare Sequential have no line to tell them apart.
    return hazard.kind, hazard.cause, *lines, hazard.written_at is None and hazard.tensor


def merged(hazards: Iterable[Hazard]) -> list[Hazard]:
    """One hazard for each cause and pair of lines."""
    groups: dict[object, dict[str, Hazard]] = {}
    for hazard in hazards:
        groups.setdefault(merge_key(hazard), {}).setdefault(hazard.tensor, hazard)
    return [replace(next(iter(group.values())), count=len(group)) for group in groups.values()]
