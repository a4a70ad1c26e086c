"""The torch function mode that sees each write before it happens."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ...capture.recorded.events import running
from ...capture.recorded.saved import SavedTensor, is_saved
from ...compat import torch_private as private
from ...effects.calls import Args, Kwargs, Op, tensors_in
from ...effects.tensors import PLAIN_TYPES, shares_memory
from ...effects.writes import (
    is_collective,
    is_recorded,
    unread_by,
    written_by,
)
from ...ir.causes import Cause
from .causes import inference_tensor
from .failures import second_try
from .hooks import SavedTensorHooks
from .op_hooks import OpHooks, Savers
from .policy import ScopeState
from .refused import RefusedWrites
from .roles import IN_PLACE, PLAIN, QUESTION, SWITCHED, Role, role_of
from .writes import PendingWrite, assign_data, export, preserve_recent, reaches_nothing

T = TypeVar("T")


class WriteInterception(TorchFunctionMode):
    """Sends each op of a scope on its way. Most only read, and pass straight through."""

    def __init__(self, state: ScopeState, refused: RefusedWrites, hooks: SavedTensorHooks) -> None:
        super().__init__()
        self.state, self.refused, self.views = state, refused, refused.views
        self.monitors, self.may_repair = state.policy.monitors, state.policy.may_repair
        self.run_log = state.policy.run_log
        self.hooks, self.is_open = hooks, True
        self.notes_ops = bool(self.monitors)
        """Whether a save can ask `running` for its op."""
        self._passing: set[Op] = set()
        """The functions that are known to need nothing from this scope."""
        self.savers: Savers = {}
        self.op_hooks: OpHooks | None = None
        """Only a planned call has these, in place of hooks for the whole scope."""

    def hook_only(self, savers: Savers) -> None:
        """Makes this a planned call. Call it before the scope begins."""
        self.savers, self.op_hooks = savers, OpHooks(savers, self.hooks.over(None))

    def hook_all(self) -> None:
        """Hooks every save from here on, if the scope has not done so anyway."""
        self.state.needs_all_saves, self.savers = True, {}
        if self.op_hooks is not None:
            self.op_hooks.hook_all()

    def close(self) -> None:
        self.is_open, self._passing = False, set()

    def __torch_function__(
        self, function: Op, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        """Runs for every op, where each further call would show in the time of a step."""
        if is_dynamo_compiling():
            return function(*args, **(kwargs or {}))
        try:
            if function in self._passing and not (kwargs or self.views.redirecting):
                return function(*args)
            role = role_of(function)
            if not self.is_open:
                self.hooks.pop()  # A thread that has outlived the scope must tidy up by itself.
                return function(*args, **(kwargs or {}))
            if self.notes_ops and role is not QUESTION:
                return self._monitored(role, function, args, kwargs or {})
            if function in self.savers and self.op_hooks is not None:
                return self.op_hooks.run_saver(self._call, function, args, kwargs or {})
            if role is PLAIN or role is QUESTION:
                self._passing.add(function)
            return self._call(function, args, kwargs or {})
        except RuntimeError as error:
            if not self.is_open:
                raise
            arguments = second_try(self.state, error, function, args, kwargs or {})
            if arguments is None:
                raise
        return self._call(function, *arguments)

    def _monitored(self, role: Role, function: Op, args: Args, kwargs: Kwargs) -> Any:
        outer, log = running.op, self.run_log
        try:
            running.op = function, args, kwargs
            if log is not None and log.is_awake:
                result = log.op(self._call, function, args, kwargs)
            elif kwargs or role is not PLAIN or self.views.redirecting:
                result = self._call(function, args, kwargs)
            else:
                result = function(*args)
        finally:
            running.op = outer
        if torch.is_inference_mode_enabled():
            inference_tensor.note_made(self.state, function, result)
        return result

    def _call(self, function: Op, args: Args, kwargs: Kwargs) -> Any:
        role = role_of(function)
        is_special = kwargs and (kwargs.get("out") is not None or "requires_grad" in kwargs)
        if is_special or self.views.redirecting:
            return self._call_carefully(role, function, args, kwargs)
        is_off = role is SWITCHED and kwargs.get("inplace") is False
        if is_off or role is PLAIN or role is QUESTION:
            return function(*args, **kwargs)
        if args and (role is IN_PLACE or (role is SWITCHED and kwargs.get("training", True))):
            operands = (*args[1:], *kwargs.values()) if kwargs else args[1:]
            if self._is_ready(function, args[0], operands):
                return function(*args, **kwargs)
        return self._call_carefully(role, function, args, kwargs)

    def _is_ready(self, function: Op, target: Any, operands: Args) -> bool:
        """Makes a write to `target` safe in one of two short ways, if either applies."""
        if self.state.before_write or type(target) not in PLAIN_TYPES:
            return False
        if not target.is_leaf:
            return preserve_recent(target, operands, not self.monitors)
        if self.views.views or is_recorded(function, (target, *operands), {}):
            return False
        return reaches_nothing(self.state, function, target)

    def _call_carefully(self, role: Role, function: Op, args: Args, kwargs: Kwargs) -> Any:
        refused = self.refused
        if role is Role.BACKWARD:  # Gradients are asked for the leaf itself.
            args = (refused.redirected(args[0]), *args[1:])
            return function(*args, **kwargs)
        args, kwargs = refused.arguments(self.state, function, args, kwargs)
        if role is Role.SET_DATA or role is Role.EXPORT:
            self.hook_all()
        if role is Role.SET_DATA:
            return assign_data(self.state, args[0], args[1], lambda: function(*args))
        if role is Role.EXPORT:
            export(self.state, args[0])
        targets = written_by(function, args, kwargs)
        if not targets:
            result = function(*args, **kwargs)
            if self.may_repair:
                refused.note_result(function, args, kwargs, result)
            return result
        is_ordinary = kwargs.get("out") is None and self.views.is_ordinary_write(targets)
        if is_ordinary or not self.may_repair:
            return self._hooked(self._perform, function, args, kwargs, None, targets)
        call = function, args, kwargs
        return self._hooked(refused.write, self.state, self._perform, call, targets)

    def _hooked(self, write: Callable[..., T], *args: Any) -> T:
        return write(*args) if self.op_hooks is None else self.op_hooks.run_write(write, *args)

    def _perform(
        self,
        function: Op,
        args: Args,
        kwargs: Kwargs,
        around: AbstractContextManager[Any] | None = None,
        targets: list[Tensor] | None = None,
    ) -> Any:
        """Runs a writing op, inside the block `around`, once the saved tensors are safe."""
        targets = targets or written_by(function, args, kwargs)
        statistics, read = unread_by(function, args, kwargs), _read_by(args, kwargs, targets)

        def op() -> Any:
            with around or nullcontext():
                return function(*args, **kwargs)

        if statistics:
            write = PendingWrite(self.state, function, Cause.RUNNING_STATISTICS)
            return write.run(lambda: _saving_unread(statistics, op), targets, read)
        log = self.run_log
        if log is not None and any(map(_needs_log, targets)):
            was_resting = log.is_resting
            log.stay_awake()
            if was_resting:
                return log.op(self._call, function, args, kwargs)
        frozen = [target for target in targets if target.is_inference()]
        if frozen and self.may_repair and not torch.is_inference_mode_enabled():
            inference_tensor.found(self.state, frozen[0], function)
            return inference_tensor.write(op, frozen, is_recorded(function, args, kwargs))
        write = PendingWrite(
            self.state, function, Cause.COLLECTIVE if is_collective(function) else None
        )
        index = args[1] if function is Tensor.__setitem__ else None
        return write.run(op, targets, read, index)


private.never_compile(WriteInterception.__torch_function__)


def _needs_log(target: Tensor) -> bool:
    """Whether a patch may have to change this write. An optimizer's step is moved instead."""
    return (torch.is_grad_enabled() or not target.is_leaf) and is_saved(target)


def _read_by(args: Args, kwargs: Kwargs, targets: list[Tensor]) -> list[Tensor]:
    """The operands besides the targets, where autograd could save them."""
    if not torch.is_grad_enabled():
        return []
    unclaimed, read = {id(target) for target in targets}, []
    for tensor in tensors_in((args, kwargs)):
        if id(tensor) in unclaimed:
            unclaimed.remove(id(tensor))
        else:
            read.append(tensor)
    return read


def _saving_unread(statistics: list[Tensor], op: Any) -> Any:
    """A training norm saves its running statistics, but its backward never reads them."""
    outer = running.on_save

    def mark(saved: SavedTensor) -> None:
        is_state = saved.is_leaf and not saved.is_weight
        if is_state and any(shares_memory(saved.tensor, tensor) for tensor in statistics):
            saved.is_read = False
            if saved.evidence is not None:
                saved.evidence.checksum = None
        if outer is not None:
            outer(saved)

    try:
        running.on_save = mark
        return op()
    finally:
        running.on_save = outer
