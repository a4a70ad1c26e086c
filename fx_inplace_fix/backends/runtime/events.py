"""What the observer notes about each save and each write."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...effects.tensors import is_ordinary, span_of
from ...ir.hazard import Cause
from ...ir.site import Spot


class ModuleCall(NamedTuple):
    module: nn.Module
    root: nn.Module
    """The outermost module that was running."""
    number: int
    """Which call of an outermost module this is a part of."""


@dataclass(slots=True, eq=False)
class Write:
    function: Any
    spot: Spot
    within: ModuleCall | None
    cause: Cause | None
    """Set where the writer alone settles the cause, as a collective does."""
    recorded: bool
    extent: range
    version: int
    seen: bool = False
    """Whether it raised the version counter of the tensor that it wrote."""


@dataclass(slots=True, eq=False)
class Epoch:
    """The time between two writes to one storage. Only live saves keep past epochs alive."""

    opened_by: Write | None = None
    closed_by: Write | None = None
    next: Epoch | None = None

    def later_writes(self) -> Iterator[Write]:
        epoch = self
        while epoch.closed_by is not None and epoch.next is not None:
            yield epoch.closed_by
            epoch = epoch.next


@dataclass(slots=True, eq=False)
class Saved:
    tensor: Tensor
    copy: Tensor | None
    """None if only the version matters, or can be had."""
    version: int
    epoch: Epoch
    function: Any
    spot: Spot
    within: ModuleCall | None
    is_weight: bool
    is_activation: bool
    is_result: bool
    loan: Any = None


def extent_of(tensor: Tensor) -> range:
    """The bytes of its storage between a tensor's first element and its last."""
    if not is_ordinary(tensor):
        return range(sys.maxsize)
    start, size = int(tensor.storage_offset()), tensor.element_size()
    return range(start * size, (start + span_of(tensor)) * size)
