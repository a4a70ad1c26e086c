"""What the log of a run consists of. Nothing here refers to a tensor or an autograd graph."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import nn

from ...effects.calls import Args, Kwargs
from ...effects.twins import Layout
from ...ir.site import Instruction, Spot
from ...ir.trace import Alias

# Python hands out one weak reference to a storage, so that reference identifies the memory.
MemoryId = weakref.ref[torch.UntypedStorage] | None


@dataclass(slots=True, eq=False)
class Seen:
    """One tensor object, as it was when the log first met it."""

    memory: MemoryId
    dtype: torch.dtype
    nbytes: int | None
    requires_grad: bool
    is_leaf: bool
    is_parameter: bool
    name: str | None = None
    """Its path in the model, if it is a parameter or a buffer."""
    last_step: int = 0
    """The last step that used it."""


class Result(NamedTuple):
    """One tensor that a call has returned."""

    tensor: Seen
    position: tuple[int, ...]
    view: Alias | None
    """`VIEW` or `PIECE` if autograd knows it as a view."""
    requires_grad: bool


class Held(NamedTuple):
    """A variable that holds the memory of a write."""

    name: str
    instruction: Instruction | None
    depth: int
    is_tensor: bool
    tensors: list[Seen]


class Form(Enum):
    """What kind of thing a `Call` is."""

    OP = "a torch function or a method of Tensor"
    LAYER = "a stock layer, with all the ops in it"
    FUNCTION = "a custom autograd Function, with all the ops in it"
    READ = "a use that is no op, such as the start of a backward pass"


@dataclass(slots=True, eq=False)
class Call:
    """One call. Its arguments hold a `Seen` for each tensor."""

    form: Form
    callee: Any
    args: Args
    kwargs: Kwargs
    operands: list[Seen]
    differentiable: list[Seen]
    spot: Spot
    stack: tuple[Instruction, ...]
    module: str
    grad_enabled: bool
    autocast: bool
    step: int
    time: int
    """How many calls came before it."""
    state: list[Seen] | tuple[()] = ()
    """The tensors that it uses and is not given, such as a layer's weight."""
    results: list[Result] = field(default_factory=list)
    saves: list[tuple[MemoryId, Seen | None]] = field(default_factory=list)
    write: Write | None = None
    hooked: bool = False
    read_at: int = -1
    """The time at which a backward pass last read a tensor that it saved."""


@dataclass(slots=True, eq=False)
class Write:
    """What is logged only for a call that writes."""

    spot: Spot
    on_cpu: bool
    targets: list[Seen] = field(default_factory=list)
    statistics: list[Seen] = field(default_factory=list)
    layouts: dict[Seen, Layout | None] = field(default_factory=dict)
    holders: list[Held] = field(default_factory=list)
    resizes: bool = False


class Entered(NamedTuple):
    """A module that is no single op begins."""

    layer: nn.Module | None
    """Its weightless copy, if it is a stock layer with forward hooks."""
    path: str
    inputs: list[Seen | None]
    spot: Spot
    is_outermost: bool
    is_opaque: bool
    """Whether ops run in it that have no line of their own, as in a `Sequential`."""
    has_forward_hooks: bool


class Left(NamedTuple):
    """The innermost module that was `Entered` ends."""

    output: Seen | None
    tensors: list[Seen]
    """All those in its result."""


Entry = Call | Entered | Left
