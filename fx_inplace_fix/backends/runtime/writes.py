"""The one repair for a write that overwrites saved tensors: copy them first, and then write.

    y = x.exp()     # saves y by reference
    y += 1          # the record of y gets a clone, and the write lands in y as it always did

The write and its aliases stay as they are, so this is right on every path. It is sound if:

1. The write is seen before it happens. Any other write meets the version check.
2. The saved tensor is still at the version that was saved. A stale one keeps its error.
3. What the writing op saves for itself is copied too, as in `x[:2] *= x[2:]`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.optim import Optimizer

from ...capture.recorded.events import Write, running
from ...capture.recorded.evidence import note_exposure, note_write
from ...capture.recorded.saved import (
    Memory,
    OffloadedTensor,
    RereadTensor,
    SavedTensor,
    memories_of,
    memory_at,
    recent_records,
)
from ...compat import frames
from ...compat import torch_private as private
from ...compat.torch_private import version_of
from ...effects.calls import Op
from ...effects.tensors import (
    extent_of,
    is_ordinary,
    is_parameter,
    overlap,
    root_of,
    shares_memory,
    storages_of,
)
from ...ir.causes import Cause
from .copies import Copies, protect
from .policy import ScopeState
from .unhooked import adopt_before_write

T = TypeVar("T")
# Each write looks at the tensors that earlier ones have spared, so their number must be bounded.
_MOST_SPARED = 1


class PendingWrite:
    """One op that is about to write, and the saved tensors that it reaches."""

    def __init__(self, state: ScopeState, function: Op | str, cause: Cause | None = None) -> None:
        self.state, self.policy = state, state.policy
        self.function, self.cause = function, cause
        self.reached: list[tuple[SavedTensor, Memory, bool]] = []
        """Each saved tensor in the memory, and whether its repair was asked for."""
        self.targets: list[tuple[Tensor, int]] = []
        self.copies: dict[Memory, Copies] = {}
        self.copied: set[SavedTensor] = set()
        self.memories: list[Memory] = []
        self.is_recorded = False

    def run(
        self,
        op: Callable[[], T],
        targets: Sequence[Tensor],
        read: Sequence[Tensor] = (),
        index: Any = None,
    ) -> T:
        """Calls `op`, which writes to `targets` (or to `target[index]`), and also reads `read`."""
        with private.torch_function_off():
            tangents = _tangents_of(targets) if private.in_forward_mode() else []
            for target in (*targets, *tangents):
                self._prepare(target, index)
            saves_target = bool(tangents) or any(
                shares_memory(a, b) for a in read for b, _ in self.targets
            )
        outer = running.on_save
        try:
            if saves_target:
                running.on_save = lambda saved: self._on_save(saved, outer)
            result = op()
        finally:
            running.on_save = outer
        if self.reached or self.memories:
            with private.torch_function_off():
                self._settle()
        return result

    @cached_property
    def optimizer(self) -> Optimizer | None:
        return None if self.is_recorded else frames.running_optimizer()

    @cached_property
    def evidence(self) -> Write:
        optimizer = self.optimizer if self.memories or self.reached else None
        return note_write(
            self.function, self.cause, optimizer, self.is_recorded, bool(self.reached)
        )

    def keep_old_data(self, tensor: Tensor) -> None:
        """For `tensor.data = ...`, which only the records that hold this very object would feel."""
        for memory in _memories_before_write(self.state, tensor):
            for saved in memory.saved():
                if saved.alias() is not tensor or not saved.is_read or saved.is_stale():
                    continue
                is_asked = self._is_asked(saved)
                self.reached.append((saved, memory, is_asked))
                if is_asked:
                    saved.evidence = None
                self._blame(saved)
                if is_asked or self.policy.keeps_going:
                    saved.preserve(Tensor.detach)

    def _is_asked(self, saved: SavedTensor) -> bool:
        """An optimizer's step before backward is usually a bug, and is only repaired on request."""
        is_covered = self.policy.repairs and saved.repairs
        return is_covered and (self.policy.outside_writes or self.optimizer is None)

    def _prepare(self, target: Tensor, index: Any) -> None:
        if torch.nn.parameter.is_lazy(target):
            return
        for callback in list(self.state.before_write):
            callback(target, self.function)
        self.is_recorded |= target.requires_grad and torch.is_grad_enabled()
        memories = _memories_before_write(self.state, target)
        if not target.is_inference():
            self.targets.append((target, version_of(target)))
        if self.policy.monitors:
            # A later hazard may be about this write: a stale view, or a weight that is saved anew.
            known = [*map(memory_at, storages_of(target))] if self.is_recorded else memories
            self.memories += known
        for memory in memories:
            found = memory.saved()
            if found and not (private.may_be_sharded() and frames.is_inside_fsdp()):
                extent = _written_extent(target, index)
                for saved in found:
                    self._meet(saved, memory, extent)

    def _on_save(self, saved: SavedTensor, outer: Callable[[Any], None] | None) -> None:
        """An operand is saved before the write, and the result after it."""
        if outer is not None:
            outer(saved)
        for target, version in self.targets:
            if version_of(target) == version and shares_memory(saved.tensor, target):
                for memory in memories_of(target):
                    self._meet(saved, memory, extent_of(target))

    def _meet(self, saved: SavedTensor, memory: Memory, extent: range) -> None:
        if saved.is_stale():
            return memory.drop({saved})
        policy, is_asked = self.policy, self._is_asked(saved)
        # A backward that updates a weight or a buffer must reach the tensor itself.
        if running.cause is Cause.BACKWARD_WRITE and (saved.is_weight or saved.is_leaf):
            return None
        self.reached.append((saved, memory, is_asked))
        if saved.is_read and overlap(extent, extent_of(saved.alias())):
            if not is_asked:
                self._blame(saved)
            if is_asked or policy.keeps_going:
                self._copy(saved, memory, is_asked)
        if saved.evidence is not None and not (is_asked or policy.keeps_going):
            saved.evidence.keep_indices()
        return None

    def _blame(self, saved: SavedTensor) -> None:
        if saved.evidence is not None:
            note_exposure(saved)
            saved.evidence.write = saved.evidence.write or self.evidence

    def _copy(self, saved: SavedTensor, memory: Memory, is_asked: bool) -> None:
        if is_asked:
            saved.evidence = None
        saved.preserve(self.copies.setdefault(memory, Copies()))
        self.copied.add(saved)

    def _settle(self) -> None:
        """Autograd counts versions by storage, so a write also ages the tensors beside it."""
        for memory in self.memories:
            memory.last_write = self.evidence
        raises_version = any(version_of(target) != was for target, was in self.targets)
        done: dict[Memory, set[SavedTensor]] = {memory: set() for _, memory, _ in self.reached}
        spared = 0
        for saved, memory, is_asked in self.reached:
            save = saved.evidence
            if save is not None and not (is_asked or save.is_write_seen):
                # A tensor that other hooks have taken away has no version of its own to show.
                is_offloaded = isinstance(saved, OffloadedTensor) and save.write is self.evidence
                if save.has_moved() or (is_offloaded and raises_version):
                    save.write, save.is_write_seen = self.evidence, True
            is_repaired = is_asked or self.policy.keeps_going
            if saved.is_stale() and (is_repaired or not saved.is_checked):
                saved.excuse(is_asked)
                if is_repaired and saved.is_read and not isinstance(saved, RereadTensor):
                    spared += 1
                    if spared > _MOST_SPARED:
                        self._copy(saved, memory, is_asked)
            if saved in self.copied or saved.is_stale():
                done[memory].add(saved)
        for memory, records in done.items():
            memory.drop(records)


