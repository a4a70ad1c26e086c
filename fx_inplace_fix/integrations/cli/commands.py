"""What each command does. Each returns its exit status."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import Any

import click
from torch import nn

from ...api import diagnose
from ...backends.runtime.guard import copy_on_write
from ...errors import UsageError
from ...examine.analysis import report_on
from ...examine.trial import examples_of
from ...ir.site import shown_path
from ...report.report import Report
from ...wrappers.module import original_of
from .script import Script
from .target import Target


def check(target: Target, form: str) -> int:
    with _prints_to_stderr():
        report = _analyze(target)[1]
        output = _rendered(report, form)
    _show(output)
    return int(bool(report.hazards))


def diff(target: Target) -> int:
    with _prints_to_stderr():
        report = _analyze(target)[1]
    changes = report.diff()
    click.echo(changes, nl=False)
    if not changes:
        why = f"the model runs guarded, because {report.obstacle}" if report.obstacle else ""
        click.echo(f"No graph is changed: {why or 'there is nothing to repair'}.", err=True)
    return int(bool(report.hazards))


def fix(target: Target, write: bool) -> int:
    from ...backends.source.files import write_changes
    from .recheck import fault_of_patched

    with _prints_to_stderr():
        model, report = _analyze(target)
        patch = report.source_patch
    click.echo(bytes(patch), nl=False)
    if not report.complete:
        click.echo("Only the traceable parts were checked. Add `--input` for the rest.", err=True)
    if not report.hazards:
        click.echo("No hazards found.", err=True)
        return 0
    if not write:
        return 1
    if patch.left or any(change.is_installed for change in patch.changes):
        click.echo("Nothing was written: see the notes at the top of the patch.", err=True)
        return 1
    with _prints_to_stderr():
        fault = fault_of_patched(target, model, patch.changes)
    if fault is not None:
        click.echo(f"Nothing was written, because a patched copy fails: {fault}", err=True)
        return 1
    try:
        write_changes(patch.changes)
    except OSError as error:
        raise UsageError(f"Nothing was written: {error}") from None
    checked = (
        "" if target.inputs else " Outputs and gradients were not compared: that needs `--input`."
    )
    files = ", ".join(shown_path(str(change.path)) for change in patch.changes)
    click.echo(f"Patched {files}.{checked}", err=True)
    return 0


def run(script: Script, repair: bool, form: str) -> Any:
    if repair:
        with copy_on_write():
            return script.run()
    with nullcontext() if form == "text" else _prints_to_stderr(), diagnose() as report:
        status = script.run()
    if report.hazards or form != "text":
        if form == "text" and "RANK" in os.environ:
            click.echo(f"Rank {os.environ['RANK']}:")
        _show(_rendered(report, form))
    else:
        click.echo(report, err=True)  # The script's own output stays as it is.
    return 1 if report.hazards else status


def _analyze(target: Target) -> tuple[nn.Module, Report]:
    inputs, kwargs = target.examples()
    model, file = target.load()
    model = original_of(model)
    return model, report_on(model, examples_of(model, inputs, kwargs), file)


def _rendered(report: Report, form: str) -> Any:
    renderers = {"json": report.to_json, "github": report.to_github, "html": report.to_html}
    return renderers[form]().encode() if form in renderers else report


def _show(output: bytes | Report) -> None:
    if isinstance(output, bytes):
        click.echo(output, nl=bool(output))
    elif sys.stdout.isatty():
        from rich.console import Console

        Console(soft_wrap=True).print(output)
    else:
        encoding = sys.stdout.encoding or "utf-8"
        click.echo(str(output).encode(encoding, "backslashreplace"))


@contextmanager
def _prints_to_stderr() -> Iterator[None]:
    """Keeps the model's prints, and those of its C code, out of output that a program reads."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
