"""What a test's launches do to its outcome."""

from collections.abc import Generator
from typing import Any

import pytest

from unrace.model.results import Report
from unrace.programs.policy.acceptance import Policy
from unrace.programs.watching import Watcher
from unrace.pytest_plugin.text import report_text
from unrace.virtual.reads import NotComputed

_NUMERIC_FAILURES = (NotComputed, AssertionError, ArithmeticError, pytest.fail.Exception)


def is_failing(report: Report) -> bool:
    """What could not be checked never passes. A stretch that launched nothing has nothing to fail."""
    return bool(report.results or report.failures) and report.exit_code() != 0


class Outcomes:
    def __init__(self, watcher: Watcher, policy: Policy) -> None:
        self._watcher = watcher
        self._policy = policy
        self._fixture_reads: dict[str, list[str]] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, Any]:
        """A shared fixture hands the zeros of --unrace-trust-reads to tests that read none themselves."""
        before = len(self._watcher.reads())
        try:
            return (yield)
        finally:
            self._fixture_reads[fixturedef.argname] = self._watcher.reads()[before:]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        outcome = yield
        if call.when == "setup" and outcome.passed:
            return outcome
        stretch = self._watcher.finish_stretch()
        if stretch.report.results or stretch.report.failures or stretch.binaries:
            outcome.unrace = stretch.as_json()  # xdist carries plain attributes along.
        report = self._policy.apply(stretch.report)
        shared = (
            read for name in getattr(item, "fixturenames", ()) for read in self._fixture_reads.get(name, ())
        )
        reads = [*stretch.reads, *shared]
        if reads and call.when != "teardown" and not outcome.skipped:
            _discount(outcome, item, call, reads[0])
        is_being_recorded = self._policy.record_to and not report.failures
        if is_failing(report) and not is_being_recorded:
            _fail(outcome, report_text(report, item.config))
        return outcome


def _discount(outcome: Any, item: pytest.Item, call: pytest.CallInfo[None], read: str) -> None:
    """Values that were not computed can neither pass nor fail a test."""
    if call.excinfo and not call.excinfo.errisinstance(_NUMERIC_FAILURES):
        outcome.sections.append(("unrace", f"this may come from a value that was not computed: {read}"))
        return
    reason = f"unrace checked its launches so far, but {read}"
    outcome.outcome, outcome.longrepr = "skipped", (str(item.path), (item.location[1] or 0) + 1, reason)
    vars(outcome).pop("wasxfail", None)


def _fail(outcome: Any, text: str) -> None:
    if outcome.failed:
        outcome.sections.append(("unrace", text))
    else:
        outcome.outcome, outcome.longrepr = "failed", text
        vars(outcome).pop("wasxfail", None)
