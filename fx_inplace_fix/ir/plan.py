"""What is wrong in a trace, and the plan that mends it. Each repair lists when it is right.

For `y = x.exp(); y += 1`, the finding is a `Conflict` between `exp` and `add_`, and the plan maps
the site of `add_` to `OutOfPlace`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .hazard import Cause
from .trace import OpRecord, Site, Value


@dataclass(frozen=True)
class Save:
    """`op` saves `value` for its backward."""

    op: OpRecord
    value: Value

    @property
    def is_result(self) -> bool:
        return self.value.op is self.op


@dataclass(frozen=True)
class Conflict:
    """`writer` is the first to write to the memory of a saved tensor."""

    save: Save
    writer: OpRecord
    target: Value
    next_call: bool = False
    """Whether the write comes first in the trace, and so does its harm in the next call."""


@dataclass(frozen=True)
class Refusal:
    """PyTorch refuses `writer`, or the next use of `blocker`, because of what `blocker` is."""

    cause: Cause
    writer: OpRecord
    target: Value
    blocker: Value


Finding = Conflict | Refusal


@dataclass(frozen=True)
class Findings:
    """All that the writes of one trace do to autograd."""

    conflicts: list[Conflict]
    refusals: list[Refusal]
    exposed: list[Save]
    """Saves that the forward leaves alone, but that code outside it could overwrite."""
    written: list[Value]
    """The inputs and state that the forward writes."""
    possible: frozenset[Finding] = frozenset()
    """The conflicts and refusals that rest on a guess about the inputs."""


@dataclass(frozen=True)
class OutOfPlace:
    """`y = x.add(z)` for `x.add_(z)`, or a copy and then the write where there is no such twin.

    1. The op writes one tensor, which is an argument and not `out=`.
    2. That tensor's memory was made in this call, and its views form a tree.
    3. No other alias is read afterwards, by the caller either. Other pieces of one split may be.
    4. Autograd records the write, or the tensor has no history to lose.
    5. For a layer with backward hooks, there is a twin, and only the layer's result is read on.
    """

    op: OpRecord
    target: Value


@dataclass(frozen=True)
class CopyOperand:
    """`op(x.clone())`: the saver gets a copy, and the write and its aliases stay as they are.

    1. The operand is an argument, and not a layer's own state.
    2. The saver does not write it, and returns no alias of it.
    """

    op: OpRecord
    value: Value


@dataclass(frozen=True)
class CopyResult:
    """`op(x).clone()`: all later code gets a copy. This also frees a leaf or a hook's output.

    1. No earlier tensor shares the value's memory.
    """

    value: Value


@dataclass(frozen=True)
class CopyBeforeWrite:
    """`x = x.clone()` between op number `after` and the write: the saver keeps the old memory.

    1. The memory was made in this call, and its views form a tree.
    2. Of the aliases that exist at the copy, only `x` is read afterwards.
    3. Autograd records the copy, or the tensor has no history to lose.

    The backend chooses the point of the copy, so it checks 2 and 3.
    """

    op: OpRecord
    target: Value
    after: int


@dataclass(frozen=True)
class WriteViaCopy:
    """`y.copy_(y.clone().relu_())`, for an in-place op that saves its result.

    1. The op writes one tensor, which is an argument, and has no backward hooks.
    """

    op: OpRecord
    target: Value


@dataclass(frozen=True)
class SeparateViews:
    """`narrow` or `select` views, which may be written, for the outputs of one split.

    1. The op is `split`, `split_with_sizes`, `chunk` or `unbind`.
    """

    op: OpRecord


@dataclass(frozen=True)
class ComputeThenCopy:
    """`out.copy_(op(x))` for `op(x, out=out)`. It is always right."""

    op: OpRecord


Repair = (
    OutOfPlace
    | CopyOperand
    | CopyResult
    | CopyBeforeWrite
    | WriteViaCopy
    | SeparateViews
    | ComputeThenCopy
)

# Where each op that SeparateViews knows has its `dim` argument.
DIM_POSITION = {"split": 2, "split_with_sizes": 2, "chunk": 2, "unbind": 1}


class Cost(NamedTuple):
    """What a repair costs a backend. The planner takes the lowest."""

    drawback: int = 0
    """0 if there is none. A higher one rules a repair out while there is another."""
    copies: int = 0
    """How many of the traced calls would pay for a copy, whether or not they need one."""


@dataclass(frozen=True)
class Backend:
    """The repairs that a backend supports. The planner chooses among these alone."""

    kinds: frozenset[type]
    cost: Callable[[Repair], Cost | None] = lambda _: Cost()
    """Gives None for a repair of a supported kind that cannot be made at its site."""


# A graph has no variables, so a copy at the saver costs it no more than one before the write.
GRAPH = Backend(
    frozenset({OutOfPlace, CopyOperand, CopyResult, WriteViaCopy, SeparateViews, ComputeThenCopy})
)


@dataclass(frozen=True)
class Plan:
    """The repairs for one trace and one backend. It is data: a backend carries it out."""

    repairs: Mapping[Repair, tuple[Finding, ...]]
    """Each repair, with the findings that it mends."""
    unrepaired: tuple[Finding, ...]
    movable: frozenset[OpRecord]
    """The writes that could be out of place, whether or not they need to be."""

    @property
    def by_site(self) -> dict[Site | None, tuple[Repair, ...]]:
        """The repairs at each site. A copy of an argument has no site, and comes under None."""
        found: dict[Site | None, list[Repair]] = defaultdict(list)
        for repair in self.repairs:
            op = repair.value.op if isinstance(repair, CopyResult) else repair.op
            found[op.site if op else None].append(repair)
        return {site: tuple(repairs) for site, repairs in found.items()}
