"""Makes a converted model safe through its other methods, such as `training_step` or `encode`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from ..ir.site import is_model_code
from .compiling import call_method_compiling


def own_methods(cls: type) -> set[str]:
    """The methods that the model's own classes define, apart from those of every module."""
    names = {name for base in cls.__mro__ for name in vars(base)}
    special = {name for name in names if name.startswith("__") or hasattr(nn.Module, name)}
    candidates = names - special | {"__call__"}
    return {name for name in candidates if _is_own(inspect.getattr_static(cls, name))}


def _is_own(member: object) -> bool:
    if not isinstance(member, FunctionType) or inspect.isgeneratorfunction(member):
        return False
    code = getattr(inspect.unwrap(member), "__code__", member.__code__)
    return is_model_code(code.co_filename)


def guarded_method(cls: type, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(cls, name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        own = functools.partial(getattr(cls, name), self)  # The class may be patched later.
        if torch.compiler.is_compiling():
            return call_method_compiling(self, own, args, kwargs)
        return self._fx.call_method(own, args, kwargs)

    return method


def bind_as_method(fixed: Any, instance: object, owner: type | None = None) -> Any:
    """`__get__` for a converted function, so that `@make_autograd_safe` can decorate a method."""
    defined_in = getattr(fixed.function, "__qualname__", "").rpartition(".")[0]
    is_method = any(base.__qualname__ == defined_in for base in type(instance).__mro__)
    return MethodType(fixed, instance) if is_method else fixed
