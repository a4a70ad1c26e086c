"""The evidence that `diagnose` keeps about each save and each write."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...compat.torch_private import version_of
from ...effects.calls import Args, Kwargs, Op
from ...ir.causes import Cause
from ...ir.site import Instruction, Spot, call_model, is_model_code
from .entries import Call

_INDICES = torch.int64, torch.int32
Stack = tuple[Instruction, ...]
"""Where each frame of the user's and of installed packages stands, the innermost first."""


@dataclass(slots=True, eq=False)
class ModuleCall:
    """The call of a module that an op is a part of."""

    module: nn.Module
    root: nn.Module
    """The outermost module that was running."""
    number: int
    """Which call of an outermost module this is a part of."""
    stack: Stack
    """Where that outermost module was called."""


@dataclass(slots=True, eq=False)
class Write:
    """One op's write to one tensor."""

    function: Op | str
    spot: Spot
    stack: Stack
    """Empty if the write reached no saved tensor."""
    within: ModuleCall | None
    cause: Cause | None
    """Set where the writer alone settles the cause, as a collective does."""
    optimizer: weakref.ref[Optimizer] | None
    is_recorded: bool


@dataclass(slots=True, eq=False)
class Save:
    """One op's save of one tensor, and what has happened to that tensor since."""

    tensor: Tensor | None
    """The tensor itself, and never a copy. None while the user's own hooks have it."""
    version: int
    function: Op | str | None
    spot: Spot
    stack: Stack
    """Where the outermost module was called, or else the op."""
    within: ModuleCall | None
    is_weight: bool
    is_activation: bool
    is_result: bool
    earlier_write: Write | None = None
    """For a weight, the last write to it before the save."""
    write: Write | None = None
    """The write to blame if the tensor has changed."""
    is_write_seen: bool = False
    """Whether that write raised the version, as one through `.data` does not."""
    call: Call | None = None
    """The saving call in the log of the run."""
    checksum: int | None = None
    """Of the saved values, if a write that leaves the version alone may have come since."""
    old_indices: Tensor | None = None
    """A copy of an integer tensor, because overwritten indices can crash a kernel."""

    def keep_indices(self) -> None:
        tensor = self.tensor
        if tensor is not None and self.old_indices is None and tensor.dtype in _INDICES:
            self.old_indices = tensor.clone()

    def has_moved(self) -> bool:
        """Whether the tensor's version has been raised since the save."""
        return self.tensor is not None and version_of(self.tensor) != self.version


class _Running(threading.local):
    """What this thread is in the middle of."""

    within: ModuleCall | None = None
    op: tuple[Op | None, Args, Kwargs] = None, (), {}
    """The running op and its arguments. Only a scope with a monitor notes them."""
    cause: Cause | None = None
    on_save: Callable[[Any], None] | None = None
    """Is shown each `SavedTensor` that the running op makes."""


running = _Running()


def stack_now() -> Stack:
    """Where the calling code stands."""
    stack = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (code := frame.f_code) is not call_model.__code__:
        if is_model_code(code.co_filename):
            stack.append((code, frame.f_lasti))
        frame = frame.f_back
    return tuple(stack)
