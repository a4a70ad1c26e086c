"""The saved-tensor hooks of a scope. They run for every saved tensor, and copy none.

Hooks switch autograd's version check off, so `unpack` makes that check itself. A write that the
scope has missed therefore still ends in PyTorch's error.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...capture.recorded.events import running
from ...capture.recorded.evidence import note_save
from ...capture.recorded.monitor import version_message
from ...capture.recorded.saved import (
    OffloadedTensor,
    RecomputedTensor,
    SavedTensor,
    memory_at,
    track,
    track_now,
)
from ...compat import torch_private as private
from ...compat.torch_private import is_transformed, modes_active, torch_function_off, version_of
from ...effects.calls import tensors_in
from ...effects.tensors import PLAIN_TYPES, is_ordinary, root_of, shares_memory, storage_of
from ...errors import InplaceError
from ...ir.causes import Cause
from ...ir.rules import OUTSIDE_WRITE_CHOICES
from .copies import Copies, is_worth_protecting, protect, transformed_copy
from .policy import Policy, ScopeState

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

_BACKWARD_WRITE = Cause.BACKWARD_WRITE
# Autograd keeps a pack hook for as long as it keeps a tensor that the hook has packed.
_packs_in_use: weakref.WeakSet[Callable[[Tensor], Any]] = weakref.WeakSet()


def any_pack_is_in_use() -> bool:
    return bool(_packs_in_use)


def foreign_hooks(top: Hooks | None) -> Hooks | None:
    """The user's own hooks that are in force, where `top` are those at the top of the stack."""
    return top and getattr(top[0], "foreign", top)


