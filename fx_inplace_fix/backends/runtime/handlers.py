"""What a scope does where a torch function mode is not told: the handlers of its patches."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import count
from threading import Thread
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction, Function
from torch.utils.checkpoint import CheckpointFunction

from ...capture.models import runs_stock_forward
from ...capture.recorded.events import ModuleCall, running, stack_now
from ...capture.recorded.saved import forget
from ...compat import patches
from ...compat import torch_private as private
from ...compat.patches import Handler, Interception
from ...effects.calls import Args, Kwargs, Op, map_tensors, tensors_in
from ...effects.tensors import is_parameter, root_of, special_view, storages_of
from ...ir.causes import Cause
from ...ir.rules import RULES
from ..graph.ops import copy_to_write
from .checkpoints import CheckpointedCall
from .contexts import track_attributes, watch_context
from .failures import second_try
from .hooks import foreign_hooks
from .policy import Policy, ScopeState
from .refused import is_in_model
from .scope import Scope, Steps, current_scope
from .unhooked import adopt_all
from .writes import PendingWrite

_module_calls = count()


def new_scope(
    policy: Policy,
    watches_modules: bool = True,
    is_separate: bool = False,
    is_in_backward: bool = False,
) -> Scope:
    """A scope with its patches. Watching each module call is for monitors and forward hooks."""
    return Scope(
        policy, _WITH_MODULES if watches_modules else _HANDLERS, is_separate, is_in_backward
    )


def _in_scope(handler: Callable[..., Any]) -> Handler:
    def handle(proceed: Handler, /, *args: Any, **kwargs: Any) -> Any:
        scope = current_scope()
        if scope is None:  # Another thread has just closed it.
            return proceed(*args, **kwargs)
        scope.mode.hook_all()
        return handler(scope, proceed, *args, **kwargs)

    private.never_compile(handle, handler)
    return handle


def _resume(policy: Policy, within: ModuleCall | None, work: Callable[[ScopeState], Any]) -> Any:
    """Runs a part of backward under the policy of the forward, on whichever thread that is."""
    scope, outer = new_scope(policy, is_in_backward=True), running.within
    try:
        running.within = within
        return scope.run(lambda: work(scope.state))
    finally:
        running.within = outer


def _on_push(scope: Scope, push: Handler, *hooks: Any) -> None:
    if private.in_func_transform() and torch.is_grad_enabled():
        raise RuntimeError("torch.func transforms support no checkpointing or saved-tensor hooks.")
    # A checkpoint's first pass keeps no tensor.
    push(*(hooks if private.is_checkpoint_first_pass(hooks[0]) else scope.hooks.over(hooks)))


def _on_forbid(scope: Scope, forbid: Handler, message: str, *args: Any) -> None:
    """A ban is about the user's hooks, and must not fail because of ours."""
    top = private.top_hooks()
    if top is None or foreign_hooks(top) is not None:
        forbid(message, *args)
    elif not private.is_ban_of_transforms(message):  # Ours can work with `torch.func`'s tensors.
        forbid(message, False)


def _checkpointed(scope: Scope, function: Callable[..., Any]) -> CheckpointedCall:
    resume = partial(_resume, scope.policy, running.within)
    return CheckpointedCall(function, scope.hooks, lambda work: resume(lambda _: work()))


def _on_checkpoint(scope: Scope, begin: Handler, function: Op, /, *args: Any, **kwargs: Any) -> Any:
    """`checkpoint` runs the function between the two steps of the generator that this returns."""
    call = _checkpointed(scope, function)

    def both_steps() -> Steps:
        with call.first_pass(private.checkpoint_inputs(args)):
            yield from begin(call.recompute, *args, **kwargs)

    steps = both_steps()
    scope.checkpoints.add(steps)
    return steps


def _on_context(scope: Scope, initialize: Handler, context: BackwardCFunction) -> None:
    if not torch.is_grad_enabled():
        return
    with private.torch_function_off():
        track_attributes(scope.state)
    resume = partial(_resume, scope.policy, running.within)
    watch_context(context, scope.state, scope.hooks, resume)


