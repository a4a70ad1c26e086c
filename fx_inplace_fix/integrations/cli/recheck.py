"""Checks a patched copy of a model, before `fix --write` edits any file.

The copy is loaded in a fresh process. Some files can be imported only once, such as those that
register an operator, and a module that is cached here would hide its edit.
"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ...errors import UsageError, VerificationError
from ...examine.analysis import report_on
from ...examine.verification import Expected, check_against, expected_of
from ..runner.messages import Settings
from ..runner.supervisor import Supervisor
from .target import Loaded, Target

_PASSED = "passed"


@dataclass
class _Check:
    """What the fresh process is to load, and what that must equal."""

    target: Target
    state: dict[str, object] | None = None
    """The original's `state_dict`, in case its weights do not follow from the seed."""
    expected: dict[bool, Expected] = field(default_factory=dict)
    """The original's outputs and true gradients, for each value of `training`."""

    def fault(self) -> str | None:
        loaded = self.target.load()
        report = report_on(loaded.model, loaded.examples, loaded.file)
        for hazard in report.hazards:
            if not hazard.possible:
                return f"it still has a hazard at {hazard.written_at or hazard.tensor}."
        if report.unexamined:
            return str(report.unexamined[0])
        if self.state is not None and loaded.examples is not None:
            loaded.model.load_state_dict(self.state)
            for training, expected in self.expected.items():
                _set_mode(loaded, training)
                check_against(expected, loaded.model, loaded.examples)
        return None


def fault_of_patched(
    target: Target, original: Loaded | None, patched: Mapping[str, bytes]
) -> str | None:
    """What is wrong with the patched model, or None. Its results are compared with `original`'s."""
    check = _Check(target)
    if original is not None and original.examples is not None:
        model, examples, training = original.model, original.examples, original.model.training
        check.state = model.state_dict()
        try:
            check.expected[training] = expected_of(model, examples)
            with suppress(UsageError):  # The examples need only fit the mode they were given for.
                check.expected[not training] = expected_of(model.train(not training), examples)
        except (UsageError, VerificationError) as error:
            return str(error)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        job, verdict = Path(folder, "job"), Path(folder, "verdict")
        torch.save(check, job)
        entry = f"from {__name__} import answer; answer({str(job)!r}, {str(verdict)!r})"
        # `-P` keeps the user's folder from hiding modules until the target asks for it.
        command = [sys.executable, "-P", "-c", entry]
        outcome = Supervisor(Settings(watches=False, patched=patched)).run(command, log, log)
        if not verdict.exists():
            log.seek(0)
            last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            return f"its check ends with exit status {outcome.status}. {last}"
        said = verdict.read_text("utf-8")
    return None if said == _PASSED else said


def answer(job: str, verdict: str) -> None:
    """The fresh process: does the check in the file `job`, and writes the file `verdict`."""
    try:
        fault = torch.load(job, weights_only=False).fault()
    except (UsageError, VerificationError) as error:
        fault = str(error)
    Path(verdict).write_text(fault or _PASSED, "utf-8")


def _set_mode(loaded: Loaded, training: bool) -> None:
    """Leaves a model that is in this mode alone, because its layers may have modes of their own."""
    if loaded.model.training != training:
        loaded.model.train(training)
