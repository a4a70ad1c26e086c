"""Learns from one watched call where saves get overwritten, so that later calls act only there.

Saved-tensor hooks call Python twice for each saved tensor, and are most of what the guard costs.
In this forward, a planned call copies what `tanh` saves, and leaves the rest to autograd:

    state = torch.tanh(self.read(x) + self.carry(state))
    state *= 0.9

The mode still sees every write. A plan is only made if the watched call shows that it will hold:

1. Whatever shared the memory of a write was saved in that call, by an op that the mode saw.
2. Nothing needed all saves, as a custom Function, a checkpoint or an export to NumPy does.
3. The saved weights are the model's own, so that a step before backward is still noticed.
4. The call returned a tensor with a graph, which tells for how long its saves matter.

A later call that does otherwise is still right: it hooks the rest of its saves, and `unhooked.py`
finds those that it has passed by. The call after it is watched again.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from ...capture.recorded.autograd_graph import MAX_DEPTH
from ...capture.recorded.checksums import other_threads_may_write
from ...capture.recorded.events import running
from ...capture.recorded.saved import SavedTensor
from ...capture.symbolic.preconditions import Location
from ...compat import slots
from ...compat import torch_private as private
from ...effects.calls import Op
from ...effects.tensors import is_parameter, storage_of, storages_of
from .op_hooks import CallSite, call_site
from .scope import Scope
from .unhooked import UnhookedCall, has_room_for_call, has_unknown_holders, records_on
from .version_check import differentiable_outputs

Saver = tuple[Op, CallSite]
# Adopting reads all live objects, so a method that keeps surprising its plan goes without one.
_MOST_SURPRISES = 3


class SaverPlan:
    """What the calls of one method of one model have shown."""

    def __init__(self, model: nn.Module) -> None:
        self.model = weakref.proxy(model)
        self.savers: dict[Op, dict[CallSite, bool]] = {}
        self.weights: list[Location] = []
        self.is_current = False
        """Whether the last watched call has described all calls since."""
        self.surprises = 0 if slots.CAN_HOOK_SLOTS else _MOST_SURPRISES

    def run(self, scope: Scope, work: Callable[[], Any]) -> Any:
        """Calls `work` in `scope`: by the plan, or watched for one, or with every save hooked."""
        if self.surprises >= _MOST_SURPRISES or not _is_plain_call(scope):
            return scope.run(work, is_lazy=True)
        return self._planned(scope, work) if self.is_current else self._watched(scope, work)

    def _planned(self, scope: Scope, work: Callable[[], Any]) -> Any:
        found = (table.get(key) for table, key in self.weights)
        call = UnhookedCall([weight for weight in found if weight is not None], self._surprised)
        scope.mode.hook_only(self.savers)
        try:
            call.on_running_adoption = scope.mode.hook_all
            output = scope.run(work)
        finally:
            call.on_running_adoption = None
        if scope.state.needs_all_saves:
            self._surprised()
        call.watch(differentiable_outputs(output))
        return output

    def _watched(self, scope: Scope, work: Callable[[], Any]) -> Any:
        watch, first_node = _Watch(), private.next_node_number()

        def watched() -> Any:
            running.on_save = watch.on_save  # The scope puts the earlier one back.
            return work()

        scope.mode.notes_ops = True
        scope.state.before_write.append(watch.before_write)
        output = scope.run(watched)
        weights = self._locations_of(watch.weights)
        is_short = private.next_node_number() - first_node < MAX_DEPTH
        is_plain = watch.is_plain and not scope.state.needs_all_saves and is_short
        if is_plain and weights is not None and differentiable_outputs(output):
            self._add_sites(watch)
            self.weights, self.is_current = weights, True
        else:
            self.surprises += 1
        return output

    def _add_sites(self, watch: _Watch) -> None:
        for function, site in watch.hits:
            sites = self.savers.setdefault(function, {})
            is_always_overwritten = watch.saves[function, site] == watch.whole[function, site]
            sites[site] = is_always_overwritten and sites.get(site, True)

    def _surprised(self) -> None:
        self.surprises += self.is_current
        self.is_current = False

    def _locations_of(self, storages: weakref.WeakSet[UntypedStorage]) -> list[Location] | None:
        """Where the model keeps the parameters with this memory. None if one is not its own."""
        tables = map(private.parameter_table, self.model.modules() if storages else ())
        found: dict[UntypedStorage | None, list[Location]] = {}
        for table in tables:
            for key, weight in table.items():
                if weight is not None and not nn.parameter.is_lazy(weight):
                    found.setdefault(storage_of(weight), []).append((table, key))
        if not all(storage in found for storage in storages):
            return None
        return [location for storage in storages for location in found[storage]]


class _Watch:
    """Is shown each save and each write of one call, and counts the saves of each site."""

    def __init__(self) -> None:
        self.saves: Counter[Saver] = Counter()
        self.hits: set[Saver] = set()
        """The sites that have saved some memory which was then written."""
        self.whole: Counter[Saver] = Counter()
        """The saves that were the very activation which the write was to."""
        self.weights: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self.is_plain = True
        self._savers: weakref.WeakKeyDictionary[SavedTensor, Saver | None]
        self._savers = weakref.WeakKeyDictionary()

    def on_save(self, saved: SavedTensor) -> None:
        function, args, _ = running.op
        if function is not None:
            self._savers[saved] = saver = function, call_site()
            self.saves[saver] += 1
        if saved.is_weight:
            self.weights.update(storages_of(saved.tensor))
        # The op will save its weight too, as soon as its input requires grad.
        for weight in filter(is_parameter, args):
            self.weights.update(storages_of(weight))

    def before_write(self, target: Tensor, function: Op) -> None:
        self.is_plain = self.is_plain and not has_unknown_holders(target)
        for saved in records_on(target) if self.is_plain else ():
            # Each write has hooks on, so the statistics that a norm saves need no site.
            if not saved.is_read:
                continue
            self.is_plain &= saved in self._savers
            saver, self._savers[saved] = self._savers.get(saved), None  # It counts once.
            if saver is not None:
                self.hits.add(saver)
                self.whole[saver] += not saved.is_leaf and saved.tensor.numel() == target.numel()


def _is_plain_call(scope: Scope) -> bool:
    """Whether nothing around this call has a part in what autograd saves."""
    return (
        scope.outer is None
        and torch.is_grad_enabled()
        and not scope.policy.outside_writes
        and private.saves_plainly()
        and not scope.hooks.may_be_sharded
        and has_room_for_call()
        and _is_only_thread(threading.get_ident(), len(sys._current_frames()))
    )


@lru_cache(maxsize=1)
def _is_only_thread(thread: int, thread_count: int) -> bool:
    """Adopting must not meet a graph that another thread is using. The arguments key the cache."""
    return not other_threads_may_write()
