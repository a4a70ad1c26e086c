"""What a trace consists of: the tensors, and the ops that make, save and write them.

A symbolic trace and a recorded run both give one. For `y = x.exp(); y += 1` it holds two ops:

    exp    operands [x]    results [y0]    saves [y0]
    add_   operands [y0]   results [y1]    writes [y0]      (y1 is y0, by Alias.SAME)
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, StrEnum
from types import CodeType
from typing import Any

import torch
from torch import nn

from .hazard import Obstacle
from .site import Instruction, Place

# Stands among an op's arguments for a Python value that the trace does not know, such as a size.
UNKNOWN = object()


@dataclass(frozen=True)
class Site:
    """Where an op is called from. It outlives the call, and is the same in the next one."""

    code: CodeType | None
    """The innermost code outside torch. None in a model that is torch's own code throughout."""
    offset: int
    """The calling instruction in `code`."""
    module: str = ""
    """The path of the innermost module that is running. For a layer, it is the layer's own."""


class Alias(StrEnum):
    """How a result shares memory with an operand."""

    SAME = "same"  # The operand itself, handed back by an in-place op.
    ITSELF = "itself"  # The operand, from an op that had nothing to do, such as `float()`.
    VIEW = "view"
    PIECE = "piece"  # One of several outputs of split, chunk or unbind.
    PASSED = "passed"  # Passed through a backward hook or a custom Function.
    DETACHED = "detached"
    DATA = "data"  # Detached, and writes to it go unseen by autograd.


class Origin(Enum):
    """Who made a tensor: the traced code, its caller, or the model beforehand."""

    LOCAL = "local"
    INPUT = "input"
    PARAMETER = "parameter"
    STATE = "state"


@dataclass(eq=False)
class Value:
    """One tensor, between the op that makes it and the next in-place op on it."""

    name: str
    origin: Origin = Origin.LOCAL
    op: OpRecord | None = None
    alias: Alias | None = None
    sources: tuple[Value, ...] = ()
    """The values that this one may share memory with."""
    position: tuple[int, ...] = ()
    """The indices that pick it from its op's result: (1, 0) for `h` in `out, (h, c) = lstm(x)`."""
    piece: int | None = None
    """Which output of a split it is."""
    nbytes: int | None = None
    dtype: torch.dtype | None = None
    """Known for a real tensor, and for whatever was computed from real ones."""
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
    callee: Any
    """A function, a method of `Tensor`, a stock layer, or a stand-in for a Function's `apply`."""
    name: str
    args: tuple[Any, ...]
    """As the callee got them, with a `Value` for each tensor. A method's first is its tensor."""
    kwargs: dict[str, Any]
    site: Site
    place: Place | None
    write_place: Place | None
    """Differs from `place` for a custom Function, which writes inside its own forward."""
    grad_enabled: bool
    operands: list[Value]
    stack: tuple[Instruction, ...] = ()
    """Where each frame of the model's code is, innermost first. `Variable.depth` indexes it."""
    is_method: bool = False
    """Whether it is a method of `Tensor`: `x.add(y)` and `x + y`, but not `x[i]` or `x.T`."""
    autocast: bool = False
    """Whether it ran under autocast, where a twin may give another dtype."""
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
    """The tensor that it got as `out=`."""
    has_twin: bool = False
    """Whether its out-of-place form gives the same values."""
    hooked: bool = False
    """Whether it is a layer with backward hooks, which hand it a view and return one."""
    resizes_out: bool = False
    variables: list[Variable] = field(default_factory=list)
    """For a write, the Python variables that hold tensors while it runs."""
    passage: Passage | None = None
    saves_last: bool = False
    """A custom Function saves its operands as they are after its own writes."""

    @property
    def is_layer(self) -> bool:
        return isinstance(self.callee, nn.Module)

    @property
    def records_writes(self) -> bool:
        """An embedding's `max_norm`, for one, writes under a `no_grad` of its own."""
        passes = Alias.SAME, Alias.PASSED
        hands_back = any(
            v.alias in passes and v.sources[:1] == (*self.writes[:1],) for v in self.results
        )
        return self.grad_enabled and (hands_back or not self.results)

    def __repr__(self) -> str:
        return f"OpRecord({self.index}: {self.name})"


@dataclass(eq=False)
class Trace:
    """The ops of one call or training step, in the order in which they ran."""

    ops: list[OpRecord]
    inputs: list[Value]
    outputs: list[Value]
    """Every value that outlives the trace."""
    models: list[nn.Module] = field(default_factory=list)
    """The outermost modules that were called. Sites give paths from these."""
    shape_specialized: bool = False
    """Whether it saw real shapes and dtypes. If not, it holds for any, and assumes the worst."""
    not_tensors: set[tuple[str, str, str]] = field(default_factory=set)
    """The variables whose `+=` may also meet a list or an array: file, function and name."""
    obstacle: Obstacle | None = None
    """Why the trace stopped early, or why no graph of it may stand in for the forward."""
    complete: bool = True
    """False if it stopped early, so that the rest of the code may read anything."""
    has_gaps: bool = False
    """Whether it is of a run whose routine steps were not logged, up to a write in one of them."""
    error: Exception | None = None
    """What the traced code raised, if that is why it stopped."""
