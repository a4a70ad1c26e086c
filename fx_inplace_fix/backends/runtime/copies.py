"""Makes the copies that stand in for saved tensors. They are ordinary clones, on any device."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable
from contextlib import nullcontext

import torch
from torch import Tensor

from ...capture.recorded.saved import Memory, OffloadedTensor, SavedTensor, memory_at
from ...compat import torch_private as private
from ...effects.tensors import is_ordinary, is_parameter, root_of, same_values, span_of, storage_of
from ..graph.ops import copy_to_save


class Copies:
    """Copies the saved tensors of one storage, and each piece of it only once.

    A loop saves `weight.t()` in each turn, and a tied layer saves `weight` too. All of them become
    views of one copy.
    """

    def __init__(self, earlier: dict[object, weakref.ref[Tensor]] | None = None) -> None:
        self.made: dict[object, Tensor] = {}
        self.earlier = earlier
        """The copies of other calls, which serve again if the values are still the same."""

    def __call__(self, tensor: Tensor) -> Tensor:
        if private.is_transformed(tensor):
            return transformed_copy(tensor)
        # Backward may not read an inference tensor, and a selective checkpoint counts each op.
        ordinary = torch.inference_mode(False) if torch.is_inference_mode_enabled() else None
        with ordinary or nullcontext(), private.transforms_off(), private.dispatch_modes_off():
            return self._copy(tensor.detach())

    def _copy(self, tensor: Tensor) -> Tensor:
        if not is_ordinary(tensor) or tensor.is_quantized or not tensor.numel():
            return tensor.clone()
        start = tensor.dtype, tensor.is_conj(), tensor.is_neg(), tensor.storage_offset()
        span = span_of(tensor)
        if span > tensor.numel():  # A slice is copied without its gaps.
            return self._shared((*start, tensor.shape, tensor.stride()), tensor)[...]
        flat = self._shared((*start, span), tensor.as_strided((span,), (1,)))
        return flat.as_strided(tensor.shape, tensor.stride())

    def _shared(self, key: object, piece: Tensor) -> Tensor:
        if key not in self.made:
            known = self.earlier[key]() if self.earlier and key in self.earlier else None
            # A write through `.data` leaves the version alone, so only the values can tell.
            is_current = known is not None and same_values(known, piece)
            self.made[key] = known if known is not None and is_current else copy_to_save(piece)
            if self.earlier is not None:
                self.earlier[key] = weakref.ref(self.made[key])
        return self.made[key]


def transformed_copy(tensor: Tensor) -> Tensor:
    """A copy inside `torch.func`. Outer transforms need its history, and only this one's goes."""
    with torch.enable_grad():
        return tensor.clone().detach_()


def protect_from_outside(records: Iterable[SavedTensor]) -> None:
    """Copies the saved tensors that code outside a scope could still write.

    1. An activation that only autograd refers to needs no copy.
    2. A frozen weight gets none, and keeps the version check.
    3. Any other tensor gets one copy, which later calls share while its values stay the same.
    """
    by_storage: dict[torch.UntypedStorage | None, list[SavedTensor]] = defaultdict(list)
    for saved in filter(is_worth_protecting, list(records)):
        by_storage[storage_of(saved.alias())].append(saved)
    while by_storage:
        storage, group = by_storage.popitem()
        if storage is None:
            for saved in group:
                saved.protect(Copies())
        elif storage.nbytes() and not _is_private(storage, group):  # FSDP empties its storages.
            protect(group, memory_at(storage))


def protect(group: list[SavedTensor], memory: Memory) -> None:
    memory.copies = {key: copy for key, copy in memory.copies.items() if copy() is not None}
    copies = Copies(memory.copies)
    for saved in group:
        saved.evidence = None
        saved.protect(copies)
    memory.drop(set(group))


def is_worth_protecting(saved: SavedTensor) -> bool:
    is_freed = isinstance(saved, OffloadedTensor) and saved.is_freed()
    if is_freed or not saved.is_read:
        return False
    root = root_of(saved.alias())
    is_frozen = is_parameter(root) and not root.requires_grad
    return not (is_frozen or saved.is_stale())


def _is_private(storage: torch.UntypedStorage, group: list[SavedTensor]) -> bool:
    """Each record of an activation has a tensor of its own. A leaf's is the user's object."""
    if any(saved.is_leaf for saved in group):
        return False
    return storage.resizable() and private.tensors_using(storage) <= len(group)
