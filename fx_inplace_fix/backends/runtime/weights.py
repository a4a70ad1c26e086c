"""Tells a forward's own writes to its weights, which are repaired, from an optimizer's."""

from __future__ import annotations

import weakref
from operator import call

from torch import Tensor

from ...compat.torch_private import data_address, replay_view, sharded_original, version_of
from ...effects.tensors import PLAIN_TYPES, storage_of
from ...errors import InplaceError
from ...ir.advice import OUTSIDE_WRITE_CHOICES, VERSION_ERROR
from .snapshots import differs

# A write to shared memory moves it, so the address shows the writes that the version misses.
State = tuple[int, int]


class Weights:
    """The parameters that one converted model has saved, and in which calls they were written.

    Only saved tensors keep this alive, because `swap_tensors` refuses a weakly referenced tensor.
    """

    def __init__(self) -> None:
        self.seen: dict[int, weakref.ref[Tensor]] = {}
        self.states: dict[int, State] = {}
        """As of the last start or end of a call."""
        self.written_before: dict[int, int] = {}
        """The last call before which a weight was written from outside."""
        self.written_in: dict[int, int] = {}
        self.copies: dict[int, Tensor] = {}
        self.calls = self.running = 0

    def plain_copy(self, view: Tensor, weight: Tensor) -> Tensor:
        """For memory that cannot be shared. One copy serves every step of a loop."""
        if storage_of(weight) is not None:  # No write will move it, so its version must tell.
            self.states.setdefault(id(weight), _state_of(weight))
        copy = self.copies.get(id(weight))
        if copy is None or differs(weight, copy):
            copy = self.copies[id(weight)] = weight.clone()
        same_view = copy if view is weight else replay_view(view, copy)
        return view.clone() if same_view is None else same_view

    def begin_call(self) -> None:
        self.running += 1
        if self.running == 1:
            self.calls += 1
            self._note_changes(self.written_before)

    def end_call(self) -> None:
        self.running -= 1
        if self.running == 0:
            self._note_changes(self.written_in)
            self.copies.clear()

    def check(self, copy: Tensor, view: Tensor, weight: Tensor, version: int, call: int) -> None:
        """Raises if a weight that was saved in call number `call` has been written from outside."""
        if version_of(view) == version and not differs(view, copy):
            return
        key = id(weight)
        is_own = self.running or (
            self.written_in.get(key, 0) >= call and self.states.get(key) == _state_of(weight)
        )
        if not is_own or self.written_before.get(key, 0) > call:
            raise outside_write_error(weight)

    def _note_changes(self, written: dict[int, int]) -> None:
        weights = [w for w in map(call, list(self.seen.values())) if w is not None]
        now = dict(zip(map(id, weights), zip(map(version_of, weights), map(data_address, weights))))
        if now != self.states:
            written.update({key: self.calls for key in now if now[key] != self.states.get(key)})
            for key in self.states.keys() - now.keys():  # These weights have gone.
                for table in self.seen, self.written_before, self.written_in:
                    table.pop(key, None)
            self.states = now


def _state_of(weight: Tensor) -> State:
    return version_of(weight), data_address(weight)


def watched_in_place_of(weight: Tensor) -> Tensor | None:
    """For a weight that must not be copied, the tensor whose version tells of a write.

    FSDP frees its gathered weights, and a copy would keep them. A subclass may be packed.
    """
    return weight if type(weight) not in PLAIN_TYPES else sharded_original(weight)


def outside_write_error(weight: Tensor) -> InplaceError:
    what = f"[{weight.type()} {list(weight.shape)}]"
    return InplaceError(f"{VERSION_ERROR}: the weight {what}. {OUTSIDE_WRITE_CHOICES}")
