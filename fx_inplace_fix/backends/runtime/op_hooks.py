"""The saved-tensor hooks of a planned call, which are on only while certain ops run."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, TypeVar

from torch import Tensor

from ...compat import torch_private as private
from ...effects.calls import Args, Kwargs, Op
from ...ir.site import is_model_code
from .hooks import Hooks

T = TypeVar("T")
CallSite = tuple[int, int]
"""The id of a code object, and an offset in it. Hashing the code itself would be slow."""


Savers = Mapping[Op, Mapping[CallSite, bool]]
"""The sites whose saves a write has reached, and whether it has overwritten every one of them."""


def call_site() -> CallSite:
    """The innermost instruction outside torch and this library."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and not is_model_code(frame.f_code.co_filename):
        frame = frame.f_back
    return (0, 0) if frame is None else (id(frame.f_code), frame.f_lasti)


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor


private.never_compile(_as_it_is)
_COPYING: Hooks = Tensor.clone, _as_it_is


class OpHooks:
    """Pushes hooks around single ops, until `hook_all` leaves them on."""

    def __init__(self, savers: Savers, recording: Hooks) -> None:
        self.savers, self.recording = savers, recording
        self.is_selective = True

    def run_saver(self, call: Callable[..., T], function: Op, args: Args, kwargs: Kwargs) -> T:
        """Runs an op that the plan names at some site.

        What is always overwritten is copied at once, which spares the write all its work. Autograd
        packs under `no_grad`, and nothing else holds that copy, so it needs no version check.
        """
        is_always_overwritten = self.savers[function].get(call_site())
        if is_always_overwritten is None:
            return call(function, args, kwargs)
        hooks = _COPYING if is_always_overwritten else self.recording
        try:
            private.push_hooks(*hooks)
            return call(function, args, kwargs)
        finally:
            private.pop_hooks()
            if not self.is_selective:
                private.push_hooks(*self.recording)

    def run_write(self, write: Callable[..., T], *args: Any) -> T:
        """A write may overwrite what it saves itself, so that is recorded at any site."""
        if private.top_hooks() is not None:
            return write(*args)
        try:
            private.push_hooks(*self.recording)
            return write(*args)
        finally:
            if self.is_selective:
                private.pop_hooks()

    def hook_all(self) -> None:
        if self.is_selective and private.top_hooks() is None:
            private.push_hooks(*self.recording)
        self.is_selective = False
