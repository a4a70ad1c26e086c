"""Which Python variables hold which tensors at the moment of a write. Source edits need that."""

from __future__ import annotations

import gc
import sys
from collections import deque
from collections.abc import Iterator, Reversible
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from ...ir.site import call_model, is_model_code
from ...ir.trace import Variable
from .proxies import Proxies, has_attributes, is_proxy

_MOST = 256  # A larger structure is searched in part, which keeps tracing linear.
_CONTAINERS = list, tuple, deque, dict, set, frozenset
_OPAQUE = nn.Module, type, ModuleType, CodeType, FrameType


def model_frames() -> list[FrameType]:
    """The running frames of the user's code and of installed packages, innermost first."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not call_model.__code__:
        if is_model_code(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return frames


def variables_now(proxies: Proxies) -> list[Variable]:
    """For the model's frames, innermost first."""
    found = []
    for depth, frame in enumerate(model_frames()):
        for name, held, is_local in _variables_of(frame):
            inside, is_all = _proxies_in(held)
            if inside:
                values = [proxies[item].value for item in inside] if is_all else None
                is_tagged = any(map(has_attributes, inside))
                at = (frame.f_code, frame.f_lasti) if is_local and not is_tagged else None
                found.append(Variable(name, at, depth, values, isinstance(held, Tensor)))
    return found


def _variables_of(frame: FrameType) -> Iterator[tuple[str, Any, bool]]:
    """The locals, and the globals and module attributes that the frame's code names."""
    tables = [frame.f_globals]
    for name, held in frame.f_locals.items():
        if issubclass(type(held), nn.Module):
            tables.append(vars(held))
        else:
            yield name, held, True
    for table in tables:
        for name in table.keys() & frame.f_code.co_names:
            yield name, table[name], False


def _proxies_in(root: Any) -> tuple[list[Tensor], bool]:
    """Those that `root` keeps alive, as a closure or an iterator may, and whether that is all."""
    found: list[Tensor] = []
    seen: set[int] = set()
    is_all, pending = True, deque([root])
    while pending and len(seen) < _MOST:
        value = pending.popleft()
        kind = type(value)
        if issubclass(kind, Tensor):
            found += [value] if is_proxy(value) else []
        elif gc.is_tracked(value) and id(value) not in seen and not _is_opaque(kind):
            seen.add(id(value))
            if kind is FunctionType:  # Its globals lead into the whole process.
                pending += value.__closure__, value.__defaults__, value.__kwdefaults__
            elif issubclass(kind, _CONTAINERS) and len(value) > _MOST:
                items = value.values() if isinstance(value, dict) else value
                # The newest items, where there is an order.
                pending += islice(reversed(items) if isinstance(items, Reversible) else items, 64)
                is_all = False
            else:
                pending += gc.get_referents(value)
    return found, is_all and not pending


def _is_opaque(kind: type) -> bool:
    return issubclass(kind, _OPAQUE) or kind.__module__.startswith("fx_inplace_fix")
