"""What the supervisor and the script's processes tell each other. Nothing here imports torch."""

from __future__ import annotations

import multiprocessing
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Connection
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from ...backends.source.patch import Patch
    from ...ir.hazard import Hazard, Unexamined
    from .history import History

INVITATION = "FX_INPLACE_FIX_RUN"
"""The environment variable that names the file with the pickled `Invitation`."""


@dataclass(frozen=True)
class Settings:
    """What each process of the script is to do."""

    watches: bool = True
    """False runs the script in plain PyTorch, to check a patch."""
    keep_going: bool = False
    steps: int | None = None
    """A process stops after this many backward passes."""
    steps_of: Mapping[str, int] = field(default_factory=dict)
    """Takes the place of `steps` for the processes with these names."""
    few_steps: bool = False
    """Without `steps`, a process stops once it has shown a whole round of its training loop."""
    records: bool = False
    """Fixes the seeds, and notes the losses and gradients, so that two runs can be compared."""
    patched: Mapping[str, bytes] = field(default_factory=dict)
    """The text that Python is to read in place of these files, by their real path."""

    @property
    def stops_early(self) -> bool:
        return self.steps is not None or self.few_steps


@dataclass(frozen=True)
class Invitation:
    """How a process finds the supervisor."""

    address: str
    key: bytes
    supervisor_pid: int
    settings: Settings


@dataclass(frozen=True)
class Started:
    """A process has begun, by `exec` or by `fork`."""

    pid: int
    parent_pid: int


@dataclass(frozen=True)
class Stepped:
    """A backward pass has ended."""


@dataclass(frozen=True)
class Found:
    """A new hazard. The process waits until it is printed, so the output keeps its order."""

    hazard: Hazard


@dataclass(frozen=True)
class Missed:
    """A part of the script could not be watched."""

    part: Unexamined


@dataclass(frozen=True)
class Warned:
    """Something for the user to read that is no hazard."""

    text: str


@dataclass(frozen=True)
class Seeded:
    """The script seeds a generator. The answer is the seed to use in its place."""

    where: tuple[str, ...]
    seed: float


@dataclass(frozen=True)
class Finished:
    """All that a process has found, as it ends or reaches its last step."""

    name: str
    steps: int
    is_stopped: bool
    hazards: Sequence[Hazard]
    """With their final counts, which `Found` cannot know."""
    patch: Patch | None
    history: History


Message = Started | Stepped | Found | Missed | Warned | Seeded | Finished


def process_name() -> str:
    """A name that this process also has in a second run of the script, unlike its pid."""
    name = multiprocessing.current_process().name
    return f"{name}, rank {os.environ['RANK']}" if "RANK" in os.environ else name


def after_fork(callback: Callable[[], None]) -> None:
    """Calls `callback` in each forked child, on the platforms that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)


class Channel:
    """One process's connection to the supervisor. Any thread may use it."""

    def __init__(self, invitation: Invitation) -> None:
        self.invitation = invitation
        self._connect()
        after_fork(self._connect)

    def _connect(self) -> None:
        # In a forked child this also drops the parent's connection, and a lock that may be held.
        self.lock = threading.RLock()
        self.connection: Connection | None = None
        self.is_root = os.getppid() == self.invitation.supervisor_pid
        try:
            self.connection = Client(self.invitation.address, authkey=self.invitation.key)
            self.connection.send(Started(os.getpid(), os.getppid()))
        except (OSError, EOFError):
            self._on_lost()

    def ask(self, message: Message) -> float | None:
        """Sends `message`, and waits until the supervisor has dealt with it."""
        with self.lock:
            if self.connection is None:
                return None
            try:
                self.connection.send(message)
                return self.connection.recv()
            except (OSError, EOFError):
                self._on_lost()
                return None

    def wait_for_the_end(self) -> NoReturn:
        """Blocks until the supervisor ends this process. No `finally` or exit handler runs.

        To exit at once would let the parent go on to its own code after the training, and would
        break the collective ops that other ranks are still in.
        """
        with self.lock, suppress(OSError, EOFError, KeyboardInterrupt):
            while self.connection is not None:
                self.connection.recv()
        os._exit(1)

    def _on_lost(self) -> None:
        """The command is gone. The script goes with it, but for what it left in the background."""
        self.connection = None
        if self.is_root or self.invitation.settings.stops_early:
            os._exit(1)
