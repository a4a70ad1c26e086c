"""Holds a lock in a way that no interrupt can leave it held."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def locked(lock: threading.RLock) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Runs a function under `lock`.

    `with lock:` would not do. From Python 3.14 on, Ctrl-C can arrive after `__enter__` has
    returned and before the block has begun, and `__exit__` is then never called.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                lock.acquire()
                return function(*args, **kwargs)
            finally:
                try:  # noqa: SIM105 (An interrupt could hit `suppress` on its way in.)
                    lock.release()
                except RuntimeError:  # The interrupt came while this thread was waiting.
                    pass

        return call

    return decorate
