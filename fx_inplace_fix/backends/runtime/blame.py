"""For a saved tensor that has changed: which write did it, why, and what it is called."""

from __future__ import annotations

import sys
import threading
import weakref
from typing import Any

from torch import Tensor, nn

from ...compat.torch_private import version_of
from ...effects.calls import short_name
from ...effects.tensors import storage_of
from ...ir.hazard import Cause, Hazard, Kind
from ...ir.site import Owner, call_model, owner_of, place_of
from .events import ModuleCall, Saved, Write, extent_of

_INSIDE = {Cause.INPLACE_OP: Kind.OVERWRITTEN, Cause.STATE_UPDATE: Kind.NEXT_CALL}


def culprit(saved: Saved) -> Write | None:
    """The first write that explains the change."""
    later = list(saved.epoch.later_writes())
    if version_of(saved.tensor) != saved.version:
        # An op that saves an alias of what it writes opens the very epoch that it saves in.
        candidates = [w for w in (*later, saved.epoch.opened_by) if w is not None and w.seen]
        exact = (write for write in candidates if write.version == saved.version)
        return next(exact, next((write for write in later if write.seen), None))
    own = extent_of(saved.tensor) if later else range(0)
    return next((w for w in later if w.extent.start < own.stop and own.start < w.extent.stop), None)


def hazard_of(
    saved: Saved, write: Write | None, name: str, raises: bool, is_carried: bool
) -> Hazard:
    cause = _cause(saved, write, is_carried)
    return Hazard(
        _INSIDE.get(cause, Kind.OUTSIDE_WRITE) if raises else Kind.UNSEEN_WRITE,
        cause,
        name,
        _op_name(write.function, write.within) if write else None,
        place_of(write.spot) if write else None,
        _op_name(saved.function, saved.within),
        place_of(saved.spot),
    )


def _cause(saved: Saved, write: Write | None, is_carried: bool) -> Cause:
    if write is None:
        return Cause.UNKNOWN_WRITER
    if write.cause is not None:
        return write.cause
    saver, writer = saved.within, write.within
    if saved.is_weight and writer is None and not write.recorded:
        return Cause.CARRIED_GRAPH if is_carried else Cause.OPTIMIZER_STEP
    if version_of(saved.tensor) == saved.version:
        return Cause.DATA_WRITE
    if saver and writer and saver.root is writer.root:
        is_state = saver.number != writer.number and not saved.is_result
        return Cause.STATE_UPDATE if is_state else Cause.INPLACE_OP
    if not saved.is_activation:
        return Cause.INPLACE_OP if write.recorded else Cause.CALLER
    is_loss = writer is None or next(writer.root.parameters(), None) is None
    return Cause.LOSS if saver and is_loss else Cause.INPLACE_OP


def _op_name(function: Any, within: ModuleCall | None) -> str:
    if isinstance(function, str):
        return function
    if function is None:
        return "a custom Function"
    return (
        type(within.module).__name__
        if within and _is_layer(within.module)
        else short_name(function)
    )


def _is_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.") and next(module.children(), None) is None


class Names:
    """Names tensors after the models that have run, and the variables that hold those."""

    def __init__(self) -> None:
        self.roots: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()
        self.thread = threading.get_ident()  # Backward may run on another.

    def of_saved(self, saved: Saved) -> str:
        known = self.of_state(saved.tensor, saved.within)
        if known is not None:
            return known
        within = saved.within
        path = within and self._path(within)
        if within and _is_layer(within.module):
            return f"{'output' if saved.is_result else 'input'} of {path}"
        role = "result" if saved.is_result else "operand"
        return f"{role} of {_op_name(saved.function, None)}" + (f" in {path}" if path else "")

    def of_state(self, tensor: Tensor, within: ModuleCall | None) -> str | None:
        storage = storage_of(tensor)
        for root in [*([within.root] if within else []), *self.roots]:
            named = [*root.named_parameters(), *root.named_buffers()]
            sharing = [
                (n, t) for n, t in named if not nn.parameter.is_lazy(t) and storage_of(t) is storage
            ]
            # An RNN may keep all its weights in one storage.
            sharing.sort(key=lambda item: bool(item[1].storage_offset() != tensor.storage_offset()))
            if storage is not None and sharing:
                return self._qualified(root, sharing[0][0])
        return None

    def _path(self, call: ModuleCall) -> str:
        paths = (path for path, module in call.root.named_modules() if module is call.module)
        return self._qualified(call.root, next(paths, type(call.module).__name__))

    def _qualified(self, root: nn.Module, path: str) -> str:
        """`2.weight` says too little, and so does any name where several models have run."""
        models = sum(next(model.parameters(), None) is not None for model in self.roots)
        if models < 2 and not type(root).__module__.startswith("torch.nn.modules."):
            return path
        return (
            ".".join(filter(None, (_variable_holding(root, self.thread), path)))
            or type(root).__name__
        )


def _variable_holding(module: nn.Module, thread: int) -> str:
    frame: Any = sys._current_frames().get(thread)
    while frame is not None and frame.f_code is not call_model.__code__:
        if owner_of(frame.f_code.co_filename) is Owner.USER:
            variables = {**frame.f_globals, **frame.f_locals}
            owner = variables.pop("self", None)
            attributes = dict(owner.named_children()) if isinstance(owner, nn.Module) else {}
            for name, value in (attributes | getattr(owner, "__dict__", {}) | variables).items():
                if value is module:
                    return name
        frame = frame.f_back
    return ""
