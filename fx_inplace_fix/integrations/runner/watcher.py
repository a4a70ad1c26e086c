"""Watches one process of the script, from its `import torch` to its end."""

from __future__ import annotations

import atexit
import sys
import threading
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch.optim.optimizer import Optimizer

from ...backends.runtime.scope import current_scope
from ...compat import processes
from ...compat.processes import BackwardPass
from ...compat.torch_private import torch_function_off
from ...errors import report_internal_error
from ...ir.hazard import Hazard, Unexamined
from ...ir.site import here
from . import endings
from .graphs import Growth
from .imports import after_import
from .messages import (
    Channel,
    Finished,
    Found,
    Missed,
    Settings,
    Stepped,
    Warned,
    after_fork,
    process_name,
)
from .optimizers import Optimizers
from .recorder import Recorder

if TYPE_CHECKING:
    from ...report.report import Report

FEWEST_STEPS, MOST_STEPS = 5, 50
"""The bounds on the backward passes of `--fix`, unless the user gives a number."""


class Watcher:
    """Holds a `diagnose` block open around the script, and reports to the supervisor."""

    def __init__(self, channel: Channel, settings: Settings) -> None:
        self.channel, self.settings = channel, settings
        self.block = ExitStack()
        self.thread = threading.get_ident()
        self.report: Report | None = None
        self.optimizers = Optimizers(self._after_step)
        self._start_counting()

    def _start_counting(self) -> None:
        """A forked child counts its own steps, and not its parent's."""
        self.steps = 0
        self.has_news = self.is_finished = False
        self.finishing = threading.RLock()
        self.recorder, self.growth = Recorder(), Growth()

    def start(self) -> None:
        after_fork(self._start_counting)
        # Compiled code hides its ops, so it runs eagerly. The objects stay those of `compile`.
        after_import(processes.COMPILER, partial(torch.compiler.set_stance, "force_eager"))
        processes.after_each_backward(self._after_engine)
        if self.settings.few_steps or self.settings.records:
            self.optimizers.follow()
        # Hazards are sent as they appear. The patch and the history are sent at the end.
        atexit.register(self._stop_watching)
        endings.before_exit(self._finish)
        endings.after_failure(self._on_failure, lambda: self.channel.is_root)
        # A handler delays the end of a process that is busy in C, so only `--fix` asks for one.
        if self.settings.few_steps:
            endings.before_sigterm(self._finish)
        if not self.settings.watches:
            return
        processes.before_loader_worker(self._stop_watching)
        try:
            from ...examine.diagnosis import diagnosis

            self.report = self.block.enter_context(
                diagnosis(
                    keep_going=self.settings.keep_going,
                    on_hazard=self._on_hazard,
                    on_backward=self._on_backward,
                )
            )
        except Exception as error:
            self._on_own_fault("the start of `diagnose`", error)

    def _stop_watching(self) -> None:
        """Leaves the block, which only the thread that entered it can do."""
        if threading.get_ident() == self.thread:
            self.block.close()
            self.report = None

    def _on_hazard(self, hazard: Hazard) -> None:
        self.has_news = True
        _flush_output()
        self.channel.ask(Found(hazard))

    def _after_engine(self, backward: BackwardPass) -> None:
        """Runs in watched and in plain runs alike, before `diagnose` is done with the pass."""
        try:
            if self.settings.records:
                self.recorder.note_backward(backward)
            if backward.is_nested:
                return
            if backward.retains_graph and self.settings.keep_going and not self.settings.few_steps:
                with torch_function_off():
                    warning = self.growth.warning(backward, here())
                if warning:
                    self.channel.ask(Warned(warning))
        except Exception as error:
            self._on_own_fault("the record of a backward pass", error)
        self.steps += 1
        if not self.settings.watches:
            self._on_backward()
        elif current_scope() is None:
            self._on_unwatched_backward()

    def _on_unwatched_backward(self) -> None:
        if torch.utils.data.get_worker_info() is not None:
            self._miss(
                f"the backward pass at {here()}, which ran in a worker of a DataLoader",
                "Run the script with `num_workers=0`.",
            )
            return
        self._miss(
            f"the backward pass at {here()}, whose thread began before torch was imported",
            "Put `import torch` at the top of the script.",
        )
        self._on_backward()

    def _on_backward(self) -> None:
        self.has_news = True
        self.channel.ask(Stepped())
        if self._has_seen_enough():
            self._finish(is_stopped=True)
            self.channel.wait_for_the_end()

    def _has_seen_enough(self) -> bool:
        limit = self.settings.steps_of.get(process_name(), self.settings.steps)
        if limit is not None:
            return self.steps >= limit
        if not self.settings.few_steps or self.steps < FEWEST_STEPS:
            return False
        return self.optimizers.have_gone_round or self.steps >= MOST_STEPS

    def _after_step(self, optimizer: Optimizer, number: int) -> None:
        if self.settings.records:
            self.recorder.note_step(optimizer, number)

    def _finish(self, is_stopped: bool = False) -> None:
        with self.finishing:
            is_whole = self.report is None or self.report.complete
            if self.is_finished or (is_whole and not self.has_news):
                return
            self.is_finished = True
            _flush_output()
            hazards, patch = list(self.report.hazards if self.report else ()), None
            if self.report is not None and hazards:
                try:
                    patch = self.report.source_patch
                except Exception as error:
                    self._on_own_fault("the patch", error)
            for part in self.report.unexamined if self.report else ():
                self.channel.ask(Missed(part))
            history = dict(self.recorder.history)
            name = process_name()
            self.channel.ask(Finished(name, self.steps, is_stopped, hazards, patch, history))

    def _on_failure(self, who: str) -> None:
        self._miss(
            f"the rest of {who}, which failed",
            "Mend that error, and run the command again.",
        )

    def _on_own_fault(self, stage: str, error: Exception) -> None:
        self.channel.ask(Missed(Unexamined.after_internal_error(stage)))
        report_internal_error(stage, error)

    def _miss(self, what: str, instead: str) -> None:
        self.channel.ask(Missed(Unexamined(what, instead)))


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # The script may have closed it.
            stream.flush()
