"""Finds the variables that hold a written tensor, once for each situation in a run."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from torch import Tensor, nn

from ...compat.bytecode import waiting_variables
from ...ir.site import Instruction
from ..holders import Holder, holders_among, holders_in
from .entries import Held, Seen
from .stacks import Stacks
from .tensors import KnownTensors, memory_of

_MOST_SITUATIONS = 2_000


class HolderSearch:
    """A search takes milliseconds, so a write that repeats an earlier one takes its findings.

    It repeats one if the same chain of calls leads to it, and its target has as many references.
    The count tells the one layer whose output a hook keeps from the others of a `Sequential`.
    """

    def __init__(self, tensors: KnownTensors, stacks: Stacks) -> None:
        self._tensors, self._stacks = tensors, stacks
        self._found: dict[object, tuple[list[Held], object]] = {}

    def find(
        self, target: Tensor, seen: Seen, stack: Sequence[Instruction], model: nn.Module | None
    ) -> tuple[list[Held], bool]:
        """The holders of the memory of `target`, and whether the situation is new."""
        situation = sys.getrefcount(target), *[(id(code), offset) for code, offset in stack]
        if situation in self._found:
            return [Held(*held[:-1], [seen]) for held in self._found[situation][0]], False
        if len(self._found) >= _MOST_SITUATIONS or seen.memory is None:
            return [unknown_holder(seen)], False

        def shares_memory(tensor: Tensor) -> bool:
            return memory_of(tensor) is seen.memory

        frames = self._stacks.frames()
        frames = frames[len(frames) - len(stack) :]  # A Function's own are of no concern.
        holders = [*holders_in(frames, shares_memory)]
        if model is not None and target.requires_grad:
            holders += holders_among([*nn.Module.modules(model)], shares_memory)
        found = [self._held(holder) for holder in holders]
        # The code objects are kept, so that their ids stay theirs.
        self._found[situation] = found, stack
        return found, True

    def _held(self, holder: Holder) -> Held:
        at = holder.instruction
        # In `x + f(x)`, the sum sees what `f` writes, though no later code loads `x`.
        if at is not None and holder.name in waiting_variables(*at):
            at = None
        tensors = [self._tensors[tensor] for tensor in holder.tensors]
        return Held(holder.name, at, holder.depth, holder.is_tensor, tensors)


def unknown_holder(target: Seen, name: str = "other code") -> Held:
    return Held(name, None, 0, False, [target])