def preserve_recent(target: Tensor, operands: Sequence[object], may_copy: bool) -> bool:
    """The short way for the commonest write: to a whole activation, just after it was saved.

    Returns whether all is safe for the write. Otherwise nothing has been done.
    """
    is_whole = private.base_of(target) is None and is_ordinary(target)
    if not is_whole or private.is_transformed(target) or private.in_forward_mode():
        return False
    for operand in operands:
        if operand is target or type(operand) in (list, tuple):
            return False
    found = recent_records(target)
    if not found:
        return found is not None
    # `is_set_to` has no meta kernel, and does not compare the flag that `conj()` sets.
    if not may_copy or target.is_meta or target.is_complex() or private.is_unusual_dispatch():
        return False
    version, dtype = version_of(target), target.dtype
    for saved in found:
        tensor = saved.tensor
        is_usual = saved.repairs and saved.is_read and saved.version == version
        if not (is_usual and is_ordinary(tensor) and tensor.dtype is dtype):
            return False
        if not tensor.is_set_to(target):
            return False
    copy = tensor.clone()
    for saved in found:
        saved.take(copy)
    return True


def reaches_nothing(state: ScopeState, function: Op, target: Tensor) -> bool:
    """The short way for a write that autograd does not record, such as an optimizer's.

    Returns whether nothing is saved in the memory of `target`, so that the write can go ahead.
    """
    if target.is_inference() or private.in_forward_mode():
        return False
    memories = _memories_before_write(state, target)
    for memory in memories:
        if memory.saved():
            return False
    for memory in memories if state.policy.monitors else ():
        memory.last_write = note_write(function, None, None, is_recorded=False, hits=False)
    return True


