"""`pytest --inplace-hazards`: a test fails if a gradient in it is silently wrong.

pytest loads this module in every run, so it imports torch only once the option is given.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ..ir.hazard import Hazard
    from ..report.report import Report

MARKER = "allow_inplace_hazards"
_UNEXAMINED = "inplace-hazards: not examined"
_TITLE = "in-place hazards"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("fx-inplace-fix").addoption(
        "--inplace-hazards",
        action="store_true",
        help="Fail a test whose gradient is silently wrong, and add the saving and the writing "
        "line to PyTorch's in-place error.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{MARKER}: --inplace-hazards does not watch this test.")
    if config.getoption("inplace_hazards"):
        config.pluginmanager.register(HazardWatcher(), "inplace-hazard-watcher")


class HazardWatcher:
    """Runs each test, with its fixtures, in a `diagnose` block of its own.

    A hazard that makes PyTorch raise needs no failure from us: either the test fails of it, or it
    expects the error. What we add travels in pytest's reports, so it also works under xdist.
    """

    def __init__(self) -> None:
        self.report: Report | None = None
        """That of the running test. None if the test is exempt."""
        self.judged = 0
        """How many of its hazards belong to the phases that are over."""
        self.unexamined: dict[str, set[str]] = defaultdict(set)
        """For each part that could not be watched, the tests that have it."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        from ..examine.diagnosis import diagnosis

        self.report, self.judged = None, 0
        if item.get_closest_marker(MARKER):
            return (yield)
        # The log behind a patch searches the variables at each new write, anew in every test.
        with diagnosis(logs_ops=False) as self.report:
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        """Raising here, and not editing the report, lets `xfail` and `--pdb` work as usual."""
        yield
        self._fail_if_silently_wrong()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        yield
        self._fail_if_silently_wrong()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        result = yield
        if self.report is None:
            return result
        if result.when == "teardown":
            result.user_properties += [(_UNEXAMINED, str(part)) for part in self.report.unexamined]
        elif not result.passed and (hazards := self._new_hazards()):
            result.sections.append((_TITLE, _as_text(hazards)))
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for name, part in report.user_properties:
            if name == _UNEXAMINED:
                self.unexamined[str(part)].add(report.nodeid)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.unexamined:
            terminalreporter.section(_TITLE, yellow=True)
        for part, tests in self.unexamined.items():
            others = f" and {len(tests) - 1} more" if len(tests) > 1 else ""
            terminalreporter.line(f"{min(tests)}{others}: {part}")

    def _new_hazards(self) -> list[Hazard]:
        hazards = self.report.hazards[self.judged :] if self.report else []
        self.judged += len(hazards)
        return hazards

    def _fail_if_silently_wrong(self) -> None:
        from ..ir.causes import SILENT

        if silent := [hazard for hazard in self._new_hazards() if hazard.kind in SILENT]:
            pytest.fail(
                f"A gradient is silently wrong.\n\n{_as_text(silent)}\n\n"
                f"If the write is meant, mark the test with `@pytest.mark.{MARKER}`.",
                pytrace=False,
            )


def _as_text(hazards: Sequence[Hazard]) -> str:
    from ..report.text import diagnostic

    return "\n\n".join(diagnostic(hazard).plain for hazard in hazards)