def _on_function(
    scope: Scope, apply: Handler, function: type[Function], /, *args: Any, **kwargs: Any
) -> Any:
    log = scope.policy.run_log
    if log is None or not log.is_awake:
        return _apply(scope, apply, function, args, kwargs)
    return log.function(partial(_apply, scope, apply), function, args, kwargs)


def _apply(
    scope: Scope, apply: Handler, function: type[Function], args: Args, kwargs: Kwargs
) -> Any:
    if function is CheckpointFunction:
        args = (_checkpointed(scope, args[0]).reentrant, *args[1:])
    refused, may_repair = scope.refused, scope.policy.may_repair
    with private.torch_function_off():
        marks_dirty = _marks_dirty(function)
        if may_repair and marks_dirty:
            args = refused.prepare_function(scope.state, function, args)
        args, kwargs = refused.redirected((args, kwargs))
        # Its kernel may write where no mode sees it.
        inputs = tensors_in(args) if marks_dirty else ()
        dirty = [tensor for tensor in inputs if not is_parameter(root_of(tensor))][:1]
    try:
        if dirty and may_repair:
            output = _apply_in_place(scope, function, partial(apply, **kwargs), args, dirty[0])
        else:
            output = apply(*args, **kwargs)
    except RuntimeError as error:
        with private.torch_function_off():
            second_try(scope.state, error, function, args, kwargs)
        raise
    with private.torch_function_off():
        for tensor in tensors_in(output) if may_repair else ():
            if torch.is_grad_enabled() and special_view(tensor):
                refused.views.note_passed(tensor)
    return output


def _marks_dirty(function: type[Function]) -> bool:
    methods = function.forward, function.setup_context
    return any(
        "mark_dirty" in getattr(getattr(m, "__code__", None), "co_names", ()) for m in methods
    )


def _apply_in_place(scope: Scope, function: Op, apply: Handler, args: Args, target: Tensor) -> Any:
    """Applies a Function that marks `target` dirty.

    With several outputs, PyTorch refuses that for a view. So a view is lent as a copy, and the
    result is written back.
    """
    with private.torch_function_off():
        is_view = private.base_of(target) is not None and target.requires_grad
    if not (is_view and torch.is_grad_enabled()):
        return PendingWrite(scope.state, function).run(lambda: apply(*args), [target])
    lent = copy_to_write(target)
    version = private.version_of(lent)
    output = apply(*(lent if item is target else item for item in args))
    if private.version_of(lent) == version:
        return output
    if isinstance(output, tuple) and len(output) > 1:
        scope.state.found(RULES[Cause.PASSED_THROUGH], target, function)
    target.copy_(lent)
    return map_tensors(lambda tensor: target if tensor is lent else tensor, output)