def _memories_before_write(state: ScopeState, target: Tensor) -> list[Memory]:
    if state.policy.repairs:
        adopt_before_write(target)
    return memories_of(target)


def _tangents_of(targets: Sequence[Tensor]) -> list[Tensor]:
    """In forward-mode differentiation, a write also changes the tangent of its target."""
    with torch.no_grad():  # A stale view may not be recorded.
        tangents = [unpack_dual(target).tangent for target in targets]
    return [tangent for tangent in tangents if tangent is not None]


def _written_extent(target: Tensor, index: Any) -> range:
    """`table[3] = row` writes to one row. An index with tensors in it may write anywhere."""
    parts = index if type(index) is tuple else (index,)
    if index is None or not all(type(part) in (int, slice) or part is ... for part in parts):
        return extent_of(target)
    try:
        with private.dispatch_modes_off():
            return extent_of(target.detach()[index])
    except (IndexError, RuntimeError):  # The write itself will say what is wrong.
        return extent_of(target)


def assign_data(state: ScopeState, tensor: Tensor, data: Any, op: Callable[[], T]) -> T:
    """`tensor.data = data` leaves the old memory alone, so an alias of it saves a copy."""
    with private.torch_function_off():
        # An offloader takes a weight away in this manner, and brings it back for backward.
        is_move = not isinstance(data, Tensor) or not data.numel() or data.device != tensor.device
        is_move = is_move or (private.may_be_sharded() and frames.is_inside_fsdp())
        if not (is_move or torch.nn.parameter.is_lazy(tensor) or shares_memory(tensor, data)):
            PendingWrite(state, "an assignment to `.data`").keep_old_data(tensor)
    return op()


def export(state: ScopeState, tensor: Tensor) -> None:
    """`tensor` is handed to NumPy or DLPack. No mode will see a write, so this counts as one.

    Weights are left out, because logging them is common, and a copy of each would double them.
    """
    with private.torch_function_off():
        repairs = state.policy.repairs
        for memory in _memories_before_write(state, tensor):
            found = [saved for saved in memory.saved() if saved.is_read and not saved.is_stale()]
            for saved in found:
                note_exposure(saved)
            asked = [saved for saved in found if repairs and saved.repairs and not saved.is_weight]
            protect(asked, memory)
        if repairs and not is_parameter(root_of(tensor)):
            forget = state.exported.discard
            state.exported.update(weakref.ref(storage, forget) for storage in storages_of(tensor))
