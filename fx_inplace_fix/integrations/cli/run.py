"""The `run` command: watches a script, and reports, repairs or patches what it finds.

Nothing here imports torch, which would add its start-up time and memory to the script's.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import partial

import click
from rich.text import Text

from ...backends.source import fixes
from ...backends.source.patch import Patch
from ...errors import UsageError
from ...ir.causes import NEVER_REPAIRED
from ...ir.hazard import Unexamined, merge_key, merged
from ...report.report import Report
from ...report.text import closing, diagnostic
from ..runner.messages import Found, Settings, Warned
from ..runner.supervisor import Outcome, Supervisor
from .output import Status, show, show_fixes, show_report, status_of, tell
from .rerun import fault_of_safe, fault_of_unsafe
from .script import Script
from .writing import write_if_sound

_STDERR = 2


@dataclass(frozen=True)
class Options:
    """The options of `run`. main.py explains each."""

    form: str = "text"
    keep_going: bool = False
    repair: bool = False
    steps: int | None = None
    fix: bool = False
    write: bool = False
    unsafe_fixes: bool = False

    def __post_init__(self) -> None:
        if (self.write or self.unsafe_fixes) and not self.fix:
            given = "--write" if self.write else "--unsafe-fixes"
            raise UsageError(f"`{given}` belongs to `--fix`. Write `run --fix {given} SCRIPT`.")
        if self.repair and self.fix:
            raise UsageError(
                "`--repair` trains without an edit, and `--fix` makes the edit. Choose one."
            )
        is_one_rank = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE") != "1"
        if self.write and is_one_rank:
            raise UsageError(
                "Each rank would write the files. Put the launcher after the command: "
                "`fx-inplace-fix run --fix --write torchrun --nproc-per-node 2 train.py`."
            )

    @property
    def owns_stdout(self) -> bool:
        """Whether a program may read our stdout, so that the script's prints must go elsewhere."""
        return self.fix or self.form != "text"

    def settings(self) -> Settings:
        return Settings(
            keep_going=self.keep_going or self.repair or self.fix,
            steps=self.steps,
            few_steps=self.fix,
            records=self.write,
        )


class _LivePrinter:
    """Prints each hazard and warning as it appears, once, however many processes meet it."""

    def __init__(self, err: bool) -> None:
        self.err = err
        self.shown: set[object] = set()

    def __call__(self, news: Found | Warned) -> None:
        key = merge_key(news.hazard) if isinstance(news, Found) else news.text
        if key in self.shown:
            return
        self.shown.add(key)
        if isinstance(news, Warned):
            tell(f"warning: {news.text}")
            return
        rank = f"Rank {os.environ['RANK']}:\n" if "RANK" in os.environ else ""
        show(Text(rank) + diagnostic(news.hazard) + "\n", self.err)


def run(script: Script, options: Options) -> int:
    """Returns the exit status."""
    command = script.command()
    if options.write:
        tell("Your script runs twice: first to find the hazards, and then patched, as a check.")
    printer = _LivePrinter(err=options.owns_stdout or options.repair)
    stdout = _STDERR if options.owns_stdout else None
    outcome = Supervisor(options.settings(), printer).run(command, stdout)

    report = _report_of(outcome, options)
    for hazard in report.hazards:
        printer(Found(hazard))
    _show_end(report, outcome, options)
    if options.repair:
        return outcome.status
    if not report.hazards:
        return outcome.status or status_of(report)
    if not options.fix:
        return Status.HAZARDS

    patch = report.source_patch.with_unsafe() if options.unsafe_fixes else report.source_patch
    click.echo(bytes(patch), nl=False, err=options.form != "text")
    if not options.write:
        return Status.HAZARDS
    is_unsafe = options.unsafe_fixes and bool(patch.unsafe)
    # No repair carries a script past some mistakes, such as a second backward pass. Their unsafe
    # edits can still be checked, because that takes no first run to compare with.
    has_trained = outcome.steps and not outcome.status
    if outcome.interruption or not (has_trained or is_unsafe):
        tell("Nothing was written, because the run did not get far enough to check a patch.")
        return Status.HAZARDS
    if is_unsafe:
        return write_if_sound(patch, partial(fault_of_unsafe, command, outcome, options.steps))
    return write_if_sound(patch, partial(fault_of_safe, command, outcome))


def _report_of(outcome: Outcome, options: Options) -> Report:
    # A process's last word on a hazard has its final count, so it is the one to keep.
    final = {merge_key(h): h for process in outcome.finished for h in process.hazards}
    latest = [final.get(merge_key(hazard), hazard) for hazard in outcome.hazards]
    hazards = merged([*latest, *final.values()])
    is_repaired = options.repair and not any(h.cause in NEVER_REPAIRED for h in hazards)
    return Report(
        hazards,
        unexamined=[*outcome.unexamined, *_what_did_not_run(outcome, options)],
        patch=_patch_of(outcome),
        repaired=is_repaired and not outcome.status,
    )


def _what_did_not_run(outcome: Outcome, options: Options) -> list[Unexamined]:
    if outcome.interruption and not outcome.is_stopped:
        what = f"the rest of the script, which got {outcome.interruption.name}"
        return [Unexamined(what, "To end it early with a full report, run it with `--steps N`.")]
    if outcome.status:
        what = f"the rest of the script, which ended with exit status {outcome.status}"
        if outcome.hazards and not options.settings().keep_going:
            return [Unexamined(what, "`--keep-going` lists all hazards, and `--fix` mends them.")]
        return [Unexamined(what, "Mend what made it fail, and run the command again.")]
    if outcome.left_running:
        what = "the processes that were still training when the script ended"
        return [Unexamined(what, "Let the script wait for them, or give `run` their own script.")]
    if not outcome.steps:
        return [
            Unexamined(
                "training, because no backward pass was seen",
                "Give `run` the script and the arguments that train, or use `check` on the model.",
            )
        ]
    return []


def _show_end(report: Report, outcome: Outcome, options: Options) -> None:
    if outcome.is_stopped:
        passes = "pass" if outcome.steps == 1 else "passes"
        tell(f"Stopped the script after {outcome.steps} backward {passes}.")
    if options.form != "text":
        show_report(report, options.form)
    # A run without hazards leaves the script's own output as it is.
    err = options.owns_stdout or options.repair or not report.hazards
    if not options.owns_stdout:
        show_fixes(report, err)
    show(closing(report), err)


def _patch_of(outcome: Outcome) -> Patch:
    patches = [process.patch for process in outcome.finished if process.patch is not None]
    patched = {merge_key(h) for each in outcome.finished if each.patch for h in each.hazards}
    lost = tuple(
        fixes.Outcome(h.written_at, h.saved_at, reason="its process ended before it made a patch")
        for h in outcome.hazards
        if merge_key(h) not in patched
    )
    return Patch.merged([*patches, Patch(lost)])
