"""Watches running code, and names the saving and the writing line of each hazard."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ...compat import torch_private as private
from ...compat.torch_private import version_of
from ...effects.calls import short_name, tensors_in
from ...effects.tensors import (
    is_filled_later,
    is_parameter,
    refusal,
    root_of,
    special_view,
    storage_of,
)
from ...effects.writes import finder_for, is_collective, unread_by, written_by
from ...errors import is_refusal
from ...ir.advice import VERSION_ERROR
from ...ir.hazard import REFUSED, Cause, Hazard, merge_key
from ...ir.site import Spot, place_of, spot
from .blame import Names, culprit, hazard_of
from .events import Epoch, ModuleCall, Saved, Write, extent_of
from .snapshots import Loan, differs, snapshot, unshare

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class _Running(threading.local):
    """What this thread is in the middle of."""

    def __init__(self) -> None:
        self.within: ModuleCall | None = None
        self.function: Any = None
        self.beside_statistics: set[int] | None = None
        """While an op updates running statistics, the ids of its other operands."""
        self.cause: Cause | None = None


@dataclass
class _Pass:
    """What one backward pass has met. It runs to its end, so that all its hazards are listed."""

    changed: list[tuple[Saved, bool]] = field(default_factory=list)
    steps_since: set[Any] = field(default_factory=set)
    """The lines whose updated weights this pass goes through."""


class Observer(TorchFunctionMode):
    def __init__(self, raises: bool = True) -> None:
        super().__init__()
        self.raises = raises
        self.hazards: list[Hazard] = []
        self.merged: dict[object, tuple[int, set[str]]] = {}
        self.names = Names()
        self.running = _Running()
        self.calls = count()
        self.epochs: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()
        self.passes: dict[int, _Pass] = {}
        self.is_open = True

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling():
            return function(*args, **(kwargs or {}))
        running, kwargs = self.running, kwargs or {}
        running.function = function
        try:
            if (finder_for(function) or "out" in kwargs or function == _SET_DATA) and self.is_open:
                return self._call_writer(function, args, kwargs)
            return function(*args, **kwargs)
        except RuntimeError as error:
            if is_refusal(error):
                self.explain(error, function, args, kwargs)
            raise
        finally:
            running.function = None

    def _call_writer(self, function: Any, args: Any, kwargs: Any) -> Any:
        running = self.running
        targets = [args[0]] if function == _SET_DATA else written_by(function, args, kwargs)
        statistics = unread_by(function, args, kwargs)
        cause = Cause.COLLECTIVE if is_collective(function) else None
        cause = Cause.RUNNING_STATISTICS if statistics else cause
        # `instance_norm` saves copies of its statistics, and then updates those.
        if statistics or "instance_norm" in short_name(function):
            running.beside_statistics = {*map(id, tensors_in((args, kwargs)))}
            running.beside_statistics -= {*map(id, statistics)}
        try:
            return self.writing(targets, function, cause, lambda: function(*args, **kwargs))
        finally:
            running.beside_statistics = None

    def writing(
        self, targets: list[Tensor], function: Any, cause: Cause | None, run: Callable[[], Any]
    ) -> Any:
        writes, where = [], None
        with private.torch_function_off():
            for target in map(private.untransformed, targets):
                storage = storage_of(target)
                epoch = self.epochs.get(storage) if storage is not None else None
                recorded = target.requires_grad and torch.is_grad_enabled()
                if storage is None or not (epoch or recorded) or nn.parameter.is_lazy(target):
                    continue
                if target.is_inference():
                    continue
                unshare(target)
                where = where or spot()
                write = Write(
                    function,
                    where,
                    self.running.within,
                    cause or self.running.cause,
                    recorded and function != _SET_DATA,
                    extent_of(target),
                    version_of(target),
                )
                following = self.epochs[storage] = Epoch(write)
                if epoch is not None:
                    epoch.closed_by, epoch.next = write, following
                writes.append((write, target))
        result = run()
        with private.torch_function_off():
            for write, target in writes:
                write.seen = version_of(target) != write.version
        return result

    def save(self, tensor: Tensor) -> Saved:
        running = self.running
        with private.torch_function_off(), torch.no_grad():
            root, node, storage = root_of(tensor), tensor.grad_fn, storage_of(tensor)
            epoch = self.epochs.get(storage) if storage is not None else Epoch()
            if epoch is None:
                epoch = self.epochs[storage] = Epoch()
            is_weight = is_parameter(root)
            others = running.beside_statistics
            is_statistic = others is not None and tensor.ndim == 1 and id(tensor) not in others
            # The CPU's fused LSTM saves a workspace of bytes, and its backward scribbles there.
            is_scratch = running.function is torch.lstm and tensor.dtype is torch.uint8
            unread = is_statistic or is_scratch or is_filled_later(tensor)
            gathered = is_weight and private.sharded_original(root) is not None
            copy = None if unread or gathered else snapshot(tensor)
            return Saved(
                # A result that held itself would never be freed.
                tensor if node is None else tensor.detach(),
                copy,
                version_of(tensor),
                epoch,
                running.function,
                spot(),
                running.within,
                is_weight and root.requires_grad,
                not root.is_leaf,
                node is not None and private.node_number(node) == private.next_node_number() - 1,
                Loan.of(tensor) if root.is_leaf and not is_weight else None,
            )

    def check(self, saved: Saved, is_checked: bool) -> None:
        """Notes a change of `saved`. `is_checked` says whether PyTorch would compare versions."""
        with private.torch_function_off(), private.transforms_off(), private.dispatch_modes_off():
            raises = is_checked and version_of(saved.tensor) != saved.version
            changed = raises or (saved.copy is not None and differs(saved.tensor, saved.copy))
        stepped = saved.is_weight and saved.epoch.opened_by
        if not (changed or stepped):
            return
        key = private.backward_id()
        if key not in self.passes:
            self.passes[key] = _Pass()
            if key != -1:
                private.after_backward(lambda: self._end_pass(key))
        if changed:
            self.passes[key].changed.append((saved, raises))
        elif stepped:
            self.passes[key].steps_since.add(stepped.spot[0])
        if key == -1:
            self._end_pass(key)

    def witness(self, tensor: Tensor) -> Callable[[], str]:
        """For the guard, which raises its own error: reports the hazard, and gives its lines."""
        saved = self.save(tensor)
        return lambda: lines_of(self._report(saved, True, set()))

    def _end_pass(self, key: int) -> None:
        met = self.passes.pop(key)
        hazards = [self._report(saved, raises, met.steps_since) for saved, raises in met.changed]
        for (saved, raises), hazard in zip(met.changed, hazards):
            if raises and self.raises:
                tensor = saved.tensor
                raise RuntimeError(
                    f"{VERSION_ERROR}: [{tensor.type()} {list(tensor.shape)}] is at version "
                    f"{version_of(tensor)}; expected version {saved.version} instead."
                    + lines_of(hazard)
                )

    def _report(self, saved: Saved, raises: bool, steps_since: set[Any]) -> Hazard:
        with private.torch_function_off(), private.dispatch_modes_off():
            write = culprit(saved)
            is_carried = write is not None and write.spot[0] in steps_since
            name = self.names.of_saved(saved)
            return self._add(hazard_of(saved, write, name, raises, is_carried))

    def _add(self, hazard: Hazard) -> Hazard:
        position, tensors = self.merged.setdefault(merge_key(hazard), (len(self.hazards), set()))
        if not tensors:
            self.hazards.append(hazard)
        tensors.add(hazard.tensor)
        self.hazards[position] = replace(self.hazards[position], count=len(tensors))
        return hazard

    def refused(
        self, cause: Cause, target: Tensor, function: Any, at: Spot | None = None
    ) -> Hazard:
        with private.torch_function_off():
            name = self.names.of_state(target, self.running.within) or _REFUSED_NAMES[cause]
        return self._add(
            Hazard(REFUSED[cause], cause, name, short_name(function), place_of(at or spot()))
        )

    def explain(self, error: Exception, function: Any, args: Any, kwargs: Any) -> None:
        """Reports the write that PyTorch has refused with `error`, and adds its line to that."""
        if "\n  written " in str(error):  # An inner call has explained it.
            return
        is_custom = isinstance(function, type)  # A Function that marks an input dirty.
        written = tensors_in(args) if is_custom else written_by(function, args, kwargs)
        refused = [(refusal(tensor), tensor, function, None) for tensor in written]
        if kwargs.get("out") is not None:
            refused.append((Cause.OUT_ARGUMENT, next(tensors_in(kwargs["out"])), function, None))
        # A view that a write to its base has made stale is refused at its next use.
        for view in tensors_in((args, kwargs)):
            epoch = self.epochs.get(storage_of(view) or self) if special_view(view) else None
            if epoch and (write := epoch.opened_by):
                refused.append((special_view(view), view, write.function, write.spot))  # type: ignore[arg-type]
        for cause, *rest in refused:
            if cause is not None:
                if "BackwardHook" in str(error):
                    cause = Cause.PASSED_THROUGH
                error.args = (f"{error}{lines_of(self.refused(cause, *rest))}",)  # type: ignore[arg-type]
                return


private.never_compile(Observer.__torch_function__)

_REFUSED_NAMES = {
    Cause.SPLIT_OUTPUT: "an output of split, chunk or unbind",
    Cause.PASSED_THROUGH: "a tensor that a backward hook or custom Function passed through",
    Cause.NO_GRAD_VIEW: "a view that was taken under no_grad",
    Cause.LEAF: "a leaf that requires grad",
    Cause.PARAMETER: "a parameter",
    Cause.OUT_ARGUMENT: "the `out=` argument",
}


def lines_of(hazard: Hazard) -> str:
    """What is added to PyTorch's message."""
    lines = [f"tensor  {hazard.tensor}"]
    if hazard.saver:
        lines.append(f"saved   by {hazard.saver} at {hazard.saved_at or 'an unknown line'}")
    writer = f"by {hazard.writer} " if hazard.writer else ""
    lines.append(f"written {writer}at {hazard.written_at or 'an unknown line'}")
    if hazard.written_at and hazard.written_at.caller:
        lines.append(f"        called from {hazard.written_at.caller}")
    return "".join(f"\n  {line}" for line in (*lines, f"help    {hazard.advice}"))
