"""Saves and restores the Python state around a model, so that a trial run leaves no mark."""

from __future__ import annotations

import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from .places import Owner, owner_of
from .tensors import exact_copy, is_parameter, storage_of

_MISSING = object()


class Saved:
    """A shallow copy of a dict, list, set, deque, closure cell or class."""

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
    return ((id(item), item) for item in holder) if isinstance(holder, set) else enumerate(holder)


def store(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, type | types.CellType):
        setattr(holder, key, value)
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
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list | tuple | set | deque):
            pending += value
        elif isinstance(value, types.CellType):
            pending += [item for _, item in entries(value)]
        elif isinstance(value, types.MethodType):
            pending += [value.__func__, value.__self__]
        if not isinstance(value, type | Tensor) and not _is_machinery(value):
            pending += [getattr(value, "__dict__", None), type(value)]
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
        if not _is_users_class(value):
            return []
        named = [item for key, item in vars(value).items() if not key.startswith("__")]
        return [*value.__bases__, *named, vars(value).get("__call__")]
    if not isinstance(value, types.FunctionType):
        return []
    return [*(value.__closure__ or ()), *_globals_of(value).values()]


def _globals_of(function: types.FunctionType) -> dict[str, Any]:
    """An installed package's globals are its caches and registries, which must be left alone."""
    if owner_of(function.__code__.co_filename) is not Owner.USER:
        return {}
    names = names_in(function.__code__) & function.__globals__.keys()
    return {name: function.__globals__[name] for name in names}


def _is_users_class(value: Any) -> bool:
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
        if isinstance(holder, dict | list | deque | types.CellType):
            for key, item in list(entries(holder)):
                if (new := _replaced(item, replace)) is not item:
                    store(holder, key, new)


def _replaced(item: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    if type(item) is tuple:
        items = tuple(_replaced(part, replace) for part in item)
        return item if all(map(is_, items, item)) else items
    return replace(item) if isinstance(item, Tensor) else item


class Copies:
    """Gives each tensor one copy: a leaf stays a leaf, and tensors that share memory still do."""

    def __init__(self) -> None:
        self.tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self.storages: dict[Any, Tensor] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.tensors:
            copy = self._copy(tensor)
            self.tensors[id(tensor)] = tensor, copy
            self.tensors[id(copy)] = copy, copy
        return self.tensors[id(tensor)][1]

    def _copy(self, tensor: Tensor) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            return tensor.__deepcopy__({}) if is_parameter(tensor) else type(tensor)()
        if not tensor.is_leaf:
            return exact_copy(tensor).requires_grad_().clone()
        copy = self._values(tensor)
        if is_parameter(tensor):
            copy = nn.Parameter(copy, tensor.requires_grad)
        vars(copy).update(vars(tensor))
        return copy.requires_grad_(tensor.requires_grad)

    def _values(self, tensor: Tensor) -> Tensor:
        storage = storage_of(tensor) if type(tensor.data) is Tensor else None
        if storage is None or tensor.is_quantized or tensor.is_nested or tensor.is_conj():
            return exact_copy(tensor)
        if tensor.nbytes * 64 < storage.nbytes():  # A batch that was sliced from a whole data set.
            return exact_copy(tensor)
        key = storage, tensor.dtype
        if key not in self.storages:
            size = storage.nbytes() // tensor.element_size()
            self.storages[key] = tensor.detach().as_strided((size,), (1,), 0).clone()
        view = self.storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view.data


@contextmanager
def same_random_stream() -> Iterator[None]:
    numpy = sys.modules.get("numpy")
    python_state, numpy_state = random.getstate(), numpy and numpy.random.get_state()
    accelerator = torch.accelerator.current_accelerator()
    backend = accelerator and torch.get_device_module(accelerator)
    in_use = backend and getattr(backend, "is_initialized", lambda: True)()
    devices = range(torch.accelerator.device_count()) if in_use else []
    try:
        with torch.random.fork_rng(devices, device_type=accelerator.type if devices else "cpu"):  # type: ignore[union-attr]
            yield
    finally:
        random.setstate(python_state)
        if numpy:
            numpy.random.set_state(numpy_state)


@contextmanager
def sandbox(*roots: Any) -> Iterator[Copies]:
    """Lets `roots` run on copies of their tensors, and afterwards puts everything back."""
    found = list(reachable(roots, through_code=True))
    containers = dict, list, set, deque, types.CellType
    saved = [Saved(v) for v in found if isinstance(v, containers) or _is_users_class(v)]
    classes = [(v, type(v)) for v in found if isinstance(v, nn.Module)]  # Lazy layers change class.
    generators = [(v, v.get_state()) for v in found if isinstance(v, torch.Generator)]
    stored = [
        (function.__globals__, name, value)
        for function in found
        if isinstance(function, types.FunctionType)
        for name, value in _globals_of(function).items()
    ]
    copies = Copies()
    try:
        with same_random_stream(), torch.inference_mode(False), torch.enable_grad():
            replace_tensors(found, copies)
            for table, name, value in stored:
                table[name] = copies(value) if isinstance(value, Tensor) else value
            yield copies
    finally:
        for copy in saved:
            with suppress(TypeError, AttributeError):  # A frozen container cannot have changed.
                copy.restore()
        for table, name, value in stored:
            table[name] = value
        for module, cls in classes:
            module.__class__ = cls
        for generator, state in generators:
            generator.set_state(state)
