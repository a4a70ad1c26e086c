"""A custom Function's backward that overwrites its incoming gradient, which another branch shares.

    def backward(ctx, grad):
        return grad.neg_()      # `a + Reverse.apply(b)` hands one tensor to both branches

The write runs as it is, so every alias inside the backward sees it. Afterwards the backward's
results move to memory of their own, and the shared gradient gets its old values back.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ....compat import torch_private as private
from ....effects.calls import Op, map_tensors, short_name
from ....effects.tensors import is_ordinary, shares_memory
from ....effects.writes import changes_shape
from ....ir.causes import Cause
from ....ir.rules import Rule
from ..policy import ScopeState

RULE = Rule(
    Cause.SHARED_GRADIENT,
    headline="{writer} overwrites an incoming gradient that another branch shares",
    by_hand=(
        "A backward must not write to the gradient that it is given, which other branches may "
        "share. Rewrite the op out of place, or begin with `grad = grad.clone()`."
    ),
    is_repaired=True,
)


class SharedGradients:
    """Watches the incoming gradients of one backward call."""

    def __init__(self, state: ScopeState, gradients: list[Tensor]) -> None:
        self.state = state
        self.watched = [(g, sharing) for g in gradients if (sharing := _sharing_of(g))]
        self.old_values: list[tuple[Tensor, Tensor]] = []

    def before_write(self, target: Tensor, function: Op) -> None:
        if not isinstance(function, str) and changes_shape(short_name(function)):
            return  # `unsqueeze_` and its kin overwrite no value.
        hit = [entry for entry in self.watched if shares_memory(entry[0], target)]
        self.watched = [entry for entry in self.watched if not shares_memory(entry[0], target)]
        for gradient, sharing in hit:
            monitors = self.state.policy.monitors
            if sharing == "certain" and not any(m.is_root_gradient(gradient) for m in monitors):
                self.state.found(RULE, gradient, function)
            if self.state.policy.may_repair:
                self.old_values.append((gradient, gradient.clone()))

    def restore(self, results: Any) -> Any:
        """Undoes the writes. Returns `results`, on memory that this does not touch."""

        def moved(result: Tensor) -> Tensor:
            is_undone = any(shares_memory(result, gradient) for gradient, _ in self.old_values)
            return result.clone() if is_undone else result

        results = map_tensors(moved, results) if self.old_values else results
        for gradient, values in self.old_values:
            gradient.detach().copy_(values)
        return results


def made_writable(gradient: Tensor) -> Tensor:
    """An expanded gradient refuses writes, and one with a history cannot be restored."""
    is_expanded = is_ordinary(gradient) and 0 in gradient.stride()
    return gradient.clone() if is_expanded or gradient.requires_grad else gradient


def _sharing_of(gradient: Tensor) -> str | None:
    """Whether other code holds this gradient: "certain", "possible", or None if none can."""
    if not is_ordinary(gradient):
        return None
    alone, base_alone = _references_when_alone()
    base = private.base_of(gradient)
    is_base_held = base is not None and private.references_to(base) > base_alone
    if private.references_to(gradient) > alone:
        return "certain"
    if base is not None and is_base_held:  # The pieces that `cat` hands back do not overlap.
        return "certain" if gradient.numel() == base.numel() else "possible"
    own_tensors = 1 if base is None else 2
    return "possible" if private.tensors_using(gradient.untyped_storage()) > own_tensors else None


@cache
def _references_when_alone() -> tuple[int, int]:
    """How often the engine itself holds a gradient and its base, measured on this release."""
    counts: list[int] = []

    class Probe(torch.autograd.Function):
        """Gets a view of a gradient that nothing else holds."""

        @staticmethod
        def forward(ctx: Any, tensor: Tensor) -> Tensor:
            return tensor.clone()

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> Any:
            counts.extend(map(private.references_to, (gradient, private.base_of(gradient))))  # type: ignore[arg-type]
            return gradient

    with torch.enable_grad(), private.dispatch_modes_off():
        leaf = torch.ones(2, 2, device="cpu", requires_grad=True)
        Probe.apply(leaf).view(4).neg().sum().backward()
    return counts[0], counts[1]
