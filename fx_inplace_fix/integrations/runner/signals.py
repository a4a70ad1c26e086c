"""Passes the command's signals on to the script, each exactly once."""

from __future__ import annotations

import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
# Exits at any of those signals, and at the end of its input, when the command is gone.
_WITNESS = f"""\
import os, signal
for number in {[int(number) for number in _SIGNALS]}:
    signal.signal(number, lambda *_: os._exit(0))
os.read(0, 1)
"""


class _Witness:
    """An idle process in our process group, which tells whether a signal went to the whole group.

    Ctrl-C does, so the script has it already, and a second one would break into the script's own
    handler. `kill PID` reaches the command alone. A handler is not told which of the two it was.
    """

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        command = [sys.executable, "-I", "-S", "-c", _WITNESS]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def got_it_too(self) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout=0.3)
            self.close()
            self._start()
            return True
        return False

    def close(self) -> None:
        self.process.communicate()


@contextmanager
def signals_passed_to(script: subprocess.Popen[bytes]) -> Iterator[list[signal.Signals]]:
    """In this block, signals act on `script` and not on us. Gives the list of those that came."""
    received: list[signal.Signals] = []

    def pass_on(number: int, frame: FrameType | None) -> None:
        received.append(signal.Signals(number))
        if not witness.got_it_too():
            script.send_signal(number)

    with ExitStack() as cleanup:
        witness = _Witness()
        cleanup.callback(witness.close)
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if signal.getsignal(number) is not signal.SIG_IGN:  # As under `nohup`.
                    cleanup.callback(signal.signal, number, signal.signal(number, pass_on))
        yield received
