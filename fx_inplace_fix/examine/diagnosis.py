"""Watches a block of training code: the work behind `diagnose` and the `run` command."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from ..backends.runtime.handlers import new_scope
from ..backends.runtime.policy import Policy
from ..backends.source.constructors import with_layer_places
from ..capture.recorded.log import RunLog
from ..capture.recorded.monitor import Monitor
from ..ir.hazard import Hazard, HazardLog, Unexamined
from ..pipeline import PlannedTrace, plan_run
from ..report.report import Report

_NO_BACKWARD = Unexamined(
    "training, because no backward pass ran", "Put the forward and the backward pass in the block."
)
_FAILED = Unexamined(
    "the rest of the block, which raised an error",
    "If compiled code raised it, run that eagerly: `torch.compiler.set_stance('force_eager')`.",
)


@contextmanager
def diagnosis(
    *,
    keep_going: bool = False,
    on_hazard: Callable[[Hazard], object] | None = None,
    on_backward: Callable[[], object] | None = None,
    notes_gaps: bool = False,
    logs_ops: bool = True,
) -> Iterator[Report]:
    """Gives the report of the block, which can be read while the block runs.

    Args:
        keep_going: Also repair each hazard, as `copy_on_write()` would, and so find them all.
        on_hazard: Is called with each new hazard.
        on_backward: Is called after each outermost backward pass that has succeeded.
        notes_gaps: Withhold the all-clear from a block that ends early, or runs no backward pass.
        logs_ops: Log what runs, which patches are made from. Hazards are found without that.
    """
    monitor = Monitor(keep_going, on_hazard, on_backward)
    if not logs_ops:
        monitor.run.stop()
    monitor.find_layers = with_layer_places
    report = Report(monitor.log, traces=partial(_traces_of, monitor.run, monitor.log))
    try:
        with new_scope(Policy(monitors=(monitor,))).block():
            yield report
        if notes_gaps and not (monitor.has_seen_backward or monitor.log.hazards):
            monitor.log.skip(_NO_BACKWARD)
    except BaseException:
        if notes_gaps and not monitor.log.hazards:
            monitor.log.skip(_FAILED)
        raise
    finally:
        monitor.close()
        report.close()


def _traces_of(run: RunLog, found: HazardLog) -> list[PlannedTrace]:
    return plan_run(run, found.hazards)
