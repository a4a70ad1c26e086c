"""What to call the tensors and ops of a recorded run."""

from __future__ import annotations

import sys
import threading
import weakref
from typing import Any

from torch import Tensor, nn

from ...effects.calls import short_name
from ...effects.tensors import storage_of
from ...ir.hazard import Cause
from ...ir.site import Owner, call_model, owner_of
from .events import ModuleCall, Save

_TARGETS = {
    Cause.SPLIT_OUTPUT: "an output of split, chunk or unbind",
    Cause.PASSED_THROUGH: "a tensor that a backward hook or custom Function passed through",
    Cause.NO_GRAD_VIEW: "a view that was taken under no_grad",
    Cause.LEAF: "a leaf that requires grad",
    Cause.PARAMETER: "a parameter",
    Cause.OUT_ARGUMENT: "the `out=` argument",
}


def op_name(function: Any, within: ModuleCall | None) -> str:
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

    def of_saved(self, saved: Save) -> str:
        known = None if saved.tensor is None else self.of_state(saved.tensor, saved.within)
        if known is not None:
            return known
        within = saved.within
        path = within and self._path(within)
        if within and _is_layer(within.module):
            return f"{'output' if saved.is_result else 'input'} of {path}"
        role = "result" if saved.is_result else "operand"
        return f"{role} of {op_name(saved.function, None)}" + (f" in {path}" if path else "")

    def of_target(self, tensor: Tensor | None, cause: Cause, within: ModuleCall | None) -> str:
        """The name of a tensor whose write is a hazard by itself."""
        known = None if tensor is None else self.of_state(tensor, within)
        return known or _TARGETS.get(cause, "the written tensor")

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
