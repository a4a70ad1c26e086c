"""The changes that a plan can make to a graph. Each lists when it is right."""

from __future__ import annotations

from dataclasses import dataclass

from .trace import OpRecord, Value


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


Repair = OutOfPlace | CopyOperand | CopyResult | WriteViaCopy | SeparateViews | ComputeThenCopy

# Where each op that SeparateViews knows has its `dim` argument.
DIM_POSITION = {"split": 2, "split_with_sizes": 2, "chunk": 2, "unbind": 1}
