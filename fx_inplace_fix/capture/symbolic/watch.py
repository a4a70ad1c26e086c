"""A profile function for the length of a trace, and the line between our work and the model's."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

from torch import Tensor

from ...compat import patches
from ...compat.bytecode import updated_variables
from ...compat.torch_private import torch_function_off
from ...ir.site import call_model, is_model_code, is_ours

T = TypeVar("T")


class Watch:
    """Notes each variable whose `+=` may also meet a list or an array. No edit may change that."""

    def __init__(self) -> None:
        self.updated: dict[int, tuple[CodeType, set[str]]] = {}
        self.not_tensors: set[tuple[str, str, str]] = set()
        self.previous: Any = sys.getprofile()
        self.testing_type = False
        """Whether the model's code is inside a call of `isinstance`."""

    def __enter__(self) -> None:
        sys.setprofile(self.on_event)

    def __exit__(self, *error: object) -> None:
        sys.setprofile(None)
        if _is_c_profiler(self.previous):
            self.previous.disable()  # Python 3.12 refuses to enable it twice.
            self.previous.enable()
        else:
            sys.setprofile(self.previous)

    def on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event not in ("call", "return"):
            return
        code = frame.f_code
        if id(code) not in self.updated:
            names = updated_variables(code) if is_model_code(code.co_filename) else set()
            self.updated[id(code)] = code, names
        for name in self.updated[id(code)][1]:
            kind = type(frame.f_locals.get(name))
            if hasattr(kind, "__iadd__") and not issubclass(kind, Tensor):
                self.not_tensors.add((code.co_filename, code.co_name, name))


def _is_c_profiler(profiler: object) -> bool:
    """cProfile installs a C function, which only its own `enable` can put back."""
    return hasattr(profiler, "enable") and hasattr(profiler, "disable")


def can_watch() -> bool:
    """False under a profile function that could not be put back, such as torch.profiler's."""
    profiler = sys.getprofile()
    return profiler is None or callable(profiler) or _is_c_profiler(profiler)


def current_watch() -> Watch | None:
    watch = getattr(sys.getprofile(), "__self__", None)
    return watch if isinstance(watch, Watch) else None


class paused:
    """A `with` block that is the tracer's own work, and not the model's."""

    def __enter__(self) -> None:
        self.watch = current_watch()
        if self.watch is not None:
            sys.setprofile(None)
        self.modes = torch_function_off()
        self.modes.__enter__()

    def __exit__(self, *error: object) -> None:
        self.modes.__exit__(None, None, None)
        if self.watch is not None:
            sys.setprofile(self.watch.on_event)


def for_model(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Makes a call that the model asked for, so that an error in it counts as the model's."""
    return function(*args, **kwargs)


def is_our_fault(error: BaseException) -> bool:
    """Whether `error` came from this library's code, or from a call that it made for itself."""
    for frame, _ in reversed([*traceback.walk_tb(error.__traceback__)]):
        code = frame.f_code
        if code in (for_model.__code__, call_model.__code__) or is_model_code(code.co_filename):
            return False
        # A patch of torch only passes calls on.
        if is_ours(code.co_filename) and code.co_filename != patches.__file__:
            # A stand-in that lacks an attribute speaks for the real value.
            return not (isinstance(error, AttributeError) and code.co_name == "__getattr__")
    return False
