"""Starts a script, gathers what its processes report, and stops them after their last step."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import tempfile
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import IO, TYPE_CHECKING

from .messages import (
    INVITATION,
    Finished,
    Found,
    Invitation,
    Message,
    Missed,
    Seeded,
    Settings,
    Started,
    Stepped,
    Warned,
)
from .signals import signals_passed_to

if TYPE_CHECKING:
    from ...ir.hazard import Hazard, Unexamined

Seeds = Mapping[tuple[str, ...], Sequence[float]]
"""The seeds that each function of each process has set, in order."""

_PATIENCE = 10.0
"""Seconds without any progress, after which the slower processes are not waited for."""
_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)


@dataclass
class Outcome:
    """How one run of the script went, over all its processes."""

    status: int = 0
    """The script's exit status, as a shell gives it. It is 0 for a script that we stopped."""
    is_stopped: bool = False
    interruption: signal.Signals | None = None
    steps: int = 0
    """The most backward passes that any one process ran."""
    left_running: int = 0
    """How many processes were still training when the script had ended."""
    hazards: list[Hazard] = field(default_factory=list)
    unexamined: list[Unexamined] = field(default_factory=list)
    finished: list[Finished] = field(default_factory=list)
    seeds: dict[tuple[str, ...], list[float]] = field(default_factory=lambda: defaultdict(list))


@dataclass
class _Member:
    """A live process of the script. Its connection closes as it ends, so its pid is still its."""

    pid: int
    parent_pid: int
    steps: int = 0
    is_stopped: bool = False


class Supervisor:
    """One run of a script.

    Args:
        settings: What each process is to do.
        on_news: Is called for each hazard and warning, while the process that sent it waits.
        seeds: Those of an earlier run, to be used again.
    """

    def __init__(
        self,
        settings: Settings,
        on_news: Callable[[Found | Warned], None] = lambda message: None,
        seeds: Seeds | None = None,
    ) -> None:
        self.settings, self.on_news = settings, on_news
        self.seeds = {where: deque(values) for where, values in (seeds or {}).items()}
        self.outcome = Outcome()
        self.members: dict[Connection, _Member] = {}
        """In the order of their start, so a parent comes before its children."""
        self.lock = threading.Lock()
        self.last_progress = time.monotonic()
        self.is_over = False
        self.fault: Exception | None = None

    def run(
        self,
        command: Sequence[str],
        stdout: IO[bytes] | int | None = None,
        stderr: IO[bytes] | None = None,
    ) -> Outcome:
        """Runs `command` to its end, or to the last step."""
        key = os.urandom(32)
        with _private_folder() as folder, _listener_in(folder, key) as listener:
            invitation = Path(folder, "invitation")
            address = str(listener.address)
            invitation.write_bytes(
                pickle.dumps(Invitation(address, key, os.getpid(), self.settings))
            )
            environment = self._environment(invitation)
            script = subprocess.Popen(command, env=environment, stdout=stdout, stderr=stderr)
            threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
            try:
                with signals_passed_to(script) as received:
                    self._wait_for(script)
            finally:
                self._end(script)
                Client(address).close()  # This wakes the thread that accepts connections.
        if self.fault is not None:
            raise self.fault
        # A scheduler sends the user signals to ask for a checkpoint, and the script goes on.
        self.outcome.interruption = next((s for s in received if "USR" not in s.name), None)
        if not self.outcome.is_stopped:
            status = script.returncode
            self.outcome.status = 128 - status if status < 0 else status
        return self.outcome

    def _environment(self, invitation: Path) -> dict[str, str]:
        search = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
        added = {INVITATION: str(invitation), "PYTHONPATH": os.pathsep.join(filter(None, search))}
        if self.settings.records:  # The order of a set of strings depends on it.
            added["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED", "0")
        return os.environ | added

    def _wait_for(self, script: subprocess.Popen[bytes]) -> None:
        ended_at = None
        while self.fault is None:
            with self.lock:
                members = list(self.members.values())
            if self.outcome.is_stopped:
                if not _are_awaited(members) or time.monotonic() > self.last_progress + _PATIENCE:
                    return
            elif script.poll() is not None:
                ended_at = ended_at or time.monotonic()
                self.outcome.left_running = sum(member.steps > 0 for member in members)
                if not self.outcome.left_running or time.monotonic() > ended_at + _PATIENCE:
                    return
            time.sleep(0.02)

    def _end(self, script: subprocess.Popen[bytes]) -> None:
        """Ends a script that is still running. Parents go first, so that none sees a child end."""
        with self.lock:
            self.is_over = True
            if script.poll() is None or self.outcome.is_stopped:
                script.kill()
                for member in self.members.values():
                    with suppress(ProcessLookupError):
                        os.kill(member.pid, _KILL)
        script.wait()

    def _accept(self, listener: Listener) -> None:
        while not self.is_over:
            with suppress(OSError, EOFError, AuthenticationError):
                connection = listener.accept()
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: Connection) -> None:
        with connection, suppress(OSError, EOFError):
            while data := connection.recv_bytes():
                with self.lock:
                    if self.is_over:
                        break
                    try:
                        message = pickle.loads(data)
                        answer = self._handle(connection, message)
                    except Exception as error:  # It is raised again on the command's own thread.
                        self.fault = error
                        continue
                if not isinstance(message, Started):
                    connection.send(answer)
        with self.lock:
            self.members.pop(connection, None)

    def _handle(self, connection: Connection, message: Message) -> float | None:
        outcome = self.outcome
        match message:
            case Started(pid, parent_pid):
                self.members[connection] = _Member(pid, parent_pid)
            case Stepped():
                self.members[connection].steps += 1
                outcome.steps = max(outcome.steps, self.members[connection].steps)
                self.last_progress = time.monotonic()
            case Found(hazard):
                outcome.hazards.append(hazard)
                self.on_news(message)
            case Warned():
                self.on_news(message)
            case Missed(part) if part not in outcome.unexamined:
                outcome.unexamined.append(part)
            case Seeded(where, seed):
                earlier = self.seeds.get(where)
                outcome.seeds[where].append(earlier.popleft() if earlier else seed)
                return outcome.seeds[where][-1]
            case Finished():
                outcome.finished.append(message)
                self.members[connection].is_stopped = message.is_stopped
                self.last_progress = time.monotonic()
                outcome.is_stopped |= message.is_stopped
        return None


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    """Its path is short, because that of a Unix socket may have only about 100 bytes."""
    is_too_deep = os.name == "posix" and len(os.fsencode(tempfile.gettempdir())) > 70
    return tempfile.TemporaryDirectory(dir="/tmp" if is_too_deep else None)


def _listener_in(folder: str, key: bytes) -> Listener:
    address = os.path.join(folder, "socket") if os.name == "posix" else None
    return Listener(address, backlog=64, authkey=key)


def _are_awaited(members: Sequence[_Member]) -> bool:
    """Whether a process has yet to reach its last step: one that trains, or a slower sibling."""
    parents = {member.parent_pid for member in members if member.is_stopped}
    return any(
        not member.is_stopped and (member.steps or member.parent_pid in parents)
        for member in members
    )
