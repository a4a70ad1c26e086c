"""Stand-ins, during a trace, for functions that would misread a symbol or hide a call."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from ...compat.patches import SET_ATTRIBUTE, Handler, Interception, assign_visibly
from ...ir.site import is_model_code
from .symbols import Symbol
from .watch import for_model


class PrivateGlobals:
    """Runs a forward with a copy of its globals, so that stand-ins never enter the real ones.

    The functions that the forward calls keep their own globals. There `len` of a tensor needs
    example inputs, and an `apply` that was bound earlier stops the trace.
    """

    def __init__(self) -> None:
        self.copies: dict[int, Any] = {}
        self.originals: dict[int, dict[str, Any]] = {}

    def around(self, forward: Any) -> Callable[..., Any]:
        if type(forward) is MethodType:
            return MethodType(self.around(forward.__func__), forward.__self__)
        if type(forward) is not FunctionType or not is_model_code(forward.__code__.co_filename):
            return forward
        table = self._copy_of(forward.__globals__)
        twin = FunctionType(
            forward.__code__, table, forward.__name__, forward.__defaults__, forward.__closure__
        )
        twin.__kwdefaults__ = forward.__kwdefaults__
        return twin

    def original_of(self, table: dict[str, Any]) -> dict[str, Any]:
        return self.originals.get(id(table), table)

    def _copy_of(self, table: dict[str, Any]) -> dict[str, Any]:
        if id(table) not in self.copies:
            stand_ins = {name: late_apply(value) or value for name, value in table.copy().items()}
            copy = self.copies[id(table)] = {"len": _length} | stand_ins
            self.originals[id(copy)] = table
        return self.copies[id(table)]


def late_apply(value: Any) -> Callable[..., Any] | None:
    """A stand-in for `sign = Sign.apply`, which was bound before `apply` was intercepted."""
    owner: Any = value.__self__ if type(value) in (MethodType, BuiltinMethodType) else None
    is_function = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    if is_function and value.__name__ == "apply":
        return lambda *args, **kwargs: owner.apply(*args, **kwargs)
    return None


def _length(value: Any) -> Any:
    """The builtin insists on an int, and so cannot give a symbol."""
    if isinstance(value, Symbol):
        return value.derive(len, value)
    return value.size(0) if isinstance(value, Tensor) else for_model(len, value)


def _math(original: Handler, *args: Any, **kwargs: Any) -> Any:
    symbol = next((arg for arg in args if isinstance(arg, Symbol)), None)
    if symbol is None or kwargs:
        return for_model(original, *args, **kwargs)
    return symbol.derive(original, *args)


def _sizes_as_tuple(skip: int) -> Handler:
    """Torch takes a symbol in first place for the whole shape, and rejects the sizes after it."""

    def handler(original: Handler, *args: Any, **kwargs: Any) -> Any:
        if len(args) > skip + 1 and isinstance(args[skip], Symbol):
            args = (*args[:skip], args[skip:])
        return for_model(original, *args, **kwargs)

    return handler


_FACTORIES = "zeros", "ones", "empty"
FUNCTION_SHIMS: dict[Interception, Handler] = {
    **{Interception(math, name): _math for name in ("sqrt", "log", "ceil", "floor", "prod")},
    **{Interception(torch, name): _sizes_as_tuple(0) for name in (*_FACTORIES, "rand", "randn")},
    **{Interception(Tensor, f"new_{name}"): _sizes_as_tuple(1) for name in _FACTORIES},
    Interception(Tensor, "expand"): _sizes_as_tuple(1),
    SET_ATTRIBUTE: partial(for_model, assign_visibly),
}
