"""Temporary, reference-counted patches of torch that only the asking thread feels."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from . import torch_private

Handler = Callable[..., Any]


class _Handlers(threading.local):
    def __init__(self) -> None:
        self.stack: list[Handler] = []


class Interception:
    """Sends calls of `owner.name` to `handler(original, *args)`, while a handler is installed."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.handlers = _Handlers()
        self.lock = threading.RLock()  # A finalizer may end a `with` block at any moment.
        self.users = 0
        self.original: Any = None
        self.replacement: Any = None
        self.inherited = False

    def install(self, handler: Handler) -> None:
        with self.lock:
            if not self.users:
                own = vars(self.owner).get(self.name)
                self.inherited = own is None
                original = own or inspect.getattr_static(self.owner, self.name)
                if original is not self.original:
                    self.original, self.replacement = original, self._replace(original)
                setattr(self.owner, self.name, self.replacement)
            self.users += 1
        self.handlers.stack.append(handler)

    def uninstall(self) -> None:
        self.handlers.stack.pop()
        with self.lock:
            self.users -= 1
            if self.users:
                return
            if self.inherited:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, self.original)

    def _replace(self, original: Any) -> Any:
        handlers = self.handlers

        def call(proceed: Handler, /, *args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling() and handlers.stack:
                return handlers.stack[-1](proceed, *args, **kwargs)
            return proceed(*args, **kwargs)

        if type(original).__name__.startswith("classmethod"):
            return classmethod(lambda cls, *a, **k: call(original.__get__(None, cls), cls, *a, **k))

        def replacement(*args: Any, **kwargs: Any) -> Any:
            return call(original, *args, **kwargs)

        replacement.intercepts = original  # type: ignore[attr-defined]
        return replacement


class Intercepted:
    """A `with` block under several interceptions."""

    def __init__(self, handlers: dict[Interception, Handler]) -> None:
        self.handlers = handlers

    def __enter__(self) -> None:
        for interception, handler in self.handlers.items():
            interception.install(handler)

    def __exit__(self, *error: object) -> None:
        for interception in self.handlers:
            interception.uninstall()


MODULE_CALL = Interception(*torch_private.MODULE_CALL)
FUNCTION_APPLY = Interception(torch.autograd.Function, "apply")
PUSH_HOOKS = Interception(*torch_private.PUSH_HOOKS)
FORBID_HOOKS = Interception(*torch_private.FORBID_HOOKS)
CHECKPOINT_STEPS = Interception(*torch_private.CHECKPOINT_STEPS)
