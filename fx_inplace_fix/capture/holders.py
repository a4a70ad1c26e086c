"""Which Python variables hold which tensors at the moment of a write. Source edits need that."""

from __future__ import annotations

import gc
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Reversible, Sequence
from itertools import islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..compat.torch_private import FORWARD_HOOKS, TENSOR_TABLES
from ..compat.variables import locals_of
from ..ir.site import Instruction, call_model, is_model_code

_MOST = 256  # A larger structure is searched in part, which keeps tracing linear.
_CONTAINERS = list, tuple, deque, dict, set, frozenset
_TABLES = dict, OrderedDict
_OPAQUE = nn.Module, type, ModuleType, CodeType, FrameType
_MODULE_INTERNALS = vars(nn.Module()).keys() - {*FORWARD_HOOKS, *TENSOR_TABLES}

Wanted = Callable[[Tensor], bool]


class Holder(NamedTuple):
    """A variable, and the wanted tensors that it keeps alive."""

    name: str
    instruction: Instruction | None
    """Where its frame is. None for a global or an attribute."""
    depth: int
    tensors: list[Tensor]
    is_all: bool
    """False if it holds so much that the search gave up."""
    is_tensor: bool


def model_frames(
    frame: FrameType | None, beyond: tuple[int, CodeType] | None = None
) -> list[FrameType]:
    """The frames of the user's code and of installed packages, from `frame` outwards.

    The list ends before the frame `beyond`, which is given by its id and its code.
    """
    frames = []
    while frame is not None and frame.f_code is not call_model.__code__:
        if is_model_code(frame.f_code.co_filename):
            if beyond is not None and id(frame) == beyond[0] and frame.f_code is beyond[1]:
                break
            frames.append(frame)
        frame = frame.f_back
    return frames


def holders_in(frames: Sequence[FrameType], is_wanted: Wanted) -> Iterator[Holder]:
    for depth, frame in enumerate(frames):
        for name, held, is_local in _variables_of(frame):
            tensors, is_all = _tensors_in(held, is_wanted)
            if tensors:
                at = (frame.f_code, frame.f_lasti) if is_local else None
                yield Holder(name, at, depth, tensors, is_all, issubclass(type(held), Tensor))


def holders_among(modules: Sequence[nn.Module], is_wanted: Wanted) -> Iterator[Holder]:
    """The attributes and forward hooks of `modules`, whether or not running code names them."""
    for module in modules:
        for name, held in list(vars(module).items()):
            # Most attributes are numbers, sizes and empty tables of hooks.
            is_empty = type(held) in _TABLES and not held
            if name not in _MODULE_INTERNALS and gc.is_tracked(held) and not is_empty:
                tensors, is_all = _tensors_in(held, is_wanted)
                if tensors:
                    yield Holder(name, None, 0, tensors, is_all, False)


def _variables_of(frame: FrameType) -> Iterator[tuple[str, object, bool]]:
    """The locals, and the globals and module attributes that the frame's code names."""
    is_script = frame.f_code.co_name == "<module>"  # Its globals are its locals.
    tables = [] if is_script else [frame.f_globals]
    for name, held in locals_of(frame).items():
        if issubclass(type(held), nn.Module):
            tables.append(vars(held))
        elif not is_script or name in frame.f_code.co_names:
            yield name, held, True
    for table in tables:
        for name in table.keys() & frame.f_code.co_names:
            yield name, table[name], False


def _tensors_in(root: object, is_wanted: Wanted) -> tuple[list[Tensor], bool]:
    """Those that `root` keeps alive, as a closure or an iterator may, and whether that is all."""
    found: list[Tensor] = []
    seen: set[int] = set()
    pending: deque[Any] = deque([root])
    is_all = True
    while pending and len(seen) < _MOST:
        value = pending.popleft()
        kind = type(value)
        if issubclass(kind, Tensor):
            found += [value] if is_wanted(value) else []
        elif gc.is_tracked(value) and id(value) not in seen and not _is_opaque(kind):
            seen.add(id(value))
            if kind is FunctionType:  # Its globals lead into the whole process.
                pending += value.__closure__, value.__defaults__, value.__kwdefaults__
            elif kind in _CONTAINERS and len(value) > _MOST:
                items = value.values() if isinstance(value, dict) else value
                # The newest items, where there is an order.
                pending += islice(reversed(items) if isinstance(items, Reversible) else items, 64)
                is_all = False
            else:
                referents = gc.get_referents(value)
                pending += referents[-4 * _MOST :]
                is_all &= len(referents) <= 4 * _MOST
    return found, is_all and not pending


def _is_opaque(kind: type) -> bool:
    return issubclass(kind, _OPAQUE) or str(kind.__module__).startswith("fx_inplace_fix")
