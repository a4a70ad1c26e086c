"""Questions about the running code that only torch's own stack frames can answer."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

_OPTIMIZER_STEP = Optimizer.profile_hook_step(print).__code__
_MODULE_CALL = torch.nn.Module._call_impl.__code__


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def running_optimizer() -> Optimizer | None:
    """The optimizer whose `step` is running, unless that is only evaluating its closure."""
    for frame in _frames():
        if frame.f_code is _OPTIMIZER_STEP:
            return frame.f_locals["args"][0]
        if frame.f_code is _MODULE_CALL:
            break
    return None


def is_inside_module_call(*other_calls: object) -> bool:
    """Whether a module, or one of the code objects `other_calls`, is running."""
    return any(frame.f_code in (_MODULE_CALL, *other_calls) for frame in _frames())


def is_inside_fsdp() -> bool:
    """Whether FSDP itself is running, and not a model that it has called."""
    for name in map(_module_of, _frames()):
        if name.startswith("torch.distributed.fsdp."):
            return True
        if name.partition(".")[0] not in ("torch", "fx_inplace_fix", "contextlib"):
            break
    return False


def exported_call() -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The arguments of the model that `torch.export` is interpreting as a `GraphModule`.

    Export hands the graph its keywords by position, so their names are found here alone.
    """
    for frame in _frames():
        is_wrapper = frame.f_code.co_qualname.endswith("Wrapper.forward")
        if is_wrapper and _module_of(frame) == "torch.export._trace":
            args, kwargs = frame.f_locals["args"], frame.f_locals["kwargs"]
            return args[: len(args) - len(kwargs)], kwargs
    return None


def finish_interrupted_blocks(interrupt: BaseException) -> None:
    """Runs the clean-up of each `@contextmanager` that `interrupt` hit on its way in or out.

    Torch takes a mode off its stack in such a block. The generator would otherwise put the mode
    back when the traceback is dropped, long after we have removed it.
    """
    for frame, _ in traceback.walk_tb(interrupt.__traceback__):
        generator = getattr(frame.f_locals.get("self"), "gen", None) if _is_block(frame) else None
        if generator is not None and not generator.gi_running:
            generator.close()


def _is_block(frame: FrameType) -> bool:
    return frame.f_code.co_filename == contextlib.__file__
