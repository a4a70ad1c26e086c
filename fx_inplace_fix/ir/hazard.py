"""A write that breaks backward, as users see it, and the log that merges such writes."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum

from .advice import advice_for
from .loop import LoopEvidence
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
    BACKWARD_WRITE = "backward-write"
    SHARED_GRADIENT = "shared-gradient"
    SECOND_BACKWARD = "second-backward"
    INFERENCE_TENSOR = "inference-tensor"
    OVERLAP = "overlap"
    EXPANDED = "expanded"
    LOST_UPDATE = "lost-update"
    TRANSFORM = "transform"
    TORCHSCRIPT = "torchscript"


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
    BACKWARD_WRITE = "backward-write"
    SHARED_GRADIENT = "shared-gradient"
    SECOND_BACKWARD = "second-backward"
    INFERENCE_TENSOR = "inference-tensor"
    OVERLAP = "overlap"
    EXPANDED = "expanded"
    LOST_UPDATE = "lost-update"
    TRANSFORM = "transform"
    TORCHSCRIPT = "torchscript"


# The writes that PyTorch refuses in forward.
REFUSED = {
    Cause.SPLIT_OUTPUT: Kind.SPLIT_OUTPUT,
    Cause.PASSED_THROUGH: Kind.PASSED_THROUGH,
    Cause.NO_GRAD_VIEW: Kind.NO_GRAD_VIEW,
    Cause.LEAF: Kind.LEAF,
    Cause.PARAMETER: Kind.LEAF,
    Cause.OUT_ARGUMENT: Kind.OUT_ARGUMENT,
    Cause.INFERENCE_TENSOR: Kind.INFERENCE_TENSOR,
    Cause.OVERLAP: Kind.OVERLAP,
    Cause.EXPANDED: Kind.EXPANDED,
    Cause.LOST_UPDATE: Kind.LOST_UPDATE,
    Cause.TRANSFORM: Kind.TRANSFORM,
    Cause.TORCHSCRIPT: Kind.TORCHSCRIPT,
}
# The refused writes that have no single right meaning, and so no repair.
UNDECIDED = Cause.PARAMETER, Cause.NO_GRAD_VIEW, Cause.EXPANDED, Cause.LOST_UPDATE
# The causes that a converted model still has.
NEVER_REPAIRED = (*UNDECIDED, Cause.SECOND_BACKWARD, Cause.TRANSFORM, Cause.TORCHSCRIPT)
# The kinds for which PyTorch raises nothing, and gives a wrong gradient.
SILENT = Kind.UNSEEN_WRITE, Kind.SHARED_GRADIENT
# The mistakes in the order of a training loop. Each makes a whole forward pass stale at once.
LOOP_MISTAKES = Cause.OPTIMIZER_STEP, Cause.CARRIED_GRAPH, Cause.SECOND_BACKWARD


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

    @property
    def advice(self) -> str:
        """What to do about it. It names only remedies that work at this place."""
        if self.carried is None:
            return advice_for(self.cause, self.convertible)
        carried = self.carried
        return advice_for(self.cause, self.convertible, carried.name, carried.needs_recomputing)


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
