"""A `with` block of an observer: its saved-tensor hooks, and what it intercepts."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ...compat import patches
from ...compat import torch_private as private
from ...compat.torch_private import version_of
from ...effects.tensors import storage_of
from ...ir.hazard import Cause
from .events import ModuleCall, Saved
from .observer import Observer
from .scopes import Hooks, Scope
from .snapshots import is_short_vector, snapshot, unshare

_DDP_BROADCAST = patches.Interception(*private.DDP_BROADCAST)
_THREAD_START = patches.Interception(threading.Thread, "start")


def _for_backward(saved: Saved) -> Tensor:
    """What PyTorch would use. Where it would raise, the old values spare kernels wild indices."""
    with private.torch_function_off():
        if version_of(saved.tensor) != saved.version and saved.copy is not None:
            return saved.copy
        if is_short_vector(saved.tensor):
            unshare(saved.tensor)
    return saved.tensor


class Observation(Scope):
    def __init__(self, observer: Observer) -> None:
        self.observer = self.subject = observer
        self.intercepted = patches.Intercepted(
            {
                patches.MODULE_CALL: self._on_module,
                _DDP_BROADCAST: self._on_broadcast,
                _THREAD_START: self._on_thread_start,
            }
        )

    def __enter__(self) -> None:
        super().__enter__()
        self.intercepted.__enter__()
        self.observer.__enter__()

    def __exit__(self, *error: Any) -> None:
        self.observer.__exit__(*error)
        self.intercepted.__exit__()
        super().__exit__(*error)

    def wrap(self, below: Hooks | None) -> Hooks:
        observer = self.observer

        def pack(tensor: Tensor) -> Any:
            if private.is_transformed(tensor):  # Its wrapper cannot be kept without a cycle.
                with private.transforms_off():
                    saved = observer.save(private.untransformed(tensor))
                saved.is_activation = not tensor.is_leaf
                return saved, snapshot(tensor)
            return observer.save(tensor), below and below[0](tensor)

        def unpack(packed: Any) -> Tensor:
            saved, kept = packed
            if below is None:
                observer.check(saved, is_checked=True)
                return _for_backward(saved) if kept is None else kept
            tensor = below[1](kept)
            # Under other hooks PyTorch checks nothing, and only a hook that copied is safe.
            if storage_of(tensor) is storage_of(saved.tensor):
                observer.check(saved, is_checked=False)
            return tensor

        return pack, unpack

    def hold(self, tensor: Tensor) -> Callable[[], Any]:
        saved = self.observer.save(tensor)
        saved.function, saved.is_result = "a checkpoint", False
        return lambda: self.observer.check(saved, is_checked=False)

    def for_recomputation(self) -> Scope:
        return _Recomputation(self.observer, self.observer.running.within)

    def _on_module(self, call: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        running = self.observer.running
        outer = running.within
        if outer is None:
            self.observer.names.roots[module] = None
            running.within = ModuleCall(module, module, next(self.observer.calls))
        else:
            running.within = ModuleCall(module, outer.root, outer.number)
        try:
            return call(module, *args, **kwargs)
        finally:
            running.within = outer

    def _on_broadcast(
        self, broadcast: Any, ddp: Any, tensors: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return self.observer.writing(
            tensors,
            "DDP's buffer broadcast",
            Cause.DDP_BROADCAST,
            lambda: broadcast(ddp, tensors, *args, **kwargs),
        )

    def _on_thread_start(self, start: Any, thread: Any) -> None:
        run = thread.run

        def observed() -> None:
            self.observer.running.cause = Cause.THREAD
            try:
                with self.observer:
                    run()
            finally:
                del thread.run

        thread.run = observed
        start(thread)


class _Recomputation(Observation):
    """A checkpoint takes what it recomputes past the unpack hooks, so it is checked at the end."""

    def __init__(self, observer: Observer, within: ModuleCall | None) -> None:
        super().__init__(observer)
        self.within = within
        self.handed_on: list[Saved] = []

    def __enter__(self) -> None:
        running = self.observer.running
        self.outer, running.within = running.within, self.within
        super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.observer.running.within = self.outer
        while self.handed_on:
            self.observer.check(self.handed_on.pop(), is_checked=False)

    def wrap(self, below: Hooks | None) -> Hooks:
        pack, unpack = super().wrap(below)

        def noting_pack(tensor: Tensor) -> Any:
            saved, kept = pack(tensor)
            if isinstance(kept, Tensor) and storage_of(kept) is storage_of(tensor):
                self.handed_on.append(saved)
            return saved, kept

        return noting_pack, unpack

    def for_recomputation(self) -> Scope:
        return _Recomputation(self.observer, self.within)
