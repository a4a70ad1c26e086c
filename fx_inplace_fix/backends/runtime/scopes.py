"""What the guard and the observer share: staying in force under other saved-tensor hooks."""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections.abc import Callable, Generator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from ...compat import patches
from ...compat import torch_private as private
from ...errors import is_refusal
from .checkpoints import Region, Watcher

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
Steps = Generator[None, None, None]


class _Active(threading.local):
    def __init__(self) -> None:
        self.scopes: list[Scope] = []
        self.checkpoints: WeakKeyDictionary[Steps, Scope] = WeakKeyDictionary()


active = _Active()


class Scope(Watcher):
    """A `with` block that handles every tensor saved in it, on this thread."""

    repairs = False
    subject: Any = None
    """Scopes with one subject count once, as when a recomputation re-enters an observer."""

    @abstractmethod
    def wrap(self, below: Hooks | None) -> Hooks:
        """This scope's hooks, which hand each tensor on to the hooks `below`."""

    def __enter__(self) -> Any:
        active.scopes.append(self)
        _INTERCEPTED.__enter__()
        # Where the user, and not `torch.func`, forbids hooks, autograd's own checks stay on.
        self.ban = private.why_hooks_are_forbidden()
        self.pushed = self.ban is None or _is_ban_of_transforms(self.ban)
        if self.pushed:
            private.allow_hooks()
            private.push_hooks(*_hooks_over(private.top_hooks()))

    def __exit__(self, *error: Any) -> None:
        if error[0] is not None:  # Torch 2.9 leaves a failed checkpoint open, hooks and all.
            for steps, scope in reversed(list(active.checkpoints.items())):
                if scope is self:
                    steps.close()
        if self.pushed:
            private.pop_hooks()
        if self.ban is not None:
            private.forbid_hooks(self.ban, False)
        _INTERCEPTED.__exit__()
        active.scopes.pop()


def observers() -> list[Scope]:
    return list({s.subject: s for s in active.scopes if not s.repairs}.values())


def innermost_guard() -> Any:
    return next((scope for scope in reversed(active.scopes) if scope.repairs), None)


def _in_force() -> list[Scope]:
    guard = innermost_guard()
    return [*observers(), guard] if guard else observers()


def _hooks_over(top: Hooks | None) -> Hooks:
    """Only the innermost hooks run, so ours must call the user's, or they would switch them off."""
    hooks = foreign = top and getattr(top[0], "foreign", top)
    for scope in _in_force():
        hooks = scope.wrap(hooks)
    assert hooks is not None
    if foreign:  # A selective checkpoint counts the ops of both passes, and must not see ours.
        hooks = _unseen_by_modes(hooks[0]), hooks[1]
    private.never_compile(*hooks)
    hooks[0].foreign = foreign  # type: ignore[union-attr]
    return hooks


def _unseen_by_modes(inner: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    def pack(tensor: Tensor) -> Any:
        with private.dispatch_modes_off():
            return inner(tensor)

    return pack


def _on_push(push: Callable[..., None], *hooks: Any) -> None:
    if private.in_func_transform() and torch.is_grad_enabled():
        raise RuntimeError("torch.func transforms support no checkpointing or saved-tensor hooks.")
    # A checkpoint's first pass keeps no tensor.
    push(*(hooks if private.is_checkpoint_first_pass(hooks[0]) else _hooks_over(hooks)))


def _is_ban_of_transforms(message: str) -> bool:
    return message.startswith("torch.func")


def _on_forbid(forbid: Callable[..., None], message: str, *args: Any) -> None:
    """`torch.func` forbids all hooks, but ours can work with its tensors."""
    top = private.top_hooks()
    if not (_is_ban_of_transforms(message) and top and getattr(top[0], "foreign", top) is None):
        forbid(message, *args)


def _on_function(apply: Callable[..., Any], function: type, /, *args: Any, **kwargs: Any) -> Any:
    if function is CheckpointFunction:
        args = (Region(args[0], _in_force()).reentrant, *args[1:])
    guard = innermost_guard()
    try:
        if guard is None:
            return apply(*args, **kwargs)
        return guard.apply_function(apply, function, args, kwargs)
    except RuntimeError as error:
        for observation in observers() if is_refusal(error) else ():
            observation.subject.explain(error, function, args, kwargs)
        raise


def _on_checkpoint(begin: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Steps:
    """`checkpoint` runs the function between the two steps of the generator that this returns."""
    region = Region(function, _in_force())

    def both_steps() -> Steps:
        with region.first_pass(private.checkpoint_inputs(args)):
            yield from begin(region.recompute, *args, **kwargs)

    steps = both_steps()
    active.checkpoints[steps] = active.scopes[-1]
    return steps


private.never_compile(_on_function, Region.__torch_function__)
_INTERCEPTED = patches.Intercepted(
    {
        patches.PUSH_HOOKS: _on_push,
        patches.FORBID_HOOKS: _on_forbid,
        patches.FUNCTION_APPLY: _on_function,
        patches.CHECKPOINT_STEPS: _on_checkpoint,
    }
)
