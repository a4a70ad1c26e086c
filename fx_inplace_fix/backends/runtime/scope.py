"""A stretch of one thread's work in which every save and every write is seen."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from ...capture.recorded.events import running
from ...compat import frames
from ...compat import torch_private as private
from ...compat.patches import SET_ATTRIBUTE, Handler, Intercepted, Interception, assign_visibly
from .contexts import track_attributes
from .copies import protect_from_outside
from .failures import explain_escaped
from .hooks import SavedTensorHooks, foreign_hooks
from .interception import WriteInterception
from .policy import Policy, ScopeState
from .refused import RefusedWrites
from .unhooked import any_tensor_is_saved

T = TypeVar("T")
Steps = Generator[None, None, None]


class _Active(threading.local):
    scope: Scope | None = None


_active = _Active()


def current_scope() -> Scope | None:
    """The innermost scope that is open on this thread."""
    scope = _active.scope
    while scope is not None and not scope.mode.is_open:
        scope = scope.outer
    return scope


class Scope:
    """Saved-tensor hooks, a torch function mode and some patches of torch, which end together.

    An inner scope takes the place of the outer one, and follows both policies. Ctrl-C can arrive
    between any two lines, so `_leave` counts nothing: it looks at what is there and removes it,
    and may run again after an interrupt.

    Args:
        policy: What to do about writes.
        handlers: The patches of torch that the scope needs.
        is_separate: Whether it ignores the scope around it, as a trial run on copies does.
        is_in_backward: Whether it resumes a scope of the forward pass, and so has no stand-ins.
        helper_of: The scope of the forward that has started this thread, and shares its tensors.
    """

    def __init__(
        self,
        policy: Policy,
        handlers: dict[Interception, Handler],
        is_separate: bool = False,
        is_in_backward: bool = False,
        helper_of: Scope | None = None,
    ) -> None:
        self.outer = outer = current_scope()
        parent = helper_of or (None if is_separate else outer)
        self.protects = policy.outside_writes and not is_in_backward
        state = ScopeState(policy.within(parent.policy) if parent else policy)
        self.state: ScopeState = state
        self.policy: Policy = state.policy
        inherited = parent.state.exposed if parent else None
        state.exposed = weakref.WeakSet() if self.protects else inherited
        self.owns_stand_ins = parent is None or is_in_backward or not parent.policy.may_repair
        self.refused: RefusedWrites = (
            RefusedWrites() if parent is None or self.owns_stand_ins else parent.refused
        )
        self.hooks = SavedTensorHooks(state)
        self.mode = WriteInterception(state, self.refused, self.hooks)
        self.patches = Intercepted(handlers)
        # A patch of `Tensor` slows every op down for a while, so this one waits for its need.
        self.complex_patch = Intercepted({SET_ATTRIBUTE: assign_visibly})
        self.hooks.on_complex = self._on_complex
        state.before_write = parent.state.before_write if parent and not is_in_backward else []
        self.checkpoints: weakref.WeakSet[Steps] = weakref.WeakSet()
        self.threads: list[Scope] = []
        """The scopes of the threads that were started in this one."""
        ours = (m for m in private.active_modes() if isinstance(m, WriteInterception))
        self._replaced = next((mode for mode in ours if mode.is_open), None)
        self._ban = private.why_hooks_are_forbidden()
        self._on_save = running.on_save
        self._restore_switch = private.torch_function_switch()
        self._thread = threading.get_ident()

    def run(self, work: Callable[[], T], is_lazy: bool = False) -> T:
        """Calls `work` in the scope. A lazy one looks at no op until a tensor has been saved."""
        try:
            self._enter(is_lazy)
            result = work()
            self._finish()
            return result
        except BaseException as error:
            self._explain(error)
            raise
        finally:
            try:
                self._leave()
            except BaseException:
                self._leave()
                raise

    @contextmanager
    def block(self) -> Iterator[None]:
        """The scope as a `with` block. If an interrupt skips `__exit__`, the generator ends it."""
        try:
            self._enter(is_lazy=False)
            yield
        except BaseException as error:
            self._explain(error)
            raise
        finally:
            try:
                self._finish()
                self._leave()
            except BaseException:
                self._restore_switch()
                self._leave()
                raise

    def _enter(self, is_lazy: bool) -> None:
        is_idle = is_lazy and not (torch.is_grad_enabled() or any_tensor_is_saved())
        if self.outer is not None:
            self.outer.mode.hook_all()
        _active.scope = self
        self.patches.__enter__()
        # Where the user, and not `torch.func`, forbids hooks, autograd's own checks stay on.
        is_allowed = self._ban is None or private.is_ban_of_transforms(self._ban)
        if is_allowed and self.mode.op_hooks is None:
            private.allow_hooks()
            private.push_hooks(*self.hooks.over(foreign_hooks(private.top_hooks())))
        if self._replaced is not None:
            private.replace_mode(self._replaced, self.mode)
        elif is_idle:
            running.on_save = self._wake
        else:
            private.add_mode(self.mode)

    def _on_complex(self) -> None:
        self.state.needs_all_saves = True
        self.complex_patch.__enter__()

    def _wake(self, _: object) -> None:
        running.on_save = self._on_save
        private.add_mode(self.mode)

    def _finish(self) -> None:
        self.refused.report_stale_pieces(self.state)
        if not (self.state.before_write or self.protects or self.hooks.recomputed):
            return
        with private.torch_function_off():
            track_attributes(self.state)
            if self.protects and self.state.exposed:
                protect_from_outside(self.state.exposed)
                self.state.exposed.clear()
            # A checkpoint hands on what it has recomputed past our unpack hook.
            while self.hooks.recomputed:
                saved = self.hooks.recomputed.pop()
                for monitor in self.policy.monitors:
                    monitor.check(saved)

    def _explain(self, error: BaseException) -> None:
        if not isinstance(error, Exception):
            if not isinstance(error, GeneratorExit):  # That may come at any later time.
                self._restore_switch()
            return frames.finish_interrupted_blocks(error)
        if self.hooks.recomputed:  # A recomputation ends early by an exception.
            self._finish()
        explain_escaped(self.state, error)
        return self.refused.explain(error)

    def _leave(self) -> None:
        self.close()
        if threading.get_ident() != self._thread:  # A dropped generator may end on any thread.
            return
        for steps in list(self.checkpoints):  # Torch 2.9 leaves a failed checkpoint open.
            if inspect.getgeneratorstate(steps) != inspect.GEN_RUNNING:
                steps.close()
        self.hooks.pop(also_wrapped=True)
        if self._ban is not None:
            private.forbid_hooks(self._ban, False)
        if self._replaced is not None and self._replaced.is_open:
            private.replace_mode(self.mode, self._replaced)
        else:
            private.remove_mode(self.mode)
        running.on_save = self._on_save
        _active.scope = current_scope()

    def close(self) -> None:
        """Ends what other threads can feel: the patches, and the scopes of running threads."""
        self.mode.close()
        self.hooks.on_complex = None
        self.patches.__exit__()
        self.complex_patch.__exit__()
        for scope in list(self.threads):
            scope.close()
