"""Temporary patches of torch, which only the thread that asked for them feels."""

from __future__ import annotations

import inspect
import threading
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from . import torch_private
from .locks import locked
from .lookup import exists

Handler = Callable[..., Any]
_patching = threading.RLock()  # A finalizer may end a `with` block at any moment.


class Interception:
    """Sends calls of `owner.name` to `handler(proceed, *args)` while a handler is installed.

    The newest handler runs first, and `proceed` leads to the next one, or to the original.

    An interrupt can cut `install` or `uninstall` short at any line. Neither counts anything, so
    calling `uninstall` again always finishes the job. `Intercepted` calls both under a lock.
    """

    def __init__(self, owner: object, name: str) -> None:
        self.owner, self.name = owner, name
        self.exists = exists(owner) and hasattr(owner, name)
        self.handlers: dict[object, tuple[int, Handler]] = {}
        """Each user's thread and handler, the newest last."""
        self.by_thread: dict[int, tuple[Handler, ...]] = {}
        """The distinct handlers of each thread, in the same order."""
        self.original: Any = None
        self.replacement: Any = None
        self.is_inherited = False

    def install(self, user: object, handler: Handler) -> None:
        if not self.exists:
            return self._warn()
        own, thread = vars(self.owner).get(self.name), get_ident()
        if not self.handlers and (own is None or own is not self.replacement):
            self.is_inherited = own is None
            original = own or self._inherited()
            if original is not self.original:
                self.original, self.replacement = original, self._replace(original)
            setattr(self.owner, self.name, self.replacement)
        self.handlers[user] = thread, handler
        earlier = self.by_thread.get(thread, ())
        self.by_thread[thread] = earlier if handler in earlier else (*earlier, handler)
        return None

    def uninstall(self, user: object) -> None:
        self.handlers.pop(user, None)
        by_thread: dict[int, tuple[Handler, ...]] = {}
        for thread, handler in dict.fromkeys(self.handlers.values()):
            by_thread[thread] = (*by_thread.get(thread, ()), handler)
        self.by_thread = by_thread
        own = vars(self.owner).get(self.name)
        # A patch that other code has laid over ours stays, and ours then passes calls on.
        if self.handlers or own is None or own is not self.replacement:
            return
        if self.is_inherited:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.original)

    def _warn(self) -> None:
        warnings.warn(
            f"Torch {torch.__version__} has no `{self.name}`, so fx_inplace_fix does not see what "
            "took its place. A write in there may be neither repaired nor reported.",
            stacklevel=1,  # So that it shows only once.
        )

    def _inherited(self) -> object:
        bases = inspect.getmro(self.owner)  # type: ignore[arg-type]
        return next(vars(base)[self.name] for base in bases if self.name in vars(base))

    def _replace(self, original: Any) -> Any:
        def replacement(*args: Any, **kwargs: Any) -> Any:
            proceed = original
            for handler in () if is_dynamo_compiling() else self.by_thread.get(get_ident(), ()):
                proceed = partial(handler, proceed)
            return proceed(*args, **kwargs)

        def class_replacement(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            proceed = original.__get__(None, cls)
            for handler in () if is_dynamo_compiling() else self.by_thread.get(get_ident(), ()):
                proceed = partial(handler, proceed, cls)
            return proceed(*args, **kwargs)

        if type(original).__name__.startswith("classmethod"):
            return classmethod(class_replacement)
        replacement.intercepts = original  # type: ignore[attr-defined]
        return replacement


class Intercepted:
    """A `with` block under several interceptions. It may be ended twice, and from any thread."""

    def __init__(self, handlers: Mapping[Interception, Handler]) -> None:
        self.handlers = handlers

    @locked(_patching)
    def __enter__(self) -> None:
        try:
            for interception, handler in self.handlers.items():
                interception.install(self, handler)
        except BaseException:
            self.__exit__()
            raise

    @locked(_patching)
    def __exit__(self, *error: object) -> None:
        for interception in self.handlers:
            interception.uninstall(self)


def assign_visibly(proceed: Handler, tensor: torch.Tensor, name: str, value: Any) -> None:
    """A handler for `SET_ATTRIBUTE`. Two setters write without telling a torch function mode."""
    if name in ("real", "imag"):
        getattr(tensor, name)[...] = value
    else:
        proceed(tensor, name, value)


MODULE_CALL = Interception(*torch_private.MODULE_CALL)
FUNCTION_APPLY = Interception(torch.autograd.Function, "apply")
FUNCTION_CONTEXT = Interception(torch.autograd.function.BackwardCFunction, "__init__")
PUSH_HOOKS = Interception(*torch_private.PUSH_HOOKS)
FORBID_HOOKS = Interception(*torch_private.FORBID_HOOKS)
CHECKPOINT_STEPS = Interception(*torch_private.CHECKPOINT_STEPS)
RUN_BACKWARD = Interception(*torch_private.RUN_BACKWARD)
DDP_BROADCAST = Interception(*torch_private.DDP_BROADCAST)
RESIZE_STORAGE = Interception(torch.UntypedStorage, "resize_")
SET_ATTRIBUTE = Interception(torch.Tensor, "__setattr__")
THREAD_START = Interception(threading.Thread, "start")
