"""The slots in which autograd's nodes keep their saved tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .lookup import exists, find

_RAW = "_raw_saved_"

CAN_HOOK_SLOTS = exists(
    find("_C._autograd.SavedTensor.data"), find("_C._functions.CopySlices._wrapped_node")
)
"""Torch 2.9 does not show what a slot holds, or the node behind a write to a view."""


def read_saved_tensors(node: Any) -> None:
    """Unpacks what `node` saved, which runs autograd's version check."""
    for name in dir(node):
        if name.startswith(_RAW):
            getattr(node, "saved_tensors" if name == f"{_RAW}tensors" else name[len("_raw") :])


def hook_saved_tensors(
    node: Any, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]
) -> None:
    """Registers the hooks on each tensor that `node` keeps by itself."""
    node = getattr(node, "_wrapped_node", None) or node
    if isinstance(node, BackwardCFunction):  # Hooks would hand a custom Function other objects.
        return
    for name in dir(node):
        for slot in _sound_slots(node, name) if name.startswith(_RAW) else ():
            slot.register_hooks(pack, unpack)


def _sound_slots(node: Any, name: str) -> list[Any]:
    """Those that have no hooks yet. Hooks on a stale one would take its error away."""
    try:
        found = getattr(node, name)
        slots = found if isinstance(found, tuple) else (found,)
        plain = [slot for slot in slots if slot.unpack_hook is None and slot.data is not None]
        if plain:
            getattr(node, name[len("_raw") :])
    except RuntimeError:  # It is stale, or a backward pass has freed it.
        return []
    return plain
