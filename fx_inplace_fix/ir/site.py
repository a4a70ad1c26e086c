"""Where in the source something happens."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache
from types import CodeType, FrameType
from typing import Any, TypeVar

T = TypeVar("T")
Instruction = tuple[CodeType, int]
# A place that is cheap to take: the op's line, the user's own line, and the line inside torch.
Spot = tuple[Instruction | None, Instruction | None, Instruction | None]


@dataclass(frozen=True)
class Place:
    """The innermost line outside torch. Columns count UTF-8 bytes from 0, as in `ast`."""

    file: str
    line: int
    function: str = ""
    column: int | None = None
    end_line: int | None = None
    end_column: int | None = None
    caller: Place | None = field(default=None, compare=False)
    """The user's own calling line, if `file` belongs to an installed package."""
    inside: Place | None = field(default=None, compare=False)
    """The line inside torch that the call led to, such as an optimizer's update."""

    def __str__(self) -> str:
        if cell := cell_name(self.file):
            return f"{cell}, line {self.line}"
        return f"{shown_path(self.file)}:{self.line}"


class Owner(Enum):
    """Whose code a file holds. A hazard is blamed on the user's or an installed package's."""

    USER = "user"
    PACKAGE = "installed package"
    TORCH = "torch"
    PLUMBING = "this library, or Python's"


_TORCH = os.path.dirname(importlib.util.find_spec("torch").origin) + os.sep  # type: ignore
_LIBRARY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ", "<eval_with_key>")


@cache
def owner_of(file: str) -> Owner:
    """Whose code `file` holds, to judge by where it lies."""
    if file.startswith(_TORCH):
        return Owner.TORCH
    if is_ours(file):
        return Owner.PLUMBING
    if {"site-packages", "dist-packages"} & set(file.split(os.sep)):
        return Owner.PACKAGE
    return Owner.PLUMBING if file.startswith(_STANDARD) else Owner.USER


def is_model_code(file: str) -> bool:
    """Whether it is the user's or an installed package's, and not torch's or Python's."""
    return owner_of(file) in (Owner.USER, Owner.PACKAGE)


def is_ours(file: str) -> bool:
    """Whether `file` is a part of this library."""
    return file.startswith(_LIBRARY)


def path_in_torch(file: str) -> str:
    """The path of one of torch's files within that package, such as `optim/adam.py`."""
    return file.removeprefix(_TORCH).replace(os.sep, "/")


def shown_path(file: str) -> str:
    """`file`, relative to the working directory if it lies below it."""
    return file.removeprefix(os.getcwd() + os.sep)


def cell_name(file: str) -> str | None:
    """`Cell 7`, if `file` is the name under which a running IPython compiled that cell."""
    ipython = sys.modules.get("IPython")
    shell = getattr(ipython, "get_ipython", lambda: None)()
    label = shell and shell.compile.format_code_name(file)  # Such as ("Cell", "In[7]").
    number = label and re.search(r"\d+", label[1])
    return f"Cell {number[0]}" if number else None


def call_model(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Calls `function`. Places stop at this frame, so that our own caller is never blamed."""
    return function(*args, **kwargs)


def spot(frame: FrameType | None = None) -> Spot:
    """Where the running op was called from."""
    frame = frame or sys._getframe(1)
    op = inside = None
    while frame is not None and (code := frame.f_code) is not call_model.__code__:
        owner = owner_of(code.co_filename)
        if owner is Owner.USER:
            own = code, frame.f_lasti
            return (own, None, inside) if op is None else (op, own, inside)
        if op is None:
            if owner is Owner.PACKAGE:
                op = code, frame.f_lasti
            elif inside is None and owner is Owner.TORCH and code.co_name not in _DISPATCH:
                inside = code, frame.f_lasti
        frame = frame.f_back
    return op, None, inside


# These only pass a call on, so the line inside torch that matters is further out.
_DISPATCH = frozenset({"handle_torch_function", "wrapped", "wrapper", "_wrapped_call_impl"})


def place_of(taken: Spot) -> Place | None:
    """Looks up the lines of a spot. None if only torch's own code was running."""
    op, caller, inside = (instruction and place_at(*instruction) for instruction in taken)
    if op is None:
        return None
    return replace(op, caller=caller, inside=inside) if caller or inside else op


def here() -> Place | None:
    """The place of the code that has called into this library."""
    return place_of(spot())


# The source positions of recent code objects. The key is an id, because code objects from
# different files can compare equal.
_positions: dict[int, tuple[CodeType, list[tuple[int | None, ...]]]] = {}


def place_at(code: CodeType, offset: int) -> Place:
    """The source span of the instruction at `offset` in `code`."""
    known = _positions.get(id(code))
    if known is None:
        if len(_positions) > 512:
            _positions.clear()
        known = _positions[id(code)] = code, list(code.co_positions())
    line, end_line, column, end_column = known[1][max(offset, 0) // 2]
    line = line or code.co_firstlineno
    return Place(code.co_filename, line, code.co_name, column, end_line, end_column)
