"""Logs the calls of a real run, from which `builder` makes a trace if a patch is asked for."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...compat import torch_private as private
from ...compat.torch_private import torch_function_off
from ...compat.tracing import any_autocast
from ...effects.calls import Args, Kwargs, Op, tensors_in
from ...effects.twins import Layout
from ...effects.writes import unread_by, written_by
from ...ir.site import Spot, path_in_torch, spot
from ..models import runs_stock_forward
from .entries import Call, Entered, Entry, Form, Left, MemoryId, Seen, Write
from .events import running
from .module_copies import ModuleCopies, ModuleCopy, own_tensors
from .results import add_results
from .saved import memories_of
from .stacks import Stack, Stacks
from .steps import LONGEST_STEP, Steps
from .tensors import KnownTensors, memory_of
from .writes import HolderSearch, unknown_holder

T = TypeVar("T")
# Each calls the code that is being logged, with the function or module, `args` and `kwargs`.
Run = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_BACKWARD = Tensor.backward, torch.autograd.backward, torch.autograd.grad


class _Thread(threading.local):
    """What this thread is in the middle of."""

    call: Call | None = None
    """The op, layer or Function that is running. What runs inside it is a part of it."""
    module: ModuleCopy | None = None
    above: tuple[FrameType, Stack] | None = None
    """The frame that logs the innermost running module, and the stack from there on."""
    arguments: Sequence[MemoryId] = ()
    """The memory that the outermost running module was given."""


class RunLog:
    """Is told of each op, module call, custom Function, save and backward pass of a run.

    It sees them as the user's code does, above any repair. A fault in here ends the logging and
    goes to `on_error`, and the run goes on.

    It rests while the run repeats healthy steps. A write that reaches a saved tensor wakes it
    for good, and one entry then stands for the ops that made and saved that tensor.
    """

    def __init__(self, on_error: Callable[[Exception], object]) -> None:
        self.steps, self._module_copies = Steps(), ModuleCopies()
        self.is_on = self.is_awake = True
        self._may_rest, self._has_rested = True, False
        self.has_failed = False
        """Whether a call has raised since the last backward pass, and may have ended the run."""
        self._on_error = on_error
        self._tensors = KnownTensors()
        self._stacks = Stacks()
        self._holders = HolderSearch(self._tensors, self._stacks)
        self._layers_met: set[object] = set()
        self._thread = _Thread()
        self._time = 0
        self._last_module: ModuleCopy | None = None

    @property
    def is_resting(self) -> bool:
        return self.is_on and not self.is_awake

    def set_resting(self, is_resting: bool) -> None:
        is_resting = is_resting and self._may_rest
        self.is_awake = self.is_on and not is_resting
        self._has_rested |= is_resting
        self.steps.current.has_gaps |= is_resting

    def stay_awake(self) -> None:
        """The later uses of a written tensor decide its repair, so none of them may be missed."""
        self.steps.current.has_gaps |= self.is_resting
        self._may_rest, self.is_awake = False, self.is_on

    def stop(self) -> None:
        self.is_on = self.is_awake = False

    def op(self, run: Run, function: Op, args: Args, kwargs: Kwargs) -> Any:
        if function in _BACKWARD:  # A pass is logged when the engine starts, without its ops.
            return run(function, args, kwargs)
        if self._thread.call is not None:
            self._safely(self._inner_op, function, args, kwargs)
            return run(function, args, kwargs)
        call = self._safely(self._begin_op, function, args, kwargs)
        return self._run(call, run, function, args, kwargs)

    def function(self, run: Run, function: Op, args: Args, kwargs: Kwargs) -> Any:
        """Logs `function.apply(*args)`."""
        if self._thread.call is not None:
            return run(function, args, kwargs)
        call = self._safely(self._begin, Form.FUNCTION, function, args, kwargs)
        return self._run(call, run, function, args, kwargs)

    def module(self, run: Run, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        thread = self._thread
        copied = self._safely(self._copy_of, module) if thread.call is None else None
        if copied is None:
            return run(module, args, kwargs)
        outer, output = (thread.module, thread.arguments, thread.above), None
        try:
            thread.module = self._last_module = copied
            self.steps.current.models[id(copied.model)] = copied.model
            if copied.is_layer and not _has_hooks(module, private.FORWARD_HOOKS):
                call = self._safely(self._begin_layer, module, copied, args, kwargs)
                return self._run(call, run, module, args, kwargs)
            thread.above = sys._getframe(), self._stacks.take(sys._getframe(1), thread.above)
            self._safely(self._enter, module, copied, args, kwargs, outer[0] is None)
            try:
                output = run(module, args, kwargs)
                return output
            finally:
                self._safely(self._leave, output)
        finally:
            thread.module, thread.arguments, thread.above = outer

    def save(self, tensor: Tensor) -> Call | None:
        """Logs that `tensor` is saved for backward. Returns the call to pass to `read`."""
        return self._safely(self._save, tensor)

    def read(self, saver: Call) -> None:
        """A backward pass reads a tensor that `saver` has saved."""
        if self.is_on:
            step, saver.read_at = self.steps.current, self._time
            step.reaches_back_to = min(step.reaches_back_to, saver.step)

    def begin_backward(self, roots: Sequence[object]) -> None:
        if self.is_awake:
            self._safely(self._begin, Form.READ, "backward", tuple(roots), {})

    def end_backward(self) -> None:
        if self.is_on:
            self.has_failed = False
            self.steps.end()
            self._tensors.forget_freed()

    def note_hazard(self) -> None:
        self.steps.current.has_news |= self.is_on
        self.steps.current.has_gaps |= self.is_resting

    def _safely(self, work: Callable[..., T], *args: Any) -> T | None:
        if not self.is_on:
            return None
        try:
            with torch_function_off():
                return work(*args)
        except Exception as error:
            self.stop()
            self._on_error(error)
            return None

    def _run(self, call: Call | None, run: Run, callee: Op, args: Args, kwargs: Kwargs) -> Any:
        if call is None:
            return run(callee, args, kwargs)
        try:
            self._thread.call = call
            result = run(callee, args, kwargs)
        except RuntimeError:
            self.has_failed = True
            raise
        finally:
            self._thread.call = None
        self._safely(add_results, call, self._tensors, (args, kwargs), result)
        return result

    def _add(self, entry: Entry) -> None:
        entries = self.steps.current.entries
        entries.append(entry)
        if len(entries) > LONGEST_STEP:
            self.end_backward()

    def _begin(
        self, form: Form, callee: Op | str, args: Args, kwargs: Kwargs, stack: Stack | None = None
    ) -> Call | None:
        grad_enabled = torch.is_grad_enabled()
        if not grad_enabled and private.backward_id() != -1:  # It computes a gradient.
            return None
        known, step, module = self._tensors, self.steps.current.number, self._thread.module
        found: list[tuple[Seen, Tensor]] = []
        args = tuple([known.in_place_of(argument, found) for argument in args])
        kwargs = kwargs and known.in_place_of(kwargs, found)
        operands = [seen for seen, _ in found]
        for seen in operands:
            seen.last_step = step
        self._time += 1
        stack = stack or self._stacks.take(sys._getframe(3), self._thread.above)
        call = Call(
            form,
            callee,
            args,
            kwargs or {},
            operands,
            [seen for seen, tensor in found if tensor.requires_grad] if grad_enabled else [],
            stack.spot,
            stack.frames,
            "" if module is None else module.path,
            grad_enabled,
            any_autocast(),
            step,
            self._time,
        )
        self._add(call)
        return call

    def _begin_op(self, function: Op, args: Args, kwargs: Kwargs) -> Call | None:
        stack = self._stacks.take(sys._getframe(3), self._thread.above)
        at = stack.spot
        if at[2] is not None and _is_optimizers(at[2][0].co_filename):
            return None  # A step that comes too early is mended by moving it, which needs no trace.
        targets = written_by(function, args, kwargs)
        self._catch_up(targets)
        call = self._begin(Form.OP, function, args, kwargs, stack)
        if call is not None and targets:
            write = self._write(call, targets, unread_by(function, args, kwargs), at)
            write.layouts = dict(zip(call.operands, map(Layout.of, tensors_in((args, kwargs)))))
        return call

    def _begin_layer(
        self, layer: nn.Module, copied: ModuleCopy, args: Args, kwargs: Kwargs
    ) -> Call | None:
        call = self._begin(Form.LAYER, copied.copy, args, kwargs)
        if call is not None:
            call.state = []
            for name, tensor in own_tensors(layer, copied.path):
                seen = self._tensors[tensor]
                seen.name = name
                call.state.append(seen)
                if call.grad_enabled and tensor.requires_grad:
                    call.differentiable.append(seen)
            call.hooked = bool(call.differentiable) and _has_hooks(layer, private.BACKWARD_HOOKS)
        return call

    def _catch_up(self, targets: list[Tensor]) -> None:
        """Logs the saves of these tensors that were made while the log was resting."""
        for target in targets if self._has_rested else ():
            records = (saved for memory in memories_of(target) for saved in memory.saved())
            saves = [saved.evidence for saved in records if saved.is_read and saved.evidence]
            missed = [save for save in saves if save.call is None]
            if missed:
                call = self._made_earlier(target)
                for save in missed:
                    save.call = call

    def _made_earlier(self, tensor: Tensor) -> Call | None:
        """One entry for the ops that made `tensor` and saved it."""
        if tensor.is_leaf or private.base_of(tensor) is not None or self._tensors.get(tensor):
            return self._save(tensor)
        call = self._begin(Form.READ, "an earlier op", (), {})
        if call is not None:
            add_results(call, self._tensors, ((), {}), tensor)
            call.saves.append((memory_of(tensor), None))
        return call

    def _inner_op(self, function: Op, args: Args, kwargs: Kwargs) -> None:
        call, targets = self._thread.call, written_by(function, args, kwargs)
        if call is not None and targets:
            self._write(call, targets, unread_by(function, args, kwargs), spot())

    def _write(
        self, call: Call, targets: list[Tensor], statistics: list[Tensor], at: Spot
    ) -> Write:
        write = call.write or Write(at, on_cpu=all(target.is_cpu for target in targets))
        for target in targets:
            seen = self._operand_for(call, target)
            if seen is None or seen in write.targets:  # The call has made it for itself.
                continue
            call.write = write
            write.targets.append(seen)
            if any(target is other for other in statistics):
                write.statistics.append(seen)
            elif seen not in call.state and not write.holders:
                self._find_holders(call, write, target, seen)
        return write

    def _operand_for(self, call: Call, tensor: Tensor) -> Seen | None:
        """The operand that is `tensor`, or that the call has taken it from as a view."""
        seen, memory = self._tensors.get(tensor), memory_of(tensor)
        operands = (*call.operands, *call.state)
        if seen in operands:
            return seen
        sharing = next((s for s in operands if memory is not None and s.memory is memory), None)
        if sharing is None and seen is not None and call.form is Form.FUNCTION:
            call.state = [*call.state, seen]  # It has reached the tensor through Python state.
            return seen
        return sharing

    def _find_holders(self, call: Call, write: Write, target: Tensor, seen: Seen) -> None:
        thread = self._thread
        # A hook may have kept the tensor even if the loop or another thread now writes to it.
        copied = thread.module or self._last_module
        model = None if copied is None else copied.root()
        if thread.module is None and running.within is not None:  # It began while the log rested.
            model = running.within.root
        write.holders, is_new = self._holders.find(target, seen, call.stack, model)
        if any(seen.memory is memory for memory in thread.arguments):
            write.holders.append(unknown_holder(seen, "the model's caller"))
        # The layers of a `Sequential` share a line, and each has its own constructor to edit.
        layer = call.module, call.stack[:1] and id(call.stack[0][0])
        if is_new or layer not in self._layers_met:
            self._layers_met.add(layer)
            self.steps.current.has_news = True

    def _save(self, tensor: Tensor) -> Call | None:
        # Outside any call, it is a checkpoint that saves, or an `apply` that was bound earlier.
        call = self._thread.call or self._begin(Form.READ, "save", (tensor,), {})
        if call is not None:
            call.saves.append((memory_of(tensor), self._tensors.get(tensor)))
        return call

    def _copy_of(self, module: nn.Module) -> ModuleCopy:
        copied = self._module_copies.known(module)
        if copied is None:
            copied = self._module_copies.add(module, self._stacks.frames())
            for name, tensor in own_tensors(copied.root() or module, ""):
                self._tensors[tensor].name = name
        return copied

    def _enter(
        self, module: nn.Module, copied: ModuleCopy, args: Args, kwargs: Kwargs, is_outermost: bool
    ) -> None:
        inputs = [self._tensors[a] if isinstance(a, Tensor) else None for a in args]
        if is_outermost and not copied.is_layer:
            self._thread.arguments = [memory_of(t) for t in tensors_in((args, kwargs))]
        is_opaque = runs_stock_forward(module) or _has_hooks(module, private.BACKWARD_HOOKS)
        at = spot() if is_opaque else (None, None, None)
        has_hooks = _has_hooks(module, private.FORWARD_HOOKS)
        layer = copied.copy if copied.is_layer else None
        self._add(Entered(layer, copied.path, inputs, at, is_outermost, is_opaque, has_hooks))

    def _leave(self, output: object) -> None:
        fields = None if isinstance(output, Tensor) else getattr(output, "__dict__", None)
        tensors = [self._tensors[tensor] for tensor in tensors_in(fields or output)]
        self._add(Left(self._tensors[output] if isinstance(output, Tensor) else None, tensors))


@cache
def _is_optimizers(file: str) -> bool:
    return path_in_torch(file).startswith("optim/")


def _has_hooks(module: nn.Module, tables: Sequence[str]) -> bool:
    return any(map(vars(module).get, tables)) or any(private.GLOBAL_HOOKS)
