"""Carries the guard and the observer into a checkpoint's recomputation, which runs in backward."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ...compat import torch_private as private
from ...effects.calls import tensors_in
from ...effects.tensors import storage_of
from ...effects.writes import written_by
from ...ir.site import Owner, owner_of, path_in_torch


class Watcher(Protocol):
    """What a checkpoint needs of the guard and of the observer."""

    def hold(self, tensor: Tensor) -> Callable[[], Any]:
        """A check, for later, that `tensor` is as it is now. Recomputation will read it again."""

    def for_recomputation(self) -> Any:
        """A `with` block that does this scope's work again, in backward."""


class Region(TorchFunctionMode):
    """One checkpointed call. Recomputation reads live weights, so the first pass notes which."""

    def __init__(self, function: Callable[..., Any], scopes: Sequence[Watcher]) -> None:
        super().__init__()
        self.function = function
        self.scopes = [scope.for_recomputation() for scope in scopes]
        self.known: set[int] = set()
        self.checks: list[Callable[[], Any]] = []
        self.has_run = False

    @contextmanager
    def first_pass(self, saved: Sequence[Any]) -> Iterator[None]:
        """The checkpoint saves the tensors in `saved` itself, so they need no check."""
        self._meet([item for item in saved if isinstance(item, Tensor)])
        private.add_mode(self)
        try:
            yield
        finally:
            private.remove_mode(self)
            self.known.clear()

    def recompute(self, *args: Any, **kwargs: Any) -> Any:
        for check in self.checks:
            check()
        if private.backward_id() != -1 and not private.backward_keeps_graph():
            self.checks = []
        with ExitStack() as stack:
            for scope in self.scopes:
                stack.enter_context(scope.for_recomputation())
            return self.function(*args, **kwargs)

    def reentrant(self, *args: Any) -> Any:
        """The reentrant kind calls one function for both passes."""
        if self.has_run:
            return self.recompute(*args)
        self.has_run = True
        # It saves its inputs after the first pass, too late for one that this pass writes.
        inputs = [item for item in args if isinstance(item, Tensor) and not item.is_inference()]
        before = [(private.version_of(tensor), self._hold(tensor)) for tensor in inputs]
        with self.first_pass(args):
            output = self.function(*args)
        for tensor, (version, checks) in zip(inputs, before):
            self.checks += checks if private.version_of(tensor) != version else []
        return output

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        results = [] if is_dynamo_compiling() else [*tensors_in(result)]
        if results and not (private.may_be_sharded() and _is_inside_fsdp()):
            written = {id(tensor) for tensor in written_by(function, args, kwargs or {})}
            read = [t for t in tensors_in((args, kwargs)) if id(t) not in written]
            for tensor in self._meet(read):
                # A step counter moves between the passes in any BatchNorm.
                is_counter = tensor.dim() == 0 and not tensor.is_floating_point()
                if not (is_counter or tensor.is_inference()):
                    self.checks += self._hold(tensor)
            self._meet([tensor for tensor in results if id(tensor) not in written])
        return result

    def _hold(self, tensor: Tensor) -> list[Callable[[], Any]]:
        with private.torch_function_off(), private.dispatch_modes_off():
            return [scope.hold(tensor) for scope in self.scopes]

    def _meet(self, tensors: list[Tensor]) -> list[Tensor]:
        """Those of `tensors` whose memory is new to this pass."""
        new = []
        with private.torch_function_off():
            for tensor in tensors:
                storage = storage_of(tensor)
                key = id(tensor) if storage is None else private.memory_id(storage)
                if key not in self.known:
                    self.known.add(key)
                    new.append(tensor)
        return new


def _is_inside_fsdp() -> bool:
    """FSDP refills its own buffers for the recomputation."""
    frame: Any = sys._getframe(1)
    while frame is not None and owner_of(frame.f_code.co_filename) in (Owner.TORCH, Owner.PLUMBING):
        if path_in_torch(frame.f_code.co_filename).startswith("distributed/fsdp/"):
            return True
        frame = frame.f_back
    return False
