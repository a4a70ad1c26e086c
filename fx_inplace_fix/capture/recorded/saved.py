"""The tensors that autograd has saved, found by the memory that they are in.

Our pack hooks give autograd a `SavedTensor` to hold in place of each tensor. It refers to the
tensor's own memory, so saving copies nothing. Before a write, `memories_of(target)` finds the
records that the write could reach. The index refers to them weakly: they end with their graph.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from operator import call

import torch
from torch import Tensor, UntypedStorage, nn

from ...compat.locks import locked
from ...compat.torch_private import base_of, is_alias, references_to, tensors_using, version_of
from ...effects.tensors import same_values, storages_of
from .checksums import checksum_of
from .events import Save, Write

Copier = Callable[[Tensor], Tensor]
_filing = threading.RLock()  # Or another thread's write could pass a record that is half filed.


class SavedTensor:
    """One tensor that a backward pass will read."""

    is_checked = True
    """Whether plain PyTorch would compare versions before it reads this tensor."""
    is_read = True
    """False where backward needs no values, as for the statistics of a training BatchNorm."""
    is_copied = False
    evidence: Save | None = None
    """Where it was saved. Only `diagnose` pays for that."""
    witness: SavedTensor | None = None
    """The record whose version is checked in this one's place, such as that of a weight's shard."""

    def __init__(self, tensor: Tensor, repairs: bool) -> None:
        self.is_leaf = is_leaf = tensor.is_leaf
        # An op's result refers to the node that holds this record, which would never be freed.
        self.tensor = tensor if is_leaf else tensor.detach()
        self.version = version_of(tensor)
        base = base_of(tensor)
        self.kind = type(tensor if base is None else base)
        self.repairs = repairs
        """Whether it was saved in a converted model, or in `copy_on_write()`."""

    @property
    def is_weight(self) -> bool:
        return issubclass(self.kind, nn.Parameter)

    def alias(self) -> Tensor:
        """A tensor on the memory that backward will read."""
        return self.tensor

    def is_stale(self) -> bool:
        """Whether a write that nothing repaired has raised the version."""
        return version_of(self.alias()) != self.version

    def preserve(self, copy: Copier) -> None:
        """Keeps the present values for backward, because a write is about to destroy them."""
        self.take(copy(self.alias()))

    def take(self, copy: Tensor) -> None:
        """Holds `copy` in place of the tensor that was saved."""
        self.tensor, self.version, self.is_copied = copy, version_of(copy), True
        track(self)  # A backward that runs twice may write to the copy.

    def excuse(self, is_asked: bool) -> None:
        """Accepts the version after a write that has left the saved values alone."""
        self.version = version_of(self.tensor)
        if is_asked and self.evidence is not None:
            self.evidence.version = self.version

    def protect(self, copy: Copier) -> None:
        """Keeps the present values, because code that we will not see may write later."""
        self.preserve(copy)


class OffloadedTensor(SavedTensor):
    """A tensor that the user's own hooks have packed, and may have moved off the device.

    A reference would keep the memory that those hooks mean to free. So this notes where an
    activation lies, and looks there only if a write shows that the memory is still in use.
    """

    is_checked = False

    def __init__(self, tensor: Tensor, repairs: bool) -> None:
        super().__init__(tensor, repairs)
        self.storage = weakref.ref(tensor.untyped_storage())

    def lies_in(self, tensor: Tensor) -> bool:
        """Whether `tensor` is on the memory that was saved."""
        return self.storage() in storages_of(tensor)

    def is_freed(self) -> bool:
        return self.storage() is None

    def let_go(self) -> None:
        tensor = self.tensor
        if self.evidence is not None:
            self.evidence.tensor = None
        self.layout = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        del self.tensor

    def alias(self) -> Tensor:
        if not hasattr(self, "tensor"):
            storage, (dtype, *layout) = self.storage(), self.layout
            assert storage is not None  # The record was found through it.
            with torch.inference_mode(False):
                empty = torch.empty(0, dtype=dtype, device=storage.device)
                self.tensor = empty.set_(storage, *layout)  # type: ignore[call-overload]
            self.version = version_of(self.tensor)
        return self.tensor


class RecomputedTensor(SavedTensor):
    """A tensor that a checkpoint has recomputed, and will hand to backward past our hooks."""

    is_checked = False

    def preserve(self, copy: Copier) -> None:
        self.tensor.data = copy(self.tensor)  # The checkpoint holds this very object.
        self.version = version_of(self.tensor)


class AttributeTensor(SavedTensor):
    """A tensor that a custom Function keeps as `ctx.x = x`, where autograd never looks."""

    is_checked = False


class RereadTensor(SavedTensor):
    """A tensor that a checkpoint will read again where it is, so that a copy is of no use."""

    is_checked = False

    def __init__(self, tensor: Tensor, repairs: bool) -> None:
        super().__init__(tensor, repairs)
        self.is_overwritten = False
        self.old_values: Tensor | None = None

    def preserve(self, copy: Copier) -> None:
        self.is_overwritten = True

    def protect(self, copy: Copier) -> None:
        self.old_values = copy(self.tensor)

    def has_changed(self) -> bool:
        if self.is_overwritten or (self.witness or self).is_stale():
            return True
        if self.evidence is not None and self.evidence.checksum is not None:
            return checksum_of(self.tensor) != self.evidence.checksum
        return self.old_values is not None and not same_values(self.tensor, self.old_values)


class Memory:
    """What is known about one storage."""

    __slots__ = ("copies", "last_write", "records", "room")

    def __init__(self) -> None:
        self.records: list[weakref.ref[SavedTensor]] = []
        self.room = 8
        self.last_write: Write | None = None
        self.copies: dict[object, weakref.ref[Tensor]] = {}
        """Copies that earlier calls made for writes from outside, for later calls to share."""

    def add(self, saved: SavedTensor) -> None:
        self.records.append(weakref.ref(saved))
        if len(self.records) > self.room:  # A weight is saved in each step, and outlives all.
            self.drop(set())

    def saved(self) -> list[SavedTensor]:
        found = dict.fromkeys(map(call, self.records))
        found.pop(None, None)
        return list(found)  # type: ignore[arg-type]

    @locked(_filing)
    def drop(self, done: set[SavedTensor]) -> None:
        """Forgets the records in `done`, and those that have ended."""
        self.records = [weakref.ref(saved) for saved in self.saved() if saved not in done]
        self.room = 2 * len(self.records) + 8


_memories: weakref.WeakKeyDictionary[UntypedStorage, Memory] = weakref.WeakKeyDictionary()
# Most models never write, so a record is filed under its storage only when some write asks.
_unfiled: list[weakref.ref[SavedTensor]] = []
_MOST_UNFILED, _RECENT = 2_000, 12


def track(saved: SavedTensor) -> None:
    _unfiled.append(weakref.ref(saved))
    if len(_unfiled) > _MOST_UNFILED:
        _file_all()


@locked(_filing)
def track_now(saved: SavedTensor) -> None:
    for storage in storages_of(saved.tensor):
        memory_at(storage).add(saved)


def memory_at(storage: UntypedStorage) -> Memory:
    return _memories.get(storage) or _memories.setdefault(storage, Memory())


def memories_of(tensor: Tensor) -> list[Memory]:
    """Those of its memories that have ever held a saved tensor."""
    if _unfiled:
        _file_all()
    return [memory for storage in storages_of(tensor) if (memory := _memories.get(storage))]


def is_saved(tensor: Tensor) -> bool:
    return any(memory.saved() for memory in memories_of(tensor))


def recent_records(tensor: Tensor) -> list[SavedTensor] | None:
    """All the records on the memory of `tensor`, if a look at the newest few can prove that.

    A write mostly follows its saver closely, and the storage knows how many tensors use it. That
    spares filing every record of the forward. `tensor` must be dense, and no leaf: then no record
    holds that very object.
    """
    storage = tensor.untyped_storage()
    others = tensors_using(storage) - 1
    # Autograd holds an input that it has saved without our hooks as the tensor itself.
    if storage in _memories or references_to(tensor) > 1:
        return None
    if not others:
        return []
    found: dict[int, SavedTensor] = {}
    for saved in map(call, _unfiled[: -_RECENT - 1 : -1]):
        if type(saved) is SavedTensor and is_alias(saved.tensor, tensor):
            if found.setdefault(id(saved.tensor), saved) is not saved:
                break  # Two records share one tensor, so the count proves nothing.
            if len(found) == others:
                return list(found.values())
    return None


def forget(storage: UntypedStorage) -> None:
    """Leaves the tensors in `storage` to autograd's version check."""
    _file_all()
    _memories.pop(storage, None)


@locked(_filing)
def _file_all() -> None:
    records = _unfiled.copy()
    for saved in filter(None, map(call, records)):
        if hasattr(saved, "tensor"):  # An offloaded one is filed already.
            for storage in storages_of(saved.tensor):
                memory_at(storage).add(saved)
    # They leave the list last, so that a thread which finds it empty can do without the lock.
    if _unfiled[:1] == records[:1]:  # Else a finalizer has come in between, and filed them.
        del _unfiled[: len(records)]
