"""What a trace consists of: the tensors, and the ops that make, save and write them."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from torch import fx, nn

from ..capture.symbolic.preconditions import Location, Preconditions
from ..effects.facts import Alias
from .hazard import Obstacle
from .site import Instruction, Place, place_of, spot


class Untraceable(BaseException):
    """Stops a trace. It is no `Exception`, so that the model's own `except` cannot swallow it."""

    def __init__(self, reason: str, place: Place | None = None) -> None:
        self.reason, self.place, self.spot = reason, place, spot()

    @property
    def obstacle(self) -> Obstacle:
        return Obstacle(self.reason, self.place or place_of(self.spot))


class Origin(Enum):
    LOCAL = "local"
    INPUT = "input"
    PARAMETER = "parameter"
    STATE = "state"


@dataclass(eq=False)
class Value:
    """One tensor, between the op that makes it and the next in-place op on it."""

    name: str
    node: fx.Node | None = None
    origin: Origin = Origin.LOCAL
    op: OpRecord | None = None
    alias: Alias | None = None
    sources: tuple[Value, ...] = ()
    """The values that this one may share memory with."""
    piece: int | None = None
    nbytes: int | None = None
    leaf: bool = False
    tracked: bool = False
    """Whether autograd records it, a later write through its base apart."""
    is_parameter: bool = False
    """Whether its class is `Parameter`, as an argument's may be too."""
    identity: Value = field(init=False)
    """The first value of this tensor object: in-place ops hand the object on."""
    base: Value = field(init=False)
    """The value that this one is a differentiable view of, or else itself."""
    hidden: bool = field(init=False)
    """Whether it was reached through `.data`, so that autograd misses writes to it."""

    def __post_init__(self) -> None:
        source = self.sources[0] if self.sources else None
        detached = self.alias in (Alias.DETACHED, Alias.DATA)
        self.identity = source.identity if source and self.alias is Alias.SAME else self
        self.base = source.base if source and not detached else self
        self.hidden = self.alias is Alias.DATA or bool(source and source.hidden)

    @property
    def requires_grad(self) -> bool:
        return self.tracked or self.identity.tracked or self.base.tracked

    def __repr__(self) -> str:
        return f"Value({self.name})"


@dataclass(frozen=True)
class Variable:
    """A Python variable that holds tensors while a write runs."""

    name: str
    instruction: Instruction | None
    """Where its frame is. None for a global or an attribute, which any code may read."""
    depth: int
    """0 in the frame of the write, 1 in its caller, and so on."""
    values: list[Value] | None
    """None if it holds too many to list."""
    is_tensor: bool


@dataclass(frozen=True)
class Passage:
    """A call of one of torch's containers, whose ops all share the line that calls it."""

    inputs: list[Value | None]
    output: Value | None


@dataclass(eq=False)
class OpRecord:
    """One call of an op, a layer or a custom Function."""

    index: int
    node: fx.Node
    callee: Any
    name: str
    place: Place | None
    write_place: Place | None
    """Differs from `place` for a custom Function, which writes inside its own forward."""
    grad_enabled: bool
    operands: list[Value]
    fixed: list[Value] = field(default_factory=list)
    """The operands that are not arguments, such as a layer's weight, and cannot be swapped."""
    differentiable: list[Value] = field(default_factory=list)
    """The operands that gradients flow back to."""
    results: list[Value] = field(default_factory=list)
    saves: list[Value] = field(default_factory=list)
    writes: list[Value] = field(default_factory=list)
    statistics: list[Value] = field(default_factory=list)
    """Operands that it updates unseen by autograd. It saves them, but backward never reads them."""
    out: Value | None = None
    has_twin: bool = False
    hooked: bool = False
    resizes_out: bool = False
    variables: list[Variable] = field(default_factory=list)
    passage: Passage | None = None
    saves_last: bool = False
    """A custom Function saves its operands as they are after its own writes."""

    @property
    def records_writes(self) -> bool:
        """An embedding's `max_norm`, for one, writes under a `no_grad` of its own."""
        passes = Alias.SAME, Alias.PASSED
        hands_back = any(
            v.alias in passes and v.sources[:1] == (*self.writes[:1],) for v in self.results
        )
        return self.grad_enabled and (hands_back or not self.results)

    def __repr__(self) -> str:
        return f"OpRecord({self.node.name})"


@dataclass(eq=False)
class Trace:
    graph: fx.Graph
    ops: list[OpRecord]
    inputs: list[Value]
    outputs: list[Value]
    """Every value that outlives the call."""
    preconditions: Preconditions
    extras: nn.Module
    """Holds what the graph uses and the model does not own."""
    locations: dict[Value, Location] = field(default_factory=dict)
    """Where the model keeps each of its tensors that the trace used."""
    not_tensors: set[tuple[str, str, str]] = field(default_factory=set)
    """The variables whose `+=` may also meet a list or an array: file, function and name."""
    obstacle: Obstacle | None = None
    """Set if the graph must not stand in for the forward. It may still serve the report."""
    complete: bool = True
    error: Exception | None = None
