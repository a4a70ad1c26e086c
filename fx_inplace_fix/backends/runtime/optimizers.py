"""Makes a fused optimizer's step count as a write, for the weights of converted models.

A fused kernel, like an optimizer that writes through `.data`, leaves the version alone. A step
between forward and backward would then give a wrong gradient in silence.
"""

from __future__ import annotations

import weakref
from functools import cache
from typing import Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ...capture.recorded.saved import memories_of
from ...compat import torch_private as private
from ...effects.calls import Args, Kwargs


class WeightOwner(Protocol):
    """A converted model, as the step hook sees it."""

    def weights(self) -> list[Tensor]:
        """The parameters that its calls may save without the guard."""


_owners: weakref.WeakSet[WeightOwner] = weakref.WeakSet()


def count_steps_of(owner: WeightOwner | None) -> None:
    """From now on, steps raise the versions of the weights of `owner`, and of guarded saves."""
    _register()
    if owner is not None:
        _owners.add(owner)


@cache
def _register() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
    if torch.compiler.is_compiling():
        return
    is_stock = type(optimizer).__module__.startswith("torch.optim.")
    groups = [group for group in optimizer.param_groups if group.get("fused") or not is_stock]
    if not groups:
        return
    with private.torch_function_off():
        owned = {id(weight) for owner in list(_owners) for weight in owner.weights()}
        stepped = [weight for group in groups for weight in group["params"] if _has_grad(weight)]
        torch.autograd.graph.increment_version(
            [weight for weight in stepped if id(weight) in owned or _is_saved_by_guard(weight)]
        )


def _has_grad(weight: Tensor) -> bool:
    return weight.is_leaf and weight.grad is not None


def _is_saved_by_guard(weight: Tensor) -> bool:
    return any(saved.repairs for memory in memories_of(weight) for saved in memory.saved())
