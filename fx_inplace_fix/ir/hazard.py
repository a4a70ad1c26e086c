"""A write that breaks backward, as users see it, and the log that merges such writes."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from .causes import LOOP_MISTAKES, Cause, Kind
from .loop import LoopEvidence
from .rules import RULES, Rule
from .site import Place


@dataclass(frozen=True)
class Layer:
    """A layer that writes in place, and has no line of its own, as in an `nn.Sequential`."""

    path: str
    """Its path in the model, such as `features.3`."""
    made_at: Place | None = None
    """The call of its constructor, which has the `inplace=True`."""


@dataclass(frozen=True)
class Carried:
    """A tensor that brings the graph of one iteration into the next."""

    name: str
    """The user's expression for it, such as `self.memory`."""
    detach_at: Place | None = None
    """The line after which it is to be detached. None if detaching may not be right."""
    expression: str = ""
    """Its name at that line, such as `model.memory`."""
    needs_recomputing: bool = False
    """True if it is the only way from the loss to some weights, which detaching would cut off."""


@dataclass(frozen=True)
class Hazard:
    """One mistake in the user's code, with the evidence for it.

    It holds only names and places, so it can be pickled, and keeps no tensor or model alive.
    """

    kind: Kind
    cause: Cause
    tensor: str
    """The tensor's name, such as `critic.2.weight` or `output of features.3`."""
    writer: str | None
    written_at: Place | None
    """The write, such as an optimizer's step. For an inference tensor, the line that made it."""
    saver: str | None = None
    saved_at: Place | None = None
    count: int = 1
    """How many tensors this mistake affects."""
    possible: bool = False
    """True if it rests on a guess about the inputs, which no example has confirmed."""
    layer: Layer | None = None
    """The layer that writes, where `written_at` is only the call of its container."""
    forward_at: Place | None = None
    """The training loop's call of the forward pass that the write has made stale."""
    backward_at: Place | None = None
    """The call of the backward pass that needs the old values."""
    carried: Carried | None = None
    loop: LoopEvidence | None = field(default=None, compare=False, repr=False)
    """What an edit of the training loop needs to know, for a write that is outside the model."""
    convertible: str | None = field(default="model", compare=False)
    """What to give `make_autograd_safe`, such as `model` or `fixed.encoder`. It is None where
    converting would not help: the write is outside any model, or the model is converted already."""
    own_rule: Rule | None = field(default=None, compare=False, repr=False)
    """Set for a cause that brings its own, and so is not in `RULES`."""

    @property
    def rule(self) -> Rule:
        return self.own_rule or RULES[self.cause]

    @property
    def advice(self) -> str:
        """What to do about it. It names only remedies that work at this place."""
        if self.carried is None:
            return self.rule.advice(self.convertible)
        return self.rule.advice(self.convertible, self.carried.name, self.carried.needs_recomputing)


@dataclass(frozen=True)
class Obstacle:
    """Why a forward runs guarded instead of as a graph."""

    reason: str
    place: Place | None = None

    def __str__(self) -> str:
        return f"{self.reason} ({self.place})" if self.place else self.reason


@dataclass(frozen=True)
class Unexamined:
    """A part of the user's code that was not examined, and so may hold hazards.

    For example, `Unexamined("compiled code", "Run it with TORCHDYNAMO_DISABLE=1.")`.
    """

    what: str
    """A phrase that can follow "Not examined:"."""
    instead: str
    """A sentence that says what to run instead."""
    place: Place | None = None

    @classmethod
    def after_internal_error(cls, stage: str) -> Unexamined:
        """What a fault in our own `stage` has left out."""
        return cls(
            f"part of the code, because fx_inplace_fix failed in {stage}",
            "Run it under `torch.autograd.detect_anomaly()`, and report the warning as a bug.",
        )

    def __str__(self) -> str:
        where = f" ({self.place})" if self.place else ""
        return f"Not examined: {self.what}{where}. {self.instead}"


class HazardLog:
    """Collects hazards as they are found, on any thread, and merges those of one mistake."""

    def __init__(self, hazards: Iterable[Hazard] = ()) -> None:
        self._hazards: dict[object, Hazard] = {}
        self._tensors: dict[object, set[str]] = {}
        self._unexamined: dict[Unexamined, None] = {}
        self._lock = threading.RLock()  # A signal handler may read the log during an `add`.
        for hazard in hazards:
            self.add(hazard)

    @property
    def hazards(self) -> list[Hazard]:
        """One hazard for each mistake so far, in the order of their discovery."""
        with self._lock:
            return list(self._hazards.values())

    @property
    def unexamined(self) -> list[Unexamined]:
        """The parts that were left out so far."""
        with self._lock:
            return list(self._unexamined)

    def __contains__(self, hazard: Hazard) -> bool:
        return merge_key(hazard) in self._hazards

    def add(self, hazard: Hazard) -> bool:
        """Notes `hazard`, and returns whether it is a new mistake."""
        key = merge_key(hazard)
        with self._lock:
            is_new = key not in self._hazards
            tensors = self._tensors.setdefault(key, set())
            tensors.add(hazard.tensor)
            self._hazards[key] = _combined(self._hazards.get(key, hazard), hazard, len(tensors))
        return is_new

    def skip(self, part: Unexamined) -> None:
        """Notes that `part` was not examined."""
        with self._lock:
            self._unexamined[part] = None


def merged(hazards: Iterable[Hazard]) -> list[Hazard]:
    """One hazard for each mistake. The hazards may come from several traces or processes."""
    return HazardLog(hazards).hazards


def merge_key(hazard: Hazard) -> tuple[object, ...]:
    """A value that is equal for the hazards of one mistake."""
    written = _line(hazard.written_at)
    if hazard.cause in LOOP_MISTAKES:
        # One early step makes every layer stale, and one missing detach makes every step early.
        mistake = hazard.carried.name if hazard.carried else written
        return hazard.kind, hazard.cause, mistake, _line(hazard.backward_at)
    # Layers of a bare Sequential have no line to tell them apart.
    return hazard.kind, hazard.cause, _line(hazard.saved_at), written or hazard.tensor


def _combined(first: Hazard, later: Hazard, tensors: int) -> Hazard:
    shown = later if first.possible and not later.possible else first
    # A hazard from another process stands for `count` tensors, and names only one of them.
    return replace(shown, count=max(tensors, first.count, later.count))


def _line(place: Place | None) -> tuple[str, int] | None:
    return (place.file, place.line) if place else None
