"""The commands that examine one model. Each returns its exit status."""

from __future__ import annotations

from functools import partial

import click

from ...examine.analysis import report_on
from ...report.report import Report
from ...report.text import closing
from .output import Status, prints_to_stderr, show, show_report, status_of, tell
from .recheck import fault_of_patched
from .target import Loaded, Target
from .writing import write_if_sound


def check(target: Target, form: str) -> Status:
    """Prints the model's report."""
    _, report = _analyze(target)
    show_report(report, form)
    return status_of(report)


def diff(target: Target, as_code: bool) -> Status:
    """Prints the repairs of the model's graph."""
    _, report = _analyze(target)
    changes = report.diff(as_code)
    click.echo(changes, nl=False)
    if not changes and report.obstacle:
        tell(f"No graph is changed: the model runs guarded, because {report.obstacle}.")
    elif not changes:
        tell("No graph is changed: there is nothing to repair.")
    for part in report.unexamined:
        tell(str(part))
    return status_of(report)


def fix(target: Target, write: bool, unsafe_fixes: bool) -> Status:
    """Prints a patch for the model's source, and with `write` checks and applies it."""
    loaded, report = _analyze(target)
    with prints_to_stderr():
        patch = report.source_patch.with_unsafe() if unsafe_fixes else report.source_patch
    click.echo(bytes(patch), nl=False)
    status = status_of(report)
    if status is not Status.HAZARDS or not report.complete:
        show(closing(report), err=True)
    if status is not Status.HAZARDS or not write:
        return status
    if not report.complete:
        tell("Nothing was written, because the part that was not examined may break backward too.")
        return status
    compares = bool(target.inputs) and not (unsafe_fixes and patch.unsafe)
    status = write_if_sound(patch, partial(fault_of_patched, target, loaded if compares else None))
    if status is Status.CLEAR and not target.inputs:
        tell("Outputs and gradients were not compared: that needs `--input`.")
    if status is Status.CLEAR and any(hazard.possible for hazard in report.hazards):
        tell("A possible hazard was left as it is. Run the command with `--input` to settle it.")
        return Status.NOT_EXAMINED
    return status


def _analyze(target: Target) -> tuple[Loaded, Report]:
    with prints_to_stderr():
        loaded = target.load()
        return loaded, report_on(loaded.model, loaded.examples, loaded.file)
