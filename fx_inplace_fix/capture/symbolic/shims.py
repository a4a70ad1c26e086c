"""Stand-ins, during a trace, for functions that would misread a symbol or hide a read."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, get_args

import torch
from torch import Tensor

from ...compat.patches import Handler, Interception
from .proxies import is_proxy, may_be_parameter
from .result import Untraceable
from .state_tracker import StateTracker
from .symbols import Symbol
from .watch import paused

_PARAMETER = torch.nn.Parameter()


def builtin_shims(tracker: StateTracker) -> dict[str, Callable[..., Any]]:
    """These go into the globals of the model's code, where they shadow the builtins."""

    def by_name(builtin: Callable[..., Any]) -> Callable[..., Any]:
        def shim(owner: Any, name: str, *default: Any) -> Any:
            with paused():
                if isinstance(owner, Symbol):
                    owner.force()
                if is_proxy(owner) and not hasattr(Tensor, name):
                    raise Untraceable(f"it looks for `{name}` on a tensor")
                tracker.probe(owner, name)
            return builtin(owner, name, *default)

        return shim

    def on_known_value(builtin: Callable[..., Any]) -> Callable[..., Any]:
        def shim(value: Any, *rest: Any) -> Any:
            if isinstance(value, Symbol):
                value.force()
            with paused():
                if isinstance(value, Tensor) and any(map(_is_legacy_type, rest)):
                    raise Untraceable("it tests for a type such as `torch.FloatTensor`")
                tracker.pin(value)
            answer = builtin(value, *rest)
            if may_be_parameter(value) and answer != builtin(_PARAMETER, *rest):
                raise Untraceable("it asks whether a tensor is a parameter")
            return answer

        return shim

    def length(value: Any) -> Any:
        if isinstance(value, Symbol):
            return value.derive(len, value)
        return value.size(0) if isinstance(value, Tensor) else len(value)

    return {
        "getattr": by_name(getattr),
        "hasattr": by_name(hasattr),
        "isinstance": on_known_value(isinstance),
        "type": on_known_value(type),
        "len": length,
    }


def _is_legacy_type(classes: Any) -> bool:
    """These look at dtype and device without telling a torch function mode."""
    parts = classes if isinstance(classes, tuple) else get_args(classes)
    return isinstance(classes, type(torch.FloatTensor)) or any(map(_is_legacy_type, parts))


def _math(original: Handler, *args: Any) -> Any:
    symbol = next((arg for arg in args if isinstance(arg, Symbol)), None)
    return original(*args) if symbol is None else symbol.derive(original, *args)


def _sizes_as_tuple(skip: int) -> Handler:
    """Torch takes a symbol in first place for the whole shape, and rejects the sizes after it."""

    def handler(original: Handler, *args: Any, **kwargs: Any) -> Any:
        if len(args) > skip + 1 and isinstance(args[skip], Symbol):
            args = (*args[:skip], args[skip:])
        return original(*args, **kwargs)

    return handler


def _set_attribute(original: Handler, tensor: Tensor, name: str, value: Any) -> None:
    if name in ("real", "imag"):  # These two setters write without telling a torch function mode.
        getattr(tensor, name)[...] = value
    else:
        original(tensor, name, value)


_FACTORIES = "zeros", "ones", "empty"
FUNCTION_SHIMS: dict[Interception, Handler] = {
    **{Interception(math, name): _math for name in ("sqrt", "log", "ceil", "floor", "prod")},
    **{Interception(torch, name): _sizes_as_tuple(0) for name in (*_FACTORIES, "rand", "randn")},
    **{Interception(Tensor, f"new_{name}"): _sizes_as_tuple(1) for name in _FACTORIES},
    Interception(Tensor, "expand"): _sizes_as_tuple(1),
    Interception(Tensor, "__setattr__"): _set_attribute,
}
