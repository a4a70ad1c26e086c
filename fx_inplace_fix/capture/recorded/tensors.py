"""Tells the tensors of a run apart, without a reference to any of them.

Even a weak reference to a tensor would be felt: `torch.utils.swap_tensors` refuses such a tensor.
So a tensor is known by its id, for as long as the tensor with that id is on the same storage.
"""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor, nn

from ...effects.tensors import storage_of
from ...ir.trace import UNKNOWN
from ..symbolic.signature import CONSTANTS
from .entries import MemoryId, Seen

_LONGEST_LIST = 64  # A longer list of numbers is data, and is not kept.


def memory_of(tensor: Tensor) -> MemoryId:
    storage = storage_of(tensor)
    return None if storage is None else weakref.ref(storage)


class KnownTensors:
    """Gives the one `Seen` of each tensor object."""

    def __init__(self) -> None:
        self._by_id: dict[int, Seen] = {}
        self._room = 16

    def get(self, tensor: Tensor) -> Seen | None:
        seen = self._by_id.get(id(tensor))
        if seen is None or seen.memory is None:
            return seen if storage_of(tensor) is None else None
        storage = seen.memory()
        return seen if storage is not None and storage is storage_of(tensor) else None

    def __getitem__(self, tensor: Tensor) -> Seen:
        return self.get(tensor) or self.add(tensor)

    def add(self, tensor: Tensor) -> Seen:
        """Takes `tensor` as a new object, whatever had its id before."""
        memory = memory_of(tensor)
        seen = self._by_id[id(tensor)] = Seen(
            memory,
            tensor.dtype,
            None if memory is None or tensor.is_nested else tensor.nbytes,
            tensor.requires_grad,
            tensor.is_leaf,
            type(tensor) is not Tensor and isinstance(tensor, nn.Parameter),
        )
        return seen

    def in_place_of(self, value: Any, found: list[tuple[Seen, Tensor]]) -> Any:
        """An argument with a `Seen` for each tensor. Those tensors are appended to `found`."""
        kind = type(value)
        if kind in CONSTANTS:
            return value
        if kind is Tensor or issubclass(kind, Tensor):
            seen = self.get(value) or self.add(value)
            found.append((seen, value))
            return seen
        if issubclass(kind, (list, tuple)):
            if len(value) > _LONGEST_LIST and not isinstance(value[0], Tensor):
                return UNKNOWN
            items = [self.in_place_of(item, found) for item in value]
            return items if kind is list else tuple(items)
        if kind is slice:
            return slice(*self.in_place_of((value.start, value.stop, value.step), found))
        if issubclass(kind, dict):
            return {key: self.in_place_of(item, found) for key, item in dict.items(value)}
        return UNKNOWN

    def forget_freed(self) -> None:
        if len(self._by_id) > self._room:
            known = self._by_id.copy().items()
            self._by_id = {key: s for key, s in known if s.memory and s.memory() is not None}
            self._room = 2 * len(self._by_id) + 16
