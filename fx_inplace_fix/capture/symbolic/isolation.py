"""Keeps a trace from leaving a mark on the process, even when it is interrupted."""

from __future__ import annotations

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")


def finally_undo(work: Callable[[], T], undo: Callable[[], object]) -> T:
    """Like `try` and `finally`, but an interrupt inside `undo` does not leave it half done."""
    try:
        return work()
    finally:
        try:
            undo()
        except BaseException:
            undo()
            raise


@contextmanager
def collection_paused() -> Iterator[None]:
    """A finalizer in mid-trace would look like the model's code, and full collections are slow."""
    collecting = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if collecting:
            gc.enable()


class QuietThread:
    """Drops the warnings of this thread alone. `catch_warnings` would silence every thread."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.filters: Any = warnings.filters
        self.entry = "ignore", self, Warning, None, 0

    def match(self, message: str) -> bool:
        """Python calls this in place of a filter's regular expression."""
        return threading.get_ident() == self.thread

    def __enter__(self) -> None:
        self.filters.insert(0, self.entry)

    def __exit__(self, *error: object) -> None:
        with suppress(ValueError):
            self.filters.remove(self.entry)
