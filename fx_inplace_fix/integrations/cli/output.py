"""Prints reports, and turns them into exit statuses."""

from __future__ import annotations

import os
import shutil
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from enum import IntEnum

import click
from rich.console import Console
from rich.text import Text

from ...ir.site import Place
from ...report.report import Report
from ...report.text import MAX_WIDTH, as_text, printable
from ...report.wording import fix_of


class Status(IntEnum):
    """The exit status of a command."""

    CLEAR = 0
    HAZARDS = 1
    MISUSE = 2
    NOT_EXAMINED = 3


def status_of(report: Report) -> Status:
    """A hazard that is only possible is no finding, and no all-clear either."""
    if any(not hazard.possible for hazard in report.hazards):
        return Status.HAZARDS
    return Status.CLEAR if report.complete and not report.hazards else Status.NOT_EXAMINED


def show_report(report: Report, form: str) -> None:
    """Prints the whole report on stdout."""
    if form == "text":
        show(as_text(report))
        return
    renderers = {"json": report.to_json, "github": report.to_github, "html": report.to_html}
    with prints_to_stderr():
        document = renderers[form]()
    click.echo(document.encode(), nl=bool(document))


def show_fixes(report: Report, err: bool) -> None:
    """Prints the edits for hazards that were shown as they appeared, before any edit was known."""
    shown = []
    for hazard in report.hazards:
        if (fix := fix_of(hazard, report)) is None or fix in shown:
            continue
        shown.append(fix)
        lines = [Text(_wrapped(f"{fix.label}: {fix.description}", err), "bold")]
        for line in fix.lines:
            edit = f"  {Place(line.file, line.number)}: {line.sign} {line.text.expandtabs(4)}"
            lines.append(Text(printable(edit), "green" if line.sign == "+" else "red"))
        show(Text("\n").join(lines) + "\n", err)


def show(text: Text, err: bool = False) -> None:
    """Prints text that is wrapped already: in colour on a terminal, and in any encoding."""
    stream = sys.stderr if err else sys.stdout
    if stream.isatty():
        Console(file=stream, soft_wrap=True).print(text)
    else:
        click.echo(text.plain.encode(stream.encoding or "utf-8", "backslashreplace"), err=err)


def tell(message: str) -> None:
    """Prints a remark of the command's own on stderr, at the terminal's width."""
    lines = [_wrapped(line, err=True) for line in message.splitlines()]
    show(Text("\n".join(lines)), err=True)


def _wrapped(line: str, err: bool) -> str:
    """Only a person at a terminal wants a remark wrapped. A log is searched line by line."""
    line = printable(line)
    if not (sys.stderr if err else sys.stdout).isatty():
        return line
    width = min(shutil.get_terminal_size().columns, MAX_WIDTH)
    return textwrap.fill(line, width, break_long_words=False, break_on_hyphens=False)


@contextmanager
def prints_to_stderr() -> Iterator[None]:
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
