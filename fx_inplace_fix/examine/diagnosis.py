"""Watches a block of training code: the work behind `diagnose` and the `run` command."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from ..backends.runtime.mender import Mender
from ..backends.runtime.observation import Observation
from ..backends.runtime.observer import Observer
from ..report.report import Report


@contextmanager
def diagnosis(*, keep_going: bool = False) -> Iterator[Report]:
    """Gives the report of the block. With `keep_going`, each hazard is also repaired."""
    observer = Observer(raises=not keep_going)
    try:
        with Mender(observer.refused) if keep_going else nullcontext(), Observation(observer):
            yield Report(observer.hazards)
    finally:
        observer.is_open = False
