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
from ..ir.hazard import Hazard, HazardLog
from ..pipeline import PlannedTrace, plan_run
from ..report.report import Report


@contextmanager
def diagnosis(
    *,
    keep_going: bool = False,
    on_hazard: Callable[[Hazard], object] | None = None,
    on_backward: Callable[[], object] | None = None,
) -> Iterator[Report]:
    """Gives the report of the block, which can be read while the block runs.

    Args:
        keep_going: Also repair each hazard, as `copy_on_write()` would, and so find them all.
        on_hazard: Is called with each new hazard.
        on_backward: Is called after each outermost backward pass that has succeeded.
    """
    monitor = Monitor(keep_going, on_hazard, on_backward)
    monitor.find_layers = with_layer_places
    report = Report(monitor.log, traces=partial(_traces_of, monitor.run, monitor.log))
    try:
        with new_scope(Policy(monitors=(monitor,))).block():
            yield report
    finally:
        monitor.close()
        report.close()


def _traces_of(run: RunLog, found: HazardLog) -> list[PlannedTrace]:
    return plan_run(run, found.hazards)
