"""Whether a write's out-of-place form can take its place, as `x.add(y)` can for `x.add_(y)`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.torch_private import dispatch_modes_off, torch_function_off
from .calls import Args, Op, map_leaves, out_of_place
from .facts import Effects


@dataclass(slots=True)
class Layout:
    """What decides the dtype and strides of an op's result."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Layout | None:
        if tensor.layout is not torch.strided or tensor.is_nested:
            return None
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def miniature(self) -> Tensor:
        """Zeros with at most two elements along each dimension, which lie in the same order."""
        shape, strides = [min(size, 2) for size in self.shape], [0] * len(self.shape)
        step = 1
        for dim in sorted(range(len(shape)), key=lambda dim: (self.strides[dim], -dim)):
            if self.strides[dim]:
                strides[dim], step = step, step * max(shape[dim], 1)
        return torch.zeros(step, dtype=self.dtype, device="cpu").as_strided(shape, strides)


def gives_same_values(effects: Effects | None, on_cpu: bool) -> bool:
    if effects is None or not effects.writes or "no twin" in effects.traits:
        return False
    # Off the CPU, a fused out-of-place kernel may draw other random numbers.
    return on_cpu or "random" not in effects.traits


def keeps_layout(callee: Op, args: Args, kwargs: Mapping[str, Any]) -> bool:
    """Whether the twin gives the dtype and order of dimensions that the written tensor has.

    `args` and `kwargs` hold a `Layout` for each tensor. `half += float` stays half, for one, and
    `half + float` does not.
    """
    if isinstance(callee, nn.Module):  # Activations and dropout work element by element.
        return True
    twin = out_of_place(callee, kwargs)
    if twin is None or not args or not isinstance(args[0], Layout):
        return False
    with torch_function_off(), dispatch_modes_off(), torch.random.fork_rng([], device_type="cpu"):
        try:
            small, keywords = map_leaves(_miniature, (args, twin[1]))
            result = twin[0](*small, **keywords)
        except (RuntimeError, TypeError, IndexError, ValueError):  # It does not work in miniature.
            return False
        dense = torch.empty_like(small[0])
        strides = zip(result.shape, result.stride(), dense.stride())
        return result.dtype == dense.dtype and all(a == b or size == 1 for size, a, b in strides)


def _miniature(leaf: object) -> object:
    return leaf.miniature() if isinstance(leaf, Layout) else leaf
