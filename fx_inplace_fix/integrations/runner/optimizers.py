"""Follows the optimizers of a process, to know when its training loop has gone round."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook


class Optimizers:
    """Numbers each optimizer as it is made, and counts its steps.

    Args:
        on_step: Is called after each step, with the optimizer and its number.
    """

    def __init__(self, on_step: Callable[[Optimizer, int], None]) -> None:
        self.on_step = on_step
        self.numbers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self.steps: Counter[int] = Counter()

    def follow(self) -> None:
        """Takes effect for the rest of the process."""
        construct = Optimizer.__init__

        @wraps(construct)
        def construct_and_note(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            construct(optimizer, *args, **kwargs)
            self._number_of(optimizer)

        Optimizer.__init__ = construct_and_note  # type: ignore[assignment, method-assign]
        register_optimizer_step_post_hook(self._after_step)

    @property
    def have_gone_round(self) -> bool:
        """Whether each has stepped twice.

        A step does its harm in the backward pass after it, and a GAN's generator, or a loop that
        accumulates gradients, steps only now and then.
        """
        return all(self.steps[number] >= 2 for number in self.numbers.values())

    def _number_of(self, optimizer: Optimizer) -> int:
        number = self.numbers.setdefault(optimizer, len(self.steps) + 1)
        self.steps.setdefault(number, 0)
        return number

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        number = self._number_of(optimizer)
        self.steps[number] += 1
        self.on_step(optimizer, number)
