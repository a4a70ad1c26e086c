"""Keeps a tensor's present values, without a copy until something writes where that is possible."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter, eq
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...compat.torch_private import (
    data_address,
    is_lazy,
    is_transformed,
    lazy_clone,
    may_be_sharded,
    sharded_original,
    version_of,
)
from ...effects.tensors import PLAIN_TYPES, root_of, same_values

# The backward of `ctc_loss` crashes if the vector of losses that it saved is shared, so vectors of
# up to this length are copied at once.
LONGEST_COPIED_VECTOR = 2**16
_MIB = 2**20


def share(tensor: Tensor, sparingly: bool = False) -> Tensor | None:
    """A copy-on-write clone, or None where that is impossible or unsafe.

    A write copies the whole storage: for each row of a table, or a data set for one batch.
    `sparingly` leaves out such small parts, and short vectors.
    """
    try:
        if type(tensor) not in PLAIN_TYPES or not (tensor.is_cpu or tensor.is_cuda):
            return None
        storage = tensor.untyped_storage()
        if sparingly:
            whole, part = storage.nbytes(), tensor.nbytes
            is_part = whole > 2 * part and (version_of(tensor) or whole > _MIB and whole > 4 * part)
            if is_part or (tensor.ndim == 1 and is_short_vector(tensor)):
                return None
        # Memory that NumPy can see is not resizable, and writes to it would copy nothing.
        return lazy_clone(tensor) if storage.resizable() else None
    except RuntimeError:  # Sparse, pinned, shared or wrapped memory.
        return None


def is_short_vector(tensor: Tensor) -> bool:
    return tensor.ndim == 1 and tensor.numel() <= LONGEST_COPIED_VECTOR


def snapshot(tensor: Tensor) -> Tensor:
    """Call this with gradients off, as they are in a pack hook."""
    shared = share(tensor, sparingly=True)
    if shared is not None:
        return shared
    if not is_transformed(tensor):
        return tensor.clone()
    with torch.enable_grad():  # Outer transforms need the history. Only this level's must go.
        return tensor.clone().detach_()


def differs(tensor: Tensor, copy: Tensor) -> bool:
    """Some kernels end the sharing just by reading, so moved memory alone proves nothing."""
    try:
        if type(tensor) in PLAIN_TYPES and data_address(tensor) == data_address(copy):
            return False
    except RuntimeError:  # It has no storage.
        pass
    return not same_values(tensor, copy)


def _is_shared(tensor: Tensor) -> bool:
    try:
        return type(tensor) in PLAIN_TYPES and is_lazy(tensor)
    except RuntimeError:  # It has no storage.
        return False


def unshare(tensor: Tensor) -> None:
    """Makes the memory ordinary again. Torch 2.14 cannot resize memory that is, or was, shared."""
    if _is_shared(tensor):
        tensor.data_ptr()


class Loan:
    """Unshares the memory of a buffer or an input when its last snapshot has gone."""

    __slots__ = ("__weakref__", "key", "storage")
    _open: ClassVar[dict[int, weakref.ref[Loan]]] = {}

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage, self.key = weakref.ref(storage), id(storage)
        self._open[self.key] = weakref.ref(self)

    @classmethod
    def of(cls, tensor: Tensor) -> Loan | None:
        if not _is_shared(tensor):
            return None
        storage = tensor.untyped_storage()
        reference = cls._open.get(id(storage))
        loan = reference() if reference else None
        return loan if loan is not None and loan.storage() is storage else Loan(storage)

    def __del__(self) -> None:
        self._open.pop(self.key, None)
        storage = self.storage()
        if storage is not None:
            storage.data_ptr()


class Seal:
    """Tells whether some tensors have changed, even by a write that autograd does not see."""

    def __init__(self, tensors: Sequence[Tensor], copy_if_needed: bool) -> None:
        self.copies: list[Tensor | None] = []
        # FSDP frees its gathered weights, and a copy would keep them. Their shards are watched.
        may_be_gathered = copy_if_needed or may_be_sharded()
        shards = [sharded_original(root_of(t)) for t in tensors] if may_be_gathered else None
        with torch.no_grad():
            if shards is None:
                self.copies = _share_all(tensors)
            else:
                copy = _keep if copy_if_needed else share
                self.copies = [copy(t) if s is None else None for t, s in zip(tensors, shards)]
                tensors = [t if s is None else s for t, s in zip(tensors, shards)]
        self.tensors, self.versions = tensors, list(map(version_of, tensors))
        self.loans = [Loan.of(tensor) for tensor in tensors if type(tensor) is Tensor]

    def broken(self) -> list[Tensor]:
        with suppress(TypeError, RuntimeError):  # Some tensor has no copy, or no address.
            addresses = map(data_address, self.tensors), map(data_address, self.copies)  # type: ignore[arg-type]
            if list(map(version_of, self.tensors)) == self.versions and all(map(eq, *addresses)):
                return []
        return [
            t for t, *was in zip(self.tensors, self.versions, self.copies) if _has_changed(t, *was)
        ]

    def __del__(self) -> None:
        self.copies = []  # Before the loans, so that unsharing has nothing to copy.


def _keep(tensor: Tensor) -> Tensor | None:
    """A copy to compare with later. A subclass, such as a quantized weight, gets none."""
    shared = share(tensor)
    return tensor.clone() if shared is None and type(tensor) in PLAIN_TYPES else shared


def _has_changed(tensor: Tensor, version: Any, copy: Any) -> bool:
    return version_of(tensor) != version or (copy is not None and differs(tensor, copy))


def _share_all(tensors: Sequence[Tensor]) -> list[Tensor | None]:
    """`share` for each, in a few passes in C where that is possible."""
    with suppress(RuntimeError):
        if (
            PLAIN_TYPES.issuperset(map(type, tensors))
            and all(map(attrgetter("is_cpu"), tensors))
            and all(map(torch.UntypedStorage.resizable, map(Tensor.untyped_storage, tensors)))
        ):
            return list(map(lazy_clone, tensors))
    return list(map(share, tensors))
