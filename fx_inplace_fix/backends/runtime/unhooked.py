"""Finds, for a write that first runs late, the tensors that were saved without our hooks.

A planned call hooks only the savers that its plan names (see `savers.py`). Autograd keeps the rest
itself, with its own version check. A later write to one of those is still repaired:

1. Autograd's reference to the tensor shows in the use counts of its memory.
2. So a write whose counts we cannot explain first *adopts* all such tensors: it finds their slots
   in the autograd graph, and registers our hooks on each.
3. From then on they are ordinary records, and the write copies those that it would overwrite.
"""

from __future__ import annotations

import gc
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from ...capture.recorded.autograd_graph import MAX_DEPTH, nodes_since
from ...capture.recorded.saved import SavedTensor, memories_of
from ...compat import slots
from ...compat import torch_private as private
from ...effects.tensors import is_ordinary, root_of
from .hooks import SavedTensorHooks, any_pack_is_in_use
from .policy import Policy, ScopeState
from .version_check import MOST_WATCHED, VersionSnapshot, has_room_for_snapshot

_pending: weakref.WeakSet[UnhookedCall] = weakref.WeakSet()


class UnhookedCall(VersionSnapshot):
    """A planned call that is running, or whose graph awaits backward. That graph keeps it alive."""

    def __init__(self, weights: Sequence[Tensor], on_adoption: Callable[[], None]) -> None:
        super().__init__(weights, private.next_node_number())
        self.on_adoption, self.thread = on_adoption, threading.get_ident()
        self.on_running_adoption: Callable[[], None] | None = None
        """Is set while the call runs, and makes it hook the saves that are still to come."""
        _pending.add(self)

    def _check(self, gradients: Any) -> None:
        super()._check(gradients)
        if not self.outputs_left:
            _pending.discard(self)


def has_room_for_call() -> bool:
    return len(_pending) < MOST_WATCHED and has_room_for_snapshot()


def any_tensor_is_saved() -> bool:
    """Whether a graph that some scope has built may still await its backward pass."""
    return bool(_pending) or any_pack_is_in_use()


def adopt_before_write(target: Tensor) -> None:
    """Makes sure that each save of a planned call on the memory of `target` has a record."""
    if _pending and has_unknown_holders(target):
        adopt_all()


def records_on(tensor: Tensor) -> list[SavedTensor]:
    return [saved for memory in memories_of(tensor) for saved in memory.saved()]


def has_unknown_holders(target: Tensor) -> bool:
    """Whether anything but our records shares the memory of `target`, as a live view also does."""
    if not is_ordinary(target) or private.is_transformed(target):
        return True
    held = (getattr(saved, "tensor", target) for saved in records_on(target))
    known = [tensor for tensor in (target, *held) if private.is_alias(tensor, target)]
    tensors = {id(tensor): tensor for tensor in (*known, *map(root_of, known))}
    if private.tensors_using(target.untyped_storage()) != len(tensors):
        return True
    # A saved input is the tensor itself, and a view holds its base in the same way.
    views = Counter(id(private.base_of(tensor)) for tensor in tensors.values())
    return any(private.references_to(each) != 1 + views[key] for key, each in tensors.items())


def adopt_all() -> None:
    """Hooks what this thread's planned calls have saved. Another's may be in use just now."""
    calls = [call for call in _pending if call.thread == threading.get_ident()]
    if not calls:
        return
    hooks = SavedTensorHooks(ScopeState(Policy(repairs=True))).over(None)
    with private.torch_function_off(), private.transforms_off(), private.dispatch_modes_off():
        for node in _live_nodes(min(call.first_node for call in calls)):
            slots.hook_saved_tensors(node, *hooks)
    for call in calls:
        if call.on_running_adoption is not None:
            call.on_running_adoption()
        call.on_adoption()
        _pending.discard(call)


def _live_nodes(first: int) -> set[Node]:
    """Backward can only start at a tensor that is alive, and the collector knows all of those."""
    tensors = (each for each in gc.get_objects() if issubclass(type(each), Tensor))
    computed = (tensor for tensor in map(root_of, tensors) if not tensor.is_leaf)
    first = max(first, private.next_node_number() - MAX_DEPTH)
    return nodes_since(first, islice(computed, MAX_DEPTH))
