"""The second run of `run --fix --write`: the script on the patched text, with the same seeds."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace

from ..runner.history import History, first_difference
from ..runner.messages import Settings
from ..runner.supervisor import Outcome, Supervisor
from .output import tell

_SHOWN_BYTES, _SHOWN_LINES = 8192, 15


def fault_of_safe(command: list[str], first: Outcome, patched: Mapping[str, bytes]) -> str | None:
    """Safe edits must give the losses and gradients of the `first` run, in plain PyTorch."""
    settings = Settings(watches=False, records=True, patched=patched)
    if first.is_stopped:
        stops = {process.name: process.steps for process in first.finished if process.is_stopped}
        settings = replace(settings, steps=first.steps + 1, steps_of=stops)
    second, fault = _run_again(command, first, settings)
    if fault:
        return fault
    if second.steps < first.steps:
        return f"it runs {second.steps} backward passes, and not {first.steps}."
    if difference := first_difference(_history_of(first), _history_of(second), first.is_stopped):
        return (
            f"{difference}, against the repaired run. If the script differs from run to run by "
            "itself, as when it resumes from its own checkpoint, start it from the same state, or "
            "read the patch and apply it with `git apply`."
        )
    tell("The patched script trains in plain PyTorch, with the same losses and gradients.")
    return None


def fault_of_unsafe(
    command: list[str], first: Outcome, steps: int | None, patched: Mapping[str, bytes]
) -> str | None:
    """Unsafe edits change the gradients on purpose. Their run is watched, but not repaired."""
    settings = Settings(steps=steps, few_steps=True, records=True, patched=patched)
    _, fault = _run_again(command, first, settings)
    if fault is None:
        tell("The patched script trains, with no hazard left. What it learns is for you to judge.")
    return fault


def _run_again(
    command: list[str], first: Outcome, settings: Settings
) -> tuple[Outcome, str | None]:
    """The run, and what went wrong in it. Its output is shown only if it explains that."""
    tell("Running the script again, on a patched copy...")
    with tempfile.TemporaryFile() as log:
        second = Supervisor(settings, seeds=first.seeds).run(command, log, log)
        log.seek(max(log.seek(0, os.SEEK_END) - _SHOWN_BYTES, 0))
        output = "\n".join(log.read().decode(errors="replace").splitlines()[-_SHOWN_LINES:])

    fault = None
    if second.interruption:
        fault = f"its run got {second.interruption.name}."
    elif second.hazards:
        hazard = second.hazards[0]
        fault = f"it still has a hazard at {hazard.written_at or hazard.tensor}."
    elif second.status:
        fault = f"it ends with exit status {second.status}:\n{output}"
    elif second.unexamined:
        fault = f"{second.unexamined[0]}\n{output}"
    elif not second.steps:
        fault = f"it runs no backward pass.\n{output}"
    return second, fault


def _history_of(outcome: Outcome) -> History:
    history: History = {}
    for process in outcome.finished:
        for series, events in process.history.items():
            history.setdefault(f"{series} of {process.name}", []).extend(events)
    return history