class SavedTensorHooks:
    """Makes the hooks for one scope. It holds no tensor, because autograd's graph keeps it."""

    def __init__(self, state: ScopeState) -> None:
        self.policy, self.exposed, self.exported = state.policy, state.exposed, state.exported
        self.has_other_threads = any(m.has_other_threads for m in self.policy.monitors)
        self.run_log = self.policy.run_log
        self.may_be_sharded = private.may_be_sharded()
        self.recomputed: list[SavedTensor] = []
        self.on_complex: Callable[[], None] | None = None

    def over(self, foreign: Hooks | None) -> Hooks:
        """Only the innermost hooks run, so ours must call the user's, or would switch them off."""
        pack, unpack = self._own() if foreign is None else self._around(foreign)
        private.never_compile(pack, unpack)
        private.hide_from_checkpoints(pack, foreign)
        vars(pack).update(foreign=foreign, maker=self)
        _packs_in_use.add(pack)
        return pack, unpack

    def pop(self, also_wrapped: bool = False) -> None:
        """Takes these hooks off the stack. Those that wrap the user's end with the user's block."""
        while (top := private.top_hooks()) and getattr(top[0], "maker", None) is self:
            if foreign_hooks(top) and not also_wrapped:
                return
            private.pop_hooks()

    def register(self, saved: SavedTensor, tensor: Tensor) -> None:
        """Makes `saved`, the new record of `tensor`, known to the writes that follow."""
        track(saved)
        if self.policy.monitors:
            save, log = note_save(saved, tensor, self.has_other_threads), self.run_log
            if log is not None and log.is_awake:
                save.call = log.save(tensor)
        if tensor.is_complex() and self.on_complex is not None:
            self.on_complex()
        if running.on_save is not None:
            running.on_save(saved)
        if self.exposed is not None:
            self.exposed.add(saved)
        if self.may_be_sharded and saved.is_weight:
            self._follow_shard(saved, root_of(tensor))
        if self.policy.repairs and (self.exposed is not None or self.exported):
            self._protect_from_unseen(saved, tensor)

    def _follow_shard(self, saved: SavedTensor, weight: Tensor) -> None:
        """FSDP gathers a weight anew for backward, so it is the shard that must stay the same."""
        shard = private.sharded_original(weight)
        if shard is None:
            return
        if self.policy.outside_writes and saved.is_checked:
            saved.evidence = None
            saved.protect(Copies())
        elif self.policy.repairs and shard is not weight:
            saved.witness = SavedTensor(shard, repairs=True)

    def _protect_from_unseen(self, saved: SavedTensor, tensor: Tensor) -> None:
        """No mode sees NumPy or another process write, so what they can reach is copied at once."""
        storage = storage_of(tensor)
        if storage is None:
            return
        is_foreign = not storage.resizable() or (tensor.is_cpu and storage.is_shared())
        is_reachable = weakref.ref(storage) in self.exported or (
            self.exposed is not None and is_foreign
        )
        if is_reachable and is_worth_protecting(saved):
            protect([saved], memory_at(storage))

    def _own(self) -> Hooks:
        policy, register = self.policy, self.register
        repairs, monitors, exported = policy.repairs, policy.monitors, self.exported
        only_tracks = not (monitors or self.may_be_sharded) and self.exposed is None

        def pack(tensor: Tensor) -> SavedTensor:
            is_unwatched = only_tracks and not (exported or running.on_save or modes_active())
            if is_unwatched and _is_plain(tensor):  # Then `register` would do no more than this.
                track(saved := SavedTensor(tensor, repairs))
                return saved
            with torch_function_off():
                if is_transformed(tensor):
                    return self._pack_transformed(tensor)
                saved = SavedTensor(tensor, repairs)
                register(saved, tensor)
                return saved

        def unpack(saved: SavedTensor) -> Tensor:
            with torch_function_off():
                is_doubtful = monitors or saved.witness or version_of(saved.tensor) != saved.version
                tensor = _checked(saved, policy) if is_doubtful else saved.tensor
            if running.cause is _BACKWARD_WRITE and not private.backward_keeps_graph():
                saved.is_read = False  # If this backward writes to it, nothing needs a copy.
            return tensor

        return pack, unpack

    def _pack_transformed(self, tensor: Tensor) -> SavedTensor:
        """Inside `torch.func`, detaching an activation would cut it from the outer transforms."""
        if root_of(tensor).is_leaf:
            with private.transforms_off():
                inner = private.untransformed(tensor)
                saved = SavedTensor(inner, self.policy.repairs)
                self.register(saved, inner)
            saved.tensor, saved.version = tensor, version_of(tensor)
            return saved
        saved = SavedTensor(transformed_copy(tensor), self.policy.repairs)
        if not self.policy.repairs:
            with private.transforms_off():
                inner = private.untransformed(tensor)
                saved.witness = SavedTensor(inner, repairs=False)
                self.register(saved.witness, inner)
        return saved

    def _around(self, foreign: Hooks) -> Hooks:
        policy = self.policy
        is_recomputation = private.is_checkpoint_recomputation(foreign[0])

        def pack(tensor: Tensor) -> tuple[SavedTensor | None, Any]:
            # A selective checkpoint counts the ops of both passes, and must not see ours.
            if is_recomputation:
                with torch_function_off(), private.dispatch_modes_off():
                    saved = self._recomputed(tensor)
                return saved, foreign[0](saved.tensor)
            packed = foreign[0](tensor)
            with torch_function_off(), private.dispatch_modes_off():
                return self._offloaded(tensor, packed), packed

        def unpack(pair: tuple[SavedTensor | None, Any]) -> Tensor:
            saved, tensor = pair[0], foreign[1](pair[1])
            if not isinstance(saved, OffloadedTensor):
                return tensor
            with torch_function_off():
                # Hooks that hand back other memory have kept the values safe themselves.
                if not saved.lies_in(tensor):
                    return tensor
                if policy.repairs and saved.is_weight and saved.is_stale():
                    _checked(saved, policy)
                for monitor in policy.monitors:
                    monitor.check(saved)
                return saved.tensor if saved.is_copied else tensor

        return pack, unpack

    def _recomputed(self, tensor: Tensor) -> SavedTensor:
        saved = RecomputedTensor(tensor.detach(), self.policy.repairs)
        saved.is_leaf = tensor.is_leaf
        self.register(saved, tensor)
        if saved.evidence is not None:
            saved.evidence.tensor = tensor.detach()
            self.recomputed.append(saved)
        return saved

    def _offloaded(self, tensor: Tensor, packed: object) -> OffloadedTensor | None:
        kept = list(tensors_in(packed))
        is_moved = bool(kept) and not any(shares_memory(tensor, other) for other in kept)
        if is_moved or not is_ordinary(tensor) or storage_of(tensor) is None:
            return None
        saved = OffloadedTensor(tensor, self.policy.repairs)
        self.register(saved, tensor)
        if not (kept or saved.is_weight or saved.is_copied):
            track_now(saved)
            saved.let_go()
        return saved


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and not (is_transformed(tensor) or tensor.is_complex())


def _checked(saved: SavedTensor, policy: Policy) -> Tensor:
    """Makes the version check. Under a monitor, its error waits for the end of the pass."""
    record = saved.witness or saved
    is_repaired = saved.witness is not None and policy.keeps_going
    is_repaired |= policy.outside_writes and not record.is_read  # It was spared a copy.
    failure = None
    if record.is_stale() and not is_repaired:
        failure = version_message(record)
        if record.evidence is None:
            raise InplaceError(f"{failure} {OUTSIDE_WRITE_CHOICES}")
    for monitor in policy.monitors:
        monitor.check(record, failure)
    if record is saved and saved.evidence and saved.evidence.old_indices is not None:
        return saved.evidence.old_indices if failure else saved.tensor
    return saved.tensor
