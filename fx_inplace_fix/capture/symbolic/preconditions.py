"""What must still be true for a traced graph to stand in for the forward."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain
from operator import attrgetter, call, is_, itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from ...compat.torch_private import (
    BACKWARD_HOOKS,
    COMPILED_CALL,
    FORWARD_HOOKS,
    GLOBAL_HOOKS,
)
from ...effects.tensors import storage_of
from ...ir.site import is_model_code

Location = tuple[Any, Any]  # A table and a key.

_all_hooks = itemgetter(*FORWARD_HOOKS, *BACKWARD_HOOKS)
_forward_hooks = itemgetter(*FORWARD_HOOKS)
_requires_grad = attrgetter("requires_grad")


class _Facts:
    """Facts of the form `ask(argument) == answer`, kept in columns so that `map` checks them."""

    def __init__(self) -> None:
        self.asks: list[Callable[[Any], Any]] = []
        self.arguments: list[Any] = []
        self.answers: list[Any] = []

    def add(self, ask: Callable[[Any], Any], argument: Any) -> None:
        self.asks.append(ask)
        self.arguments.append(argument)
        self.answers.append(ask(argument))

    def ask(self) -> Iterable[Any]:
        return map(call, self.asks, self.arguments)


class Preconditions:
    """Checked before every call, so each kind of fact is one pass in C."""

    def __init__(self) -> None:
        self.identical = _Facts()
        self.equal = _Facts()
        self.present = _Facts()
        self.frozen = _Facts()
        self.layouts = _Facts()
        self.empty: list[dict[Any, Any]] = [*GLOBAL_HOOKS]
        self.unhooked: list[dict[str, Any]] = []
        self.backward_hooked: list[dict[str, Any]] = []
        self.equal.add(call, torch.get_default_dtype)
        self.identical.add(_patch_of_modules, "__call__")
        self.identical.add(_patch_of_modules, "__getattr__")

    def called(self, module: nn.Module, hooked: bool) -> None:
        (self.backward_hooked if hooked else self.unhooked).append(vars(module))
        self.identical.add(vars(module).get, "forward")
        self.identical.add(vars(module).get, COMPILED_CALL)

    def tensor_at(self, location: Location) -> None:
        """Any tensor may take this place, but none that needs more gradients."""
        table, key = location
        (self.present if table[key].requires_grad else self.frozen).add(table.get, key)

    def layout_at(self, location: Location) -> None:
        self.layouts.add(_layout_at, location)

    def class_at(self, location: Location) -> None:
        self.identical.add(_class_at, location)

    def tied(self, locations: list[Location]) -> None:
        self.equal.add(_count_distinct, locations)

    def apart(self, locations: list[Location]) -> None:
        """No two of these tensors come to share memory."""
        self.equal.add(_count_storages, locations)

    def autocast_as_now(self) -> None:
        self.equal.add(_autocast_state, autocast_devices())

    def hold(self) -> bool:
        try:
            return (
                self._same_objects()
                and list(self.equal.ask()) == self.equal.answers
                and not any(chain.from_iterable(map(_all_hooks, self.unhooked)))
                and not any(chain.from_iterable(map(_forward_hooks, self.backward_hooked)))
                and not any(self.empty)
                and not any(map(_requires_grad, self.frozen.ask()))
                and None not in map(_requires_grad, self.present.ask())
                and list(self.layouts.ask()) == self.layouts.answers
            )
        except (AttributeError, LookupError, ValueError):  # What a fact asks about is gone.
            return False

    def forget_tensors(self) -> None:
        """Lets go of the tensors themselves, which `.to()` may replace."""
        self.present.answers.clear()
        self.frozen.answers.clear()

    def _same_objects(self) -> bool:
        facts = self.identical
        return all(map(is_, facts.ask(), facts.answers)) or all(
            map(_interchangeable, facts.ask(), facts.answers)
        )


def _interchangeable(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (int, float, str) and repr(a) == repr(b))


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad


def _layout_at(location: Location) -> tuple[Any, ...]:
    return layout_of(location[0][location[1]])


def _class_at(location: Location) -> type:
    return type(location[0][location[1]])


def _count_distinct(locations: list[Location]) -> int:
    return len({id(table[key]) for table, key in locations})


def _count_storages(locations: list[Location]) -> int:
    return len({storage_of(table[key]) for table, key in locations})


def autocast_devices() -> set[str]:
    return {"cpu", getattr(torch.accelerator.current_accelerator(), "type", "cpu")}


def _autocast_state(devices: set[str]) -> list[object]:
    """The dtypes count even while autocast is off: a region that names none takes them."""
    states = ((torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices)
    return [torch.is_autocast_cache_enabled(), *states]


def _patch_of_modules(name: str) -> object:
    """What other code has put in place of a method of `nn.Module`. Export does so for a while."""
    method = vars(nn.Module)[name]
    is_torchs = hasattr(method, "__code__") and not is_model_code(method.__code__.co_filename)
    return None if is_torchs else method
