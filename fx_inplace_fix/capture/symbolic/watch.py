"""A profile function for the length of a trace. It sees what no torch function mode does."""

from __future__ import annotations

import dis
import sys
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from ...compat.torch_private import torch_function_off
from ...ir.site import is_model_code


class Watch:
    """Notes each variable whose `+=` may also meet a list or an array. No edit may change that."""

    def __init__(self) -> None:
        self.updated: dict[int, tuple[CodeType, set[str]]] = {}
        self.not_tensors: set[tuple[str, str, str]] = set()

    def __enter__(self) -> None:
        self.previous = sys.getprofile()
        sys.setprofile(self.on_event)

    def __exit__(self, *error: object) -> None:
        sys.setprofile(None)
        # cProfile installs a C function, which only its own `enable` can put back.
        getattr(self.previous, "enable", lambda: sys.setprofile(self.previous))()

    def on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event not in ("call", "return"):
            return
        code = frame.f_code
        if id(code) not in self.updated:
            self.updated[id(code)] = code, _updated_variables(code)
        for name in self.updated[id(code)][1]:
            kind = type(frame.f_locals.get(name))
            if hasattr(kind, "__iadd__") and not issubclass(kind, Tensor):
                self.not_tensors.add((code.co_filename, code.co_name, name))


def _updated_variables(code: CodeType) -> set[str]:
    if not is_model_code(code.co_filename):
        return set()
    pairs = pairwise(dis.get_instructions(code))
    stores = (b for a, b in pairs if a.opname == "BINARY_OP" and a.argrepr.endswith("="))
    return {store.argval for store in stores if store.opname in ("STORE_FAST", "STORE_DEREF")}


class paused:
    """A `with` block that is the tracer's own work, and not the model's."""

    def __enter__(self) -> None:
        self.profile = sys.getprofile()
        if isinstance(getattr(self.profile, "__self__", None), Watch):
            sys.setprofile(None)
        else:
            self.profile = None
        self.modes = torch_function_off()
        self.modes.__enter__()

    def __exit__(self, *error: object) -> None:
        self.modes.__exit__(None, None, None)
        if self.profile is not None:
            sys.setprofile(self.profile)
