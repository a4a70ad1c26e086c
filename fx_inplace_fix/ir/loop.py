"""What a run has shown about a training loop: enough to edit it, without its tensors or frames.

A tensor appears here as a number that stands for its memory. The numbers of one process can be
compared, which tells, for example, that `opt_d` steps the weights that `critic` holds.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from .site import Place

# The running line of each of the user's own frames, outermost first.
Stack = tuple[Place, ...]
Tensors = frozenset[int]


class Role(Enum):
    """What a variable is, as far as that matters to an edit."""

    TENSOR = auto()
    MODULE = auto()
    OPTIMIZER = auto()
    SCALER = auto()
    SEQUENCE = auto()
    """A list or tuple whose items share no tensor, so that a loop may treat them in any order."""
    OTHER = auto()


@dataclass(frozen=True)
class Variable:
    """A variable, or an attribute such as `self.critic`, at the time of a backward pass."""

    role: Role
    holds: Tensors = frozenset()
    """The tensors that code can reach through it."""
    trains: Tensors = frozenset()
    """Those of them that are leaves and require grad."""
    behind: Tensors = frozenset()
    """For a tensor, the leaves that it was computed from."""
    has_frozen: bool = False
    """Whether it holds a parameter that does not require grad, which `inputs=` would refuse."""
    has_graph: bool = False
    """Whether it holds a tensor that this backward pass runs through."""
    is_stale: bool = False
    """Whether it holds a tensor that was computed from the written weights."""


class Remedy(Enum):
    """How to keep a carried tensor from leading backward into an old graph."""

    DETACH_AFTER_BACKWARD = auto()
    """For state that each iteration computes from the last, such as an RNN's."""
    DETACH_BEFORE_LOOP = auto()
    """For a constant of the loop, such as PPO's old log-probabilities."""
    RECOMPUTE = auto()
    """For a constant of the loop that is the only way from the loss to some weights."""


@dataclass(frozen=True)
class Carrier:
    """A variable through which a backward pass enters the graph of an earlier iteration."""

    expression: str
    """How the loop reaches it, such as `model.memory`."""
    nesting: tuple[str, ...]
    """The containers around its tensors, outermost first, such as `("list", "tuple")`."""
    remedy: Remedy


@dataclass(frozen=True)
class LoopEvidence:
    """The circumstances of one backward pass that needed values which were gone."""

    backward: Stack
    depth: int
    """The position, in each stack, of the frame whose code is to be edited."""
    variables: Mapping[str, Variable]
    """That frame's variables, by their expressions."""
    innermost_variables: Mapping[str, Variable]
    """Those of the frame that calls backward, which may be a helper of that frame's."""
    writes: tuple[Stack, ...]
    """The writes that overwrote what the pass needs."""
    written: Tensors
    reached: Tensors
    """The leaves that the pass gives a gradient."""
    parameters: Tensors
    """Those of them that are parameters."""
    passes: tuple[Stack, ...]
    """Every call of a backward pass that has run so far."""
    accepts_inputs: bool = True
    """False if the graph has a reentrant checkpoint, which refuses `inputs=`."""
    carriers: tuple[Carrier, ...] = ()
    """Empty unless these variables are all the ways into the old graph."""
    is_only_pass: bool = False
    """Whether no other backward pass has run since this call last did."""
