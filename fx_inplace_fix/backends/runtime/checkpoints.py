"""Carries a scope into a checkpoint's recomputation, which runs in backward."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ...capture.recorded.saved import RereadTensor
from ...compat import frames
from ...compat import torch_private as private
from ...effects.calls import Args, Kwargs, Op, tensors_in
from ...effects.tensors import storages_of, type_and_shape
from ...effects.writes import unread_by, written_by
from ...errors import InplaceError
from ...ir.rules import VERSION_ERROR
from ...ir.site import Spot, place_of, spot
from .hooks import SavedTensorHooks

Resume = Callable[[Callable[[], Any]], Any]
"""Runs a function, during backward, under the scope that was in force in forward."""


class CheckpointedCall(TorchFunctionMode):
    """One checkpointed call. Its recomputation reads live tensors, so the first pass notes which.

    A copy cannot help if one of them is written in between. That is an error if the new values
    reach a differentiated op, and harmless if they only feed a statistic for logging.
    """

    def __init__(self, function: Callable[..., Any], hooks: SavedTensorHooks, resume: Resume):
        super().__init__()
        self.function, self.hooks, self.resume = function, hooks, resume
        self.known: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self.reread: dict[RereadTensor, Spot] = {}
        self.overwritten_inputs: list[RereadTensor] = []
        self.has_run = False

    @contextmanager
    def first_pass(self, saved: Sequence[Any]) -> Iterator[None]:
        """The checkpoint saves the tensors in `saved` itself, so they need no check."""
        with private.torch_function_off():
            self._meet([item for item in saved if isinstance(item, Tensor)])
        try:
            private.add_mode(self)
            yield
        finally:
            private.remove_mode(self)
            self.known.clear()

    def recompute(self, *args: Any, **kwargs: Any) -> Any:
        with private.torch_function_off(), private.dispatch_modes_off():
            for saved in self.overwritten_inputs:
                self._report(saved)
            changed = [saved for saved in self.reread if saved.has_changed()]
            taint = _Taint(changed, self._report) if changed else None

        def run() -> Any:
            try:
                if taint is not None:
                    private.add_mode(taint)
                return self.function(*args, **kwargs)
            finally:
                if taint is not None:
                    private.remove_mode(taint)
                if private.backward_id() != -1 and not private.backward_keeps_graph():
                    self.reread, self.overwritten_inputs = {}, []

        return self.resume(run)

    def reentrant(self, *args: Any) -> Any:
        """The reentrant kind calls one function for both passes."""
        if self.has_run:
            return self.recompute(*args)
        self.has_run = True
        # It saves its inputs after the first pass, too late for one that this pass writes.
        with private.torch_function_off():
            inputs = [self._hold(item) for item in args if _can_hold(item)]
        with self.first_pass(args):
            output = self.function(*args)
        with private.torch_function_off():
            for saved in inputs:
                if saved.has_changed():
                    self.overwritten_inputs.append(saved)
                else:
                    del self.reread[saved]
        return output

    def __torch_function__(
        self, function: Op, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        results = [] if is_dynamo_compiling() else [*tensors_in(result)]
        # FSDP refills its own buffers for the recomputation.
        if results and not (private.may_be_sharded() and frames.is_inside_fsdp()):
            with private.torch_function_off(), private.dispatch_modes_off():
                written = {id(tensor) for tensor in written_by(function, args, kwargs or {})}
                read = [t for t in tensors_in((args, kwargs)) if id(t) not in written]
                for tensor in filter(_can_hold, self._meet(read)):
                    self._hold(tensor)
                self._meet([tensor for tensor in results if id(tensor) not in written])
        return result

    def _hold(self, tensor: Tensor) -> RereadTensor:
        saved = RereadTensor(tensor, self.hooks.policy.repairs)
        self.hooks.register(saved, tensor)
        if saved.evidence is not None:
            saved.evidence.function, saved.evidence.is_result = "a checkpoint", False
        self.reread[saved] = spot()
        return saved

    def _meet(self, tensors: list[Tensor]) -> list[Tensor]:
        """Those of `tensors` whose memory is new to this pass."""
        new = []
        for tensor in tensors:
            storages = storages_of(tensor)
            if not all(storage in self.known for storage in storages):
                self.known.update(storages)
                new.append(tensor)
        return new

    def _report(self, saved: RereadTensor) -> None:
        for monitor in self.hooks.policy.monitors:
            monitor.check(saved)
        if saved.repairs:
            raise InplaceError(
                f"{VERSION_ERROR}: {type_and_shape(saved.tensor)}, which a checkpointed "
                f"function read at {place_of(self.reread[saved])}. Its recomputation would see "
                "the new values, and give a wrong gradient. Write after backward, pass a "
                "`.clone()` of the tensor to the function, or do not checkpoint this part."
            )


class _Taint(TorchFunctionMode):
    """Follows changed values through a recomputation, until one meets an op that has a gradient."""

    def __init__(self, changed: list[RereadTensor], report: Callable[[RereadTensor], None]):
        super().__init__()
        self.report = report
        self.sources: weakref.WeakKeyDictionary[UntypedStorage, RereadTensor]
        self.sources = weakref.WeakKeyDictionary(
            {storage: saved for saved in changed for storage in storages_of(saved.tensor)}
        )

    def __torch_function__(
        self, function: Op, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        with private.torch_function_off():
            written = written_by(function, args, kwargs)
            # A BatchNorm's own update of its statistics reads nothing that backward needs.
            statistics = unread_by(function, args, kwargs)
            read = [t for t in tensors_in((args, kwargs)) if not any(t is s for s in statistics)]
            storages = (storage for tensor in read for storage in storages_of(tensor))
            source = next((self.sources[s] for s in storages if s in self.sources), None)
        if source is None:
            return function(*args, **kwargs)
        made = read  # A recomputation stops, by an exception, inside the last op that saves.
        try:
            result = function(*args, **kwargs)
            made = [*tensors_in(result), *written]
            return result
        finally:
            with private.torch_function_off():
                self._spread(source, made)

    def _spread(self, source: RereadTensor, made: list[Tensor]) -> None:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in made):
            self.report(source)
        else:
            self.sources.update({s: source for tensor in made for s in storages_of(tensor)})


private.never_compile(CheckpointedCall.__torch_function__, _Taint.__torch_function__)


def _can_hold(item: object) -> bool:
    return isinstance(item, Tensor) and not item.is_inference()
