"""The ways in which a process, or a thread of it, can end."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType, TracebackType
from typing import NoReturn

from ...compat.processes import after_process_fails
from ...ir.site import is_ours
from .messages import process_name


def before_exit(callback: Callable[[], None]) -> None:
    """Calls `callback` at a normal exit, and at `os._exit`, with which forked children end."""
    exit_now = os._exit

    def call_and_exit(status: int) -> NoReturn:
        try:
            callback()
        finally:
            exit_now(status)

    atexit.register(callback)
    os._exit = call_and_exit  # type: ignore[assignment]


def before_sigterm(callback: Callable[[], None]) -> None:
    """Calls `callback` before SIGTERM ends the process, unless the script handles that itself."""

    def call_and_end(number: int, frame: FrameType | None) -> None:
        try:
            callback()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        with suppress(ValueError):  # Only the main thread may set a handler.
            signal.signal(signal.SIGTERM, call_and_end)


def after_failure(callback: Callable[[str], None], is_root: Callable[[], bool]) -> None:
    """Calls `callback` with the name of a thread or child process that ends with an error.

    The script may never notice that, and exit with 0. The root process is left out, because the
    supervisor sees its exit status.
    """
    print_thread_error, print_error = threading.excepthook, sys.excepthook

    def on_thread_error(arguments: threading.ExceptHookArgs) -> None:
        if arguments.exc_type is not SystemExit:
            callback(f"the thread {threading.current_thread().name}")
        print_thread_error(arguments)

    def on_error(kind: type, error: BaseException, frames: TracebackType | None) -> None:
        if not is_root():
            callback(f"the process that runs {sys.argv[0]}")
        if print_error is sys.__excepthook__:
            _print_without_our_frames(error)
        else:
            print_error(kind, error, frames)

    threading.excepthook, sys.excepthook = on_thread_error, on_error
    after_process_fails(lambda: callback(f"the process {process_name()}"))


def _print_without_our_frames(error: BaseException) -> None:
    whole = traceback.TracebackException.from_exception(error)
    shown: traceback.TracebackException | None = whole
    while shown is not None:
        shown.stack[:] = [frame for frame in shown.stack if not is_ours(frame.filename)]
        shown = shown.__cause__ or shown.__context__
    sys.stderr.write("".join(whole.format()))
