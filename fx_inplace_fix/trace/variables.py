"""Which Python variables hold which tensors at the moment of a write. Source edits need that."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch import Tensor, nn

from ..core.places import Owner, call_model, owner_of
from .handles import Handles, is_handle
from .records import Value, Variable

_MOST = 64  # A larger container is taken to hold anything, which keeps tracing linear.


def variables_now(handles: Handles) -> list[Variable]:
    """For the model's frames, innermost first."""
    found, depth = [], 0
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not call_model.__code__:
        if owner_of(frame.f_code.co_filename) in (Owner.USER, Owner.PACKAGE):
            for name, held in frame.f_locals.items():
                inside = list(islice(_contents(held, 3), _MOST + 1))
                values: list[Value] = [handles[item].value for item in inside if is_handle(item)]
                if values:
                    known = None if len(inside) > _MOST else values
                    at = frame.f_code, frame.f_lasti
                    found.append(Variable(name, at, depth, known, isinstance(held, Tensor)))
            depth += 1
        frame = frame.f_back
    return found


def _contents(value: Any, depth: int) -> Iterator[Any]:
    kind = type(value)
    if issubclass(kind, Tensor):
        yield value
    elif (
        depth
        and not issubclass(kind, nn.Module | type)
        and not kind.__module__.startswith("fx_inplace_fix")
    ):
        items = value if issubclass(kind, list | tuple | dict) else getattr(value, "__dict__", ())
        for item in islice(items.values() if isinstance(items, dict) else items, _MOST + 1):
            yield from _contents(item, depth - 1)
