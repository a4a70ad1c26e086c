"""The torch function mode that sees each write before it happens."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ...capture.recorded.events import running
from ...capture.recorded.saved import SavedTensor, is_saved
from ...compat import torch_private as private
from ...effects.calls import Args, Kwargs, Op, name_of, short_name, slots_of, tensors_in
from ...effects.questions import AUTOGRAD_STATE, QUESTIONS
from ...effects.tensors import PLAIN_TYPES, shares_memory
from ...effects.writes import (
    MAKES_LEAF,
    SPLITS,
    finder_for,
    is_collective,
    is_recorded,
    unread_by,
    written_by,
)
from ...ir.hazard import Cause
from .causes import inference_tensor
from .failures import second_try
from .policy import ScopeState
from .refused import RefusedWrites
from .writes import PendingWrite, assign_data, export, preserve_recent, reaches_nothing

_BACKWARD = Tensor.backward, torch.autograd.backward, torch.autograd.grad
_EXPORTS = frozenset({"numpy", "__array__", "__dlpack__"})


class _Role(Enum):
    QUESTION = "asks about a tensor, and reads no values"
    PLAIN = "only reads its operands"
    IN_PLACE = "writes to its first operand"
    SWITCHED = "does so if it is given `inplace=True`"
    WRITER = "may write to some"
    SOURCE = "makes tensors that may refuse a write"
    EXPORT = "hands memory to code that no mode sees"
    SET_DATA = "gives a tensor other memory"
    BACKWARD = "starts a backward pass"


class _Roles(dict[Any, _Role]):
    def __missing__(self, function: Op) -> _Role:
        return self.setdefault(function, _role_of(function))


def _role_of(function: Op) -> _Role:
    name = short_name(function)
    if function in _BACKWARD:
        return _Role.BACKWARD
    if name in QUESTIONS | AUTOGRAD_STATE:
        return _Role.QUESTION
    if name in SPLITS | MAKES_LEAF:
        return _Role.SOURCE
    if name in _EXPORTS:
        return _Role.EXPORT
    if name == "data =":
        return _Role.SET_DATA
    if finder_for(function) is None:
        return _Role.PLAIN
    if name_of(function).startswith("Tensor."):
        return _Role.IN_PLACE
    return _Role.SWITCHED if "inplace" in slots_of(function, (), {}) else _Role.WRITER


_roles = _Roles()
# Each op is compared with these, and a global is found faster than a member of an enum.
_QUESTION, _PLAIN = _Role.QUESTION, _Role.PLAIN
_IN_PLACE, _SWITCHED = _Role.IN_PLACE, _Role.SWITCHED


class WriteInterception(TorchFunctionMode):
    """Sends each op of a scope on its way. Most only read, and pass straight through."""

    def __init__(
        self, state: ScopeState, refused: RefusedWrites, on_closed: Callable[[], None]
    ) -> None:
        super().__init__()
        self.state, self.refused, self.views = state, refused, refused.views
        self.monitors, self.may_repair = state.policy.monitors, state.policy.may_repair
        self.run_log = state.policy.run_log
        self.is_open = True
        self.on_closed = on_closed
        """Tidies up in a thread that has outlived the scope, which only that thread can do."""

    def __torch_function__(
        self, function: Op, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if is_dynamo_compiling():
            return function(*args, **(kwargs or {}))
        if not self.is_open:
            self.on_closed()
            return function(*args, **(kwargs or {}))
        role = _roles[function]
        try:
            if self.monitors and role is not _QUESTION:
                return self._monitored(role, function, args, kwargs or {})
            if kwargs or (role is not _PLAIN and role is not _QUESTION) or self.views.redirecting:
                return self._call(function, args, kwargs or {})
            return function(*args)
        except RuntimeError as error:
            arguments = second_try(self.state, error, function, args, kwargs or {})
            if arguments is None:
                raise
        return self._call(function, *arguments)

    def _monitored(self, role: _Role, function: Op, args: Args, kwargs: Kwargs) -> Any:
        outer, log = running.op, self.run_log
        try:
            running.op = function, args, kwargs
            if log is not None and log.is_awake:
                result = log.op(self._call, function, args, kwargs)
            elif kwargs or role is not _PLAIN or self.views.redirecting:
                result = self._call(function, args, kwargs)
            else:
                result = function(*args)
        finally:
            running.op = outer
        if torch.is_inference_mode_enabled():
            inference_tensor.note_made(self.state, function, result)
        return result

    def _call(self, function: Op, args: Args, kwargs: Kwargs) -> Any:
        role, refused = _roles[function], self.refused
        if not (self.views.redirecting or (kwargs and _has_special_keyword(kwargs))):
            is_off = role is _SWITCHED and kwargs.get("inplace") is False
            if is_off or role is _PLAIN or role is _QUESTION:
                return function(*args, **kwargs)
            is_simple = role is _IN_PLACE or (role is _SWITCHED and kwargs.get("training", True))
            if is_simple and self._takes_short_way(function, args, kwargs):
                return function(*args, **kwargs)
        if role is _Role.BACKWARD:  # Gradients are asked for the leaf itself.
            args = (refused.redirected(args[0]), *args[1:])
            return function(*args, **kwargs)
        args, kwargs = refused.arguments(self.state, function, args, kwargs)
        if role is _Role.SET_DATA:
            return assign_data(self.state, args[0], args[1], lambda: function(*args))
        if role is _Role.EXPORT:
            export(self.state, args[0])
        targets = written_by(function, args, kwargs)
        if not targets:
            result = function(*args, **kwargs)
            if self.may_repair:
                refused.note_result(function, args, kwargs, result)
            return result
        is_ordinary = kwargs.get("out") is None and self.views.is_ordinary_write(targets)
        if is_ordinary or not self.may_repair:
            return self._perform(function, args, kwargs, targets=targets)
        return refused.write(self.state, self._perform, (function, args, kwargs), targets)

    def _takes_short_way(self, function: Op, args: Args, kwargs: Kwargs) -> bool:
        """Whether all is safe for a write to the first operand, at little cost."""
        if self.state.before_write or not args or type(args[0]) not in PLAIN_TYPES:
            return False
        target, operands = args[0], (*args[1:], *kwargs.values()) if kwargs else args[1:]
        if not target.is_leaf:
            return preserve_recent(target, operands, may_copy=not self.monitors)
        if self.views.views or is_recorded(function, args, kwargs):
            return False
        return reaches_nothing(self.state, function, target)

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


def _has_special_keyword(kwargs: Kwargs) -> bool:
    return kwargs.get("out") is not None or "requires_grad" in kwargs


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
