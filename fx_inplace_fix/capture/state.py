"""Walks, saves and restores the Python objects around a model."""

from __future__ import annotations

import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from operator import is_
from typing import Any

from torch import Tensor

from ..compat.new_types import FrozenDict
from ..ir.site import Owner, owner_of

_MISSING = object()


class ShallowCopy:
    """A shallow copy of a dict, list, set, deque, closure cell, class or object with slots."""

    def __init__(self, holder: Any) -> None:
        self.holder = holder
        self.items = dict(entries(holder))

    def restore(self) -> list[Any] | None:
        """Undoes any change. Returns the keys that changed, or None if nothing did."""
        holder, before, now = self.holder, self.items, dict(entries(self.holder))
        changed = [k for k in before | now if before.get(k, _MISSING) is not now.get(k, _MISSING)]
        if not changed:
            return None
        if isinstance(holder, list | deque | set):
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(before.values())
            return changed
        for key in changed:
            if key in before:
                store(holder, key, before[key])
            elif isinstance(holder, dict):
                del holder[key]
            elif isinstance(key, types.MemberDescriptorType):
                key.__delete__(holder)
            else:
                delattr(holder, key)
        return changed


def entries(holder: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(holder, dict):
        return holder.items()
    if isinstance(holder, type):
        return vars(holder).items()
    if isinstance(holder, types.CellType):
        return [] if holder == types.CellType() else [("cell_contents", holder.cell_contents)]
    if isinstance(holder, set):
        return ((id(item), item) for item in holder)
    return enumerate(holder) if isinstance(holder, list | deque) else _filled_slots(holder)


def has_slots(value: Any) -> bool:
    """Whether it keeps attributes outside a `__dict__`, as a `dataclass(slots=True)` does."""
    return hasattr(type(value), "__slots__") and not _is_machinery(value)


def _filled_slots(holder: Any) -> Iterator[tuple[types.MemberDescriptorType, Any]]:
    for base in type(holder).__mro__:
        # The slots of a converted model hold its graphs and plans, which are not the model's state.
        if "__slots__" not in vars(base) or base.__module__.startswith("fx_inplace_fix."):
            continue
        for member in vars(base).values():
            if isinstance(member, types.MemberDescriptorType):
                with suppress(AttributeError):  # The slot is empty.
                    yield member, member.__get__(holder)


def store(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, type | types.CellType):
        setattr(holder, key, value)
    elif isinstance(key, types.MemberDescriptorType):
        key.__set__(holder, value)  # A frozen dataclass refuses `setattr`.
    else:
        holder[key] = value


def reachable(roots: Iterable[Any], through_code: bool) -> Iterator[Any]:
    """Every object below `roots`. `through_code` adds what the user's functions and classes use."""
    seen: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if id(value) in seen or type(value) in (int, float, str, bool, type(None)):
            continue
        seen[id(value)] = value
        if isinstance(value, type | types.FunctionType | types.ModuleType):
            pending += _used_by(value) if through_code else ()
            if not through_code or isinstance(value, types.ModuleType):
                continue
        elif isinstance(value, dict | FrozenDict | types.MappingProxyType):
            pending += value.values()
        elif isinstance(value, list | tuple | set | frozenset | deque):
            pending += value
        elif isinstance(value, types.CellType):
            pending += [item for _, item in entries(value)]
        elif isinstance(value, types.MethodType):
            pending += [value.__func__, value.__self__]
        if not isinstance(value, type | Tensor) and not _is_machinery(value):
            pending += [getattr(value, "__dict__", None), type(value)]
            pending += [item for _, item in _filled_slots(value)] if has_slots(value) else ()
            pending += [getattr(value, n, None) for n in _PARTS.get(type(value).__name__, ())]
        yield value


_PARTS = {"partial": ("func", "args", "keywords"), "property": ("fget",)} | dict.fromkeys(
    ("staticmethod", "classmethod"), ("__func__",)
)


def _is_machinery(value: Any) -> bool:
    """Loggers, threads and files lead into the whole process, which is not the model's."""
    home = type(value).__module__.partition(".")[0]
    return home in sys.stdlib_module_names and home not in _PLAIN_HOMES


_PLAIN_HOMES = {"builtins", "collections", "types", "functools", "argparse"}


def _used_by(value: Any) -> list[Any]:
    if isinstance(value, type):
        if not is_users_class(value):
            return []
        named = [item for key, item in vars(value).items() if not key.startswith("__")]
        return [*value.__bases__, *named, vars(value).get("__call__")]
    if not isinstance(value, types.FunctionType):
        return []
    return [*(value.__closure__ or ()), *globals_of(value).values()]


def globals_of(function: types.FunctionType) -> dict[str, Any]:
    """An installed package's globals are its caches and registries, which must be left alone."""
    if owner_of(function.__code__.co_filename) is not Owner.USER:
        return {}
    names = names_in(function.__code__) & function.__globals__.keys()
    return {name: function.__globals__[name] for name in names}


def is_users_class(value: Any) -> bool:
    if not isinstance(value, type):
        return False
    methods = (item for item in vars(value).values() if isinstance(item, types.FunctionType))
    return any(owner_of(method.__code__.co_filename) is Owner.USER for method in methods)


def names_in(code: types.CodeType) -> set[str]:
    inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
    return set(code.co_names).union(*map(names_in, inner))


def replace_tensors(holders: Iterable[Any], replace: Callable[[Tensor], Tensor]) -> None:
    """Puts `replace(tensor)` for each tensor that sits directly in one of `holders`."""
    for holder in holders:
        if isinstance(holder, dict | list | deque | types.CellType) or has_slots(holder):
            for key, item in list(entries(holder)):
                if (new := _replaced(item, replace)) is not item:
                    store(holder, key, new)


def _replaced(item: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    if type(item) is tuple:
        items = tuple(_replaced(part, replace) for part in item)
        return item if all(map(is_, items, item)) else items
    if type(item) in (FrozenDict, types.MappingProxyType):
        table = {key: _replaced(part, replace) for key, part in item.items()}
        return item if all(map(is_, table.values(), item.values())) else type(item)(table)
    return replace(item) if isinstance(item, Tensor) else item
