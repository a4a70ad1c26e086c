"""Sorts Python objects by where their state is, and whether it can be watched."""

from __future__ import annotations

import functools
import re
import types
from collections import OrderedDict, defaultdict
from typing import Any

import torch

from ...compat.new_types import FrozenDict, Sentinel
from ...compat.torch_private import OPERATORS
from ...ir.site import is_model_code
from .signature import CONSTANTS

_INERT = (
    *CONSTANTS,
    *OPERATORS,
    Sentinel,
    bytes,
    range,
    re.Pattern,
    torch.finfo,
    torch.iinfo,
    types.GenericAlias,
    types.UnionType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
)
_INERT_NAMES = {"ufunc", "_ArrayFunctionDispatcher", "_tuplegetter"}  # Of NumPy and named tuples.
# Bases whose state is all in plain sight.
_OPEN_BASES = (
    *(OrderedDict, defaultdict, dict, FrozenDict),
    *(list, tuple, set, frozenset, types.SimpleNamespace),
)
WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    slice: ("start", "stop", "step"),
    property: ("fget", "fset"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
}
STEADY_MODULES = "torch", "math", "_operator", "warnings"
LEGACY_TYPES = frozenset(
    name for name, value in vars(torch).items() if type(value) is type(torch.FloatTensor)
)
# The tracer knows these by name. Under another name, they would misread its stand-ins unnoticed.
KNOWN_BY_NAME = frozenset(map(id, (type, isinstance, getattr, hasattr)))
_PLAIN_STATE = CONSTANTS | {list, dict, set}


def is_inert(value: Any) -> bool:
    cls = type(value)
    if isinstance(value, _INERT) or cls.__name__ in _INERT_NAMES:
        return True
    return cls.__module__ == "typing" or any(base.__name__ == "generic" for base in cls.__mro__)


def has_hidden_state(value: Any) -> bool:
    """Whether it has state in slots or in C, as iterators and generators do."""
    cls = type(value)
    slots = (vars(base).get("__slots__", ()) for base in cls.__mro__)
    if any({*([s] if isinstance(s, str) else s)} - {"__dict__", "__weakref__"} for s in slots):
        return True
    base = next((base for base in _OPEN_BASES if isinstance(value, base)), object)
    return cls.__basicsize__ > base.__basicsize__ + 2 * tuple.__itemsize__ or (
        base is object and not hasattr(value, "__dict__") and cls is not object
    )


def may_be_added_to_torch(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        return is_model_code(value.__code__.co_filename)
    return type(value) in _PLAIN_STATE
