"""Lets a model run on copies of its tensors, and afterwards puts everything back."""

from __future__ import annotations

import random
import sys
import types
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..effects.tensors import is_parameter, storage_of, strided_copy
from .state import ShallowCopy, globals_of, has_slots, is_users_class, reachable, replace_tensors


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
            return strided_copy(tensor).requires_grad_().clone()
        copy = self._values(tensor)
        if is_parameter(tensor):
            copy = nn.Parameter(copy, tensor.requires_grad)
        self.tensors[id(tensor)] = tensor, copy  # An attribute may lead back to it.
        for name, value in vars(tensor).items():  # A backward may add to `weight.main_grad`.
            vars(copy)[name] = self(value) if isinstance(value, Tensor) else value
        return copy.requires_grad_(tensor.requires_grad)

    def _values(self, tensor: Tensor) -> Tensor:
        storage = storage_of(tensor) if type(tensor.data) is Tensor else None
        if storage is None or tensor.is_quantized or tensor.is_nested or tensor.is_conj():
            return strided_copy(tensor)
        if tensor.nbytes * 64 < storage.nbytes():  # A batch that was sliced from a whole data set.
            return strided_copy(tensor)
        key = storage, tensor.dtype
        if key not in self.storages:
            size = storage.nbytes() // tensor.element_size()
            self.storages[key] = tensor.detach().as_strided((size,), (1,), 0).clone()
        view = self.storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view.data


def _accelerator_in_use() -> str | None:
    """Its device type, such as "cuda". Asking an unused one for a generator would start it."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return None
    is_initialized = getattr(torch.get_device_module(accelerator), "is_initialized", lambda: True)
    return accelerator.type if is_initialized() else None


def device_generator_states() -> list[Tensor]:
    """The state of the generator of each accelerator in use."""
    if device_type := _accelerator_in_use():
        backend = torch.get_device_module(device_type)
        return [backend.get_rng_state(index) for index in range(torch.accelerator.device_count())]
    return []


def same_torch_stream() -> AbstractContextManager[None]:
    """Puts torch's generators back after the block, on the CPU and on each device in use."""
    if device_type := _accelerator_in_use():
        devices = range(torch.accelerator.device_count())
        return torch.random.fork_rng(devices, device_type=device_type)
    return torch.random.fork_rng([], device_type="cpu")


@contextmanager
def same_random_stream() -> Iterator[None]:
    """Puts the generators of torch, Python and NumPy back after the block."""
    numpy = sys.modules.get("numpy")
    python_state, numpy_state = random.getstate(), numpy and numpy.random.get_state()
    try:
        with same_torch_stream():
            yield
    finally:
        random.setstate(python_state)
        if numpy:
            numpy.random.set_state(numpy_state)


@contextmanager
def sandbox(*roots: Any) -> Iterator[Copies]:
    """Yields the copies, so that the caller can ask for those of its own tensors."""
    found = list(reachable(roots, through_code=True))
    containers = dict, list, set, deque, types.CellType
    holders = (v for v in found if isinstance(v, containers) or has_slots(v) or is_users_class(v))
    saved = [ShallowCopy(holder) for holder in holders]
    # Lazy layers change class. A weak proxy passes `isinstance`, but has none to set.
    classes = [(v, type(v)) for v in found if issubclass(type(v), nn.Module)]
    generators = [(v, v.get_state()) for v in found if isinstance(v, torch.Generator)]
    stored = [
        (function.__globals__, name, value)
        for function in found
        if isinstance(function, types.FunctionType)
        for name, value in globals_of(function).items()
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
