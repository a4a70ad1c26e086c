"""Calls a layer on other tensors than its own, and without its hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..compat.torch_private import CHILDREN, TENSOR_TABLES


def stand_in(layer: nn.Module, swap: Callable[[Tensor], Tensor], **settings: Any) -> nn.Module:
    """A shallow copy of `layer` that holds `swap(tensor)` for each of its tensors."""
    copy = object.__new__(type(layer))
    state = vars(copy)
    state.update(vars(layer), **settings)
    state.pop("forward", None)
    for table in TENSOR_TABLES:
        state[table] = {name: t if t is None else swap(t) for name, t in state[table].items()}
    state[CHILDREN] = {name: stand_in(child, swap) for name, child in state[CHILDREN].items()}
    return copy
