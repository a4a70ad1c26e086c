"""Weightless copies of the modules that a run calls, which outlive them in the log.

A patch needs a layer's class, settings and place in its model to find the line that made it. By
then the script may have dropped the model, and the log must not be what keeps its weights alive.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ...compat.torch_private import CHILDREN, TENSOR_TABLES
from ...compat.variables import locals_of
from ..models import is_stock_layer
from ..symbolic.signature import CONSTANTS

_BLANK = vars(nn.Module())


@dataclass(frozen=True, slots=True)
class ModuleCopy:
    """What the log knows about one module."""

    original: weakref.ref[nn.Module]
    root: weakref.ref[nn.Module]
    """The model that it is a part of."""
    model: nn.Module
    """The copy of that model."""
    copy: nn.Module
    path: str
    is_layer: bool
    """Whether it is one of torch's layers, and so counts as one op."""


class ModuleCopies:
    """Finds the copy of a module for as long as that module lives."""

    def __init__(self) -> None:
        self._by_id: dict[int, ModuleCopy] = {}

    def known(self, module: nn.Module) -> ModuleCopy | None:
        copied = self._by_id.get(id(module))
        return copied if copied is not None and copied.original() is module else None

    def add(self, module: nn.Module, callers: Sequence[FrameType]) -> ModuleCopy:
        """Copies `module`, and the model around it, whose method may be among the `callers`."""
        owners = (owner for owner in map(_self_of, reversed(callers)) if owner is not None)
        holding = (o for o in owners if any(part is module for part in nn.Module.modules(o)))
        root = next(holding, module)
        self._copy(root, root, "", {})
        return self._by_id[id(module)]

    def _copy(
        self, module: nn.Module, root: nn.Module, path: str, done: dict[int, nn.Module]
    ) -> nn.Module:
        if id(module) in done:
            return done[id(module)]
        copy = done[id(module)] = _blank_like(module)
        state, original = vars(copy), vars(module)
        state.update({name: v for name, v in original.items() if type(v) in CONSTANTS})
        for table in TENSOR_TABLES:
            state[table] = {name: _emptied(t) for name, t in _items(original.get(table))}
        state[CHILDREN] = {
            name: self._copy(child, root, f"{path}.{name}".removeprefix("."), done)
            for name, child in _items(original.get(CHILDREN))
        }
        key, by_id = id(module), self._by_id
        alive = weakref.ref(module, lambda _: by_id.pop(key, None))
        is_layer = "forward" not in original and is_stock_layer(module)
        name = path or (type(module).__name__ if is_layer else "")
        by_id[key] = ModuleCopy(alive, weakref.ref(root), done[id(root)], copy, name, is_layer)
        return copy


def own_tensors(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """Like `named_parameters` and `named_buffers` together, at a fraction of their cost."""
    state = vars(module)
    for table in TENSOR_TABLES:
        for name, tensor in _items(state.get(table)):
            yield f"{prefix}.{name}".removeprefix("."), tensor
    for name, child in _items(state.get(CHILDREN)):
        yield from own_tensors(child, f"{prefix}.{name}")


def _items(table: object) -> list[tuple[str, Any]]:
    """A scripted module has other objects in place of its tables."""
    return (
        [item for item in table.items() if item[1] is not None] if isinstance(table, dict) else []
    )


def _blank_like(module: nn.Module) -> nn.Module:
    cls = type(module)
    is_safe = not (hasattr(cls, "__del__") or isinstance(module, torch.jit.ScriptModule))
    blank = object.__new__(cls if is_safe and cls.__new__ is object.__new__ else nn.Module)
    vars(blank).update(_BLANK)  # Its tables of hooks stay empty, so all copies share them.
    return blank


def _emptied(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=tensor.dtype, device="meta")


def _self_of(frame: FrameType) -> nn.Module | None:
    code = frame.f_code
    first = locals_of(frame).get(code.co_varnames[0]) if code.co_argcount else None
    return first if issubclass(type(first), nn.Module) else None  # type: ignore[return-value]