def _on_module(call: Handler, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Runs for each layer, and each frame here makes the search for an op's line longer."""
    scope, outer = current_scope(), running.within
    if scope is None:
        return call(module, *args, **kwargs)
    try:
        if outer is not None:
            running.within = ModuleCall(module, outer.root, outer.number, outer.stack)
        elif scope.policy.monitors:
            running.within = within = ModuleCall(module, module, next(_module_calls), stack_now())
            for monitor in scope.policy.monitors:
                monitor.begin_model(within)
        log = scope.mode.run_log
        if log is not None and log.is_awake:
            return log.module(partial(_call_module, scope, call), module, args, kwargs)
        if scope.mode.may_repair:
            return _call_module(scope, call, module, args, kwargs)
        return call(module, *args, **kwargs)
    finally:
        running.within = outer


private.never_compile(_on_module)


def _call_module(scope: Scope, call: Handler, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    if scope.mode.may_repair and private.has_forward_hooks(module):
        output = _call_hooked(scope, partial(call, module), module, args, kwargs)
    else:
        output = call(module, *args, **kwargs)
    if scope.refused.views.roots and not is_in_model():
        with private.torch_function_off():
            output = scope.refused.hand_over(output, ())
    return output


def _call_hooked(scope: Scope, call: Handler, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
    """Notes what a module's forward hooks are shown, so that no repaired write destroys it."""
    refused = scope.refused

    def show(value: Any) -> None:
        with private.torch_function_off():
            refused.shown.update(s for tensor in tensors_in(value) for s in storages_of(tensor))

    with private.torch_function_off():
        args, kwargs = refused.redirected((args, kwargs))
    show((args, kwargs))
    outer = refused.is_in_hooked_layer
    try:
        refused.is_in_hooked_layer = runs_stock_forward(module)
        refused.is_in_hooked_layer &= next(module.children(), None) is None
        output = call(*args, **kwargs)
    finally:
        refused.is_in_hooked_layer, refused.views.as_shown = outer, []
    show(output)
    return output


def _on_backward(scope: Scope, run: Handler, roots: Any, *args: Any, **kwargs: Any) -> Any:
    """Keeps the mode on while backward runs, because hooks may write, and even step a weight."""
    monitors = scope.policy.monitors if private.backward_id() == -1 else ()
    gradients = args[0] if args else ()
    inputs = args[3] if len(args) > 3 else kwargs.get("inputs")
    with private.torch_function_off():
        track_attributes(scope.state)
        scope.refused.begin_backward(inputs)
    was_active = scope.mode in private.active_modes()
    try:
        for monitor in monitors:
            monitor.begin_backward(roots, gradients)
        if not was_active:
            private.add_mode(scope.mode)
        result = run(roots, *args, **kwargs)
    except BaseException as error:
        for monitor in monitors:
            monitor.end_backward(error)
        raise
    finally:
        if not was_active:
            private.remove_mode(scope.mode)
    for monitor in monitors:
        monitor.end_backward(None)
    return result


def _on_broadcast(
    scope: Scope, broadcast: Handler, ddp: nn.Module, tensors: list[Tensor], *rest: object
) -> Any:
    write = PendingWrite(scope.state, "DDP's buffer broadcast", Cause.DDP_BROADCAST)
    return write.run(lambda: broadcast(ddp, tensors, *rest), tensors)


def _on_resize(scope: Scope, resize: Handler, storage: torch.UntypedStorage, size: int) -> Any:
    """An offloader frees a storage and refills it for backward, which must then read it there."""
    if not (size and storage.nbytes()):
        forget(storage)
    return resize(storage, size)


def _on_thread_start(scope: Scope, start: Handler, thread: Thread) -> None:
    if scope.policy.repairs:
        adopt_all()  # The new thread could not do that before a write of its own.
    run, helper_of = thread.run, scope if is_in_model() else None

    def run_in_scope() -> None:
        running.cause = Cause.THREAD
        own = Scope(scope.policy, _WITH_MODULES, helper_of=helper_of)
        try:
            scope.threads.append(own)
            if scope.mode.is_open:
                return own.run(run)
            return run()
        finally:
            scope.threads.remove(own)
            del vars(thread)["run"]

    vars(thread)["run"] = run_in_scope
    start(thread)


_HANDLERS: dict[Interception, Handler] = {
    patches.PUSH_HOOKS: _in_scope(_on_push),
    patches.FORBID_HOOKS: _in_scope(_on_forbid),
    patches.CHECKPOINT_STEPS: _in_scope(_on_checkpoint),
    patches.FUNCTION_CONTEXT: _in_scope(_on_context),
    patches.FUNCTION_APPLY: _in_scope(_on_function),
    patches.RUN_BACKWARD: _in_scope(_on_backward),
    patches.DDP_BROADCAST: _in_scope(_on_broadcast),
    patches.RESIZE_STORAGE: _in_scope(_on_resize),
    patches.THREAD_START: _in_scope(_on_thread_start),
}
_WITH_MODULES = _HANDLERS | {patches.MODULE_CALL: _on_module}
