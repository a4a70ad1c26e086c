"""Keeps a tensor's present values, without a copy until something writes where that is possible."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from itertools import compress
from operator import ne

import torch
from torch import Tensor

from ..core.tensors import PLAIN_TYPES, is_parameter, root_of, same_values
from ..core.torch_private import (
    data_address,
    is_lazy,
    is_transformed,
    lazy_clone,
    memory_id,
    sharded_original,
    version_of,
)

# A write copies the whole storage, so a view of less than this part of it is copied at once.
SMALL_VIEW = 3
LARGEST_BATCH = 2**16


def share(tensor: Tensor, whole_storage: bool = True) -> Tensor | None:
    """A copy-on-write clone, or None where that is impossible or unsafe."""
    if type(tensor) in PLAIN_TYPES and (tensor.is_cpu or tensor.is_cuda):
        try:
            storage = tensor.untyped_storage()
            # Memory that NumPy can see is not resizable, and writes to it would copy nothing.
            if storage.resizable() and (
                whole_storage or tensor.nbytes * SMALL_VIEW >= storage.nbytes()
            ):
                return lazy_clone(tensor)
        except RuntimeError:  # Sparse, pinned, shared or wrapped memory.
            pass
    return None


def must_not_share(tensor: Tensor) -> bool:
    """The backward of `ctc_loss` crashes if the vector of losses that it saved is shared."""
    return tensor.dim() == 1 and tensor.numel() <= LARGEST_BATCH


def snapshot(tensor: Tensor) -> Tensor:
    """Call this with gradients off, as they are in a pack hook."""
    shared = None if must_not_share(tensor) else share(tensor, False)
    if shared is not None:
        return shared
    if not is_transformed(tensor):
        return tensor.clone()
    with torch.enable_grad():  # Outer transforms need the history. Only this level's must go.
        return tensor.clone().detach_()


def differs(tensor: Tensor, copy: Tensor) -> bool:
    """Some kernels end the sharing just by reading, so moved memory alone proves nothing."""
    is_shared = _is_shared(tensor) and data_address(tensor) == data_address(copy)
    return not (is_shared or same_values(tensor, copy))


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

    __slots__ = ("__weakref__", "storage")
    _open: weakref.WeakValueDictionary[int, Loan] = weakref.WeakValueDictionary()

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = weakref.ref(storage)

    @classmethod
    def of(cls, tensor: Tensor) -> Loan | None:
        if not _is_shared(tensor):
            return None
        storage = tensor.untyped_storage()
        loan = cls._open.get(memory_id(storage))
        if loan is None or loan.storage() is not storage:
            loan = cls._open[memory_id(storage)] = Loan(storage)
        return loan

    def __del__(self) -> None:
        storage = self.storage()
        if storage is not None:
            storage.data_ptr()


class Seal:
    """Tells whether some tensors have changed, even by a write that autograd does not see."""

    def __init__(self, tensors: Iterable[Tensor], copy_if_needed: bool) -> None:
        self.tensors: list[Tensor] = []
        self.copies: list[Tensor | None] = []
        with torch.no_grad():
            for tensor in tensors:
                root = root_of(tensor)
                # FSDP frees its gathered weights, and a copy would keep them.
                original = sharded_original(root) if is_parameter(root) else None
                copy = share(tensor) if original is None else None
                if copy is None and copy_if_needed and original is None:
                    copy = tensor.clone() if type(tensor) in PLAIN_TYPES else None
                self.tensors.append(tensor if original is None else original)
                self.copies.append(copy)
        self.versions = list(map(version_of, self.tensors))
        self.loans = [Loan.of(t) for t in self.tensors if not is_parameter(root_of(t))]

    def broken(self) -> list[Tensor]:
        bumped = map(ne, map(version_of, self.tensors), self.versions)
        changed = [
            seen or (copy is not None and differs(tensor, copy))
            for seen, tensor, copy in zip(bumped, self.tensors, self.copies)
        ]
        return list(compress(self.tensors, changed))

    def __del__(self) -> None:
        self.copies = []  # Before the loans, so that unsharing has nothing to copy.
