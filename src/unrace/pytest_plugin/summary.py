"""The whole session's report, gathered from every test and every xdist worker."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pytest

from unrace.model.errors import UnraceError
from unrace.model.results import Report
from unrace.plumbing.interrupts import as_partial
from unrace.plumbing.writing import write_text
from unrace.programs.ledger import unlaunched, without_ptx
from unrace.programs.policy.acceptance import Policy
from unrace.programs.policy.baseline import command_line
from unrace.programs.watching import Watcher
from unrace.pytest_plugin.outcomes import is_failing
from unrace.pytest_plugin.text import is_verbose, report_text
from unrace.report.formats import format_for, render
from unrace.report.json_report import SCHEMA, report_from_dict

PART_VARIABLE = "_UNRACE_PYTEST_PART"
_ENDED_NORMALLY = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


class Summary:
    def __init__(
        self,
        config: pytest.Config,
        watcher: Watcher,
        policy: Policy,
        output: Path | None,
        notes: Iterable[str],
    ) -> None:
        self.stopped_by: BaseException | None = None
        self._config = config
        self._watcher = watcher
        self._policy = policy
        self._output = output
        self._notes = list(notes)
        self._results: dict[str, Any] = {}
        self._failures: list[str] = []
        self._defined: dict[str, str] = {}
        self._used: set[str] = set()
        self._binaries: set[str] = set()
        self._final: Report | None = None

    def add(self, part: Mapping[str, Any]) -> None:
        """Take in a report as JSON has it, with the inventory if it has one."""
        self._results.update({json.dumps(result): result for result in part["results"]})
        self._failures += part["failures"]
        if part.get("partial"):
            self.stopped_by = self.stopped_by or KeyboardInterrupt()
        self._defined.update(part.get("defined", {}))
        self._binaries.update(part.get("binaries", ()))
        self._used.update(part.get("used", ()))

    def fail(self, message: str) -> None:
        self._failures.append(message)

    def report(self) -> Report:
        notes = [
            *self._notes,
            *without_ptx(sorted(self._binaries)),
            *unlaunched(self._defined, self._used, in_full=is_verbose(self._config)),
        ]
        if not self._results and not self._failures:
            notes.append("no test launched a kernel that the filters select, so nothing was checked")
        report = report_from_dict({**self._part(), "notes": notes})
        return as_partial(report, self.stopped_by) if self.stopped_by else report

    def conclude(self) -> Report:
        """Write the files that were asked for, and return the report less what the project accepts."""
        report, options = self.report(), self._config.option
        choices = ("keyword", "markexpr", "deselect", "ignore", "lf", "unrace_kernel", "unrace_exclude")
        chosen = {name: getattr(options, name, None) for name in choices}
        try:
            report = self._policy.conclude(report, command_line("pytest", options.file_or_dir, chosen))
            if self._output:
                write_text(self._output, render(report, format_for(self._output)))
        except UnraceError as error:
            return dataclasses.replace(report, failures=(*report.failures, str(error)))
        return report

    def text(self, report: Report) -> str:
        return report_text(report, self._config)

    def exit_status(self, report: Report, status: int) -> int:
        """pytest's own `status`, unless unrace knows worse. Its code for an interruption is our 2."""
        if report.failures and not report.partial and status in _ENDED_NORMALLY:
            return pytest.ExitCode.INTERRUPTED
        if status != pytest.ExitCode.OK:
            return status
        if report.partial:
            return pytest.ExitCode.INTERRUPTED
        if not report.results:
            return pytest.ExitCode.NO_TESTS_COLLECTED
        return pytest.ExitCode.TESTS_FAILED if is_failing(report) else status

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """The launches of the test that was cut short are listed, and there is no time to check them."""
        self.stopped_by = excinfo.value
        self.add(self._watcher.finish_stretch(check=False).as_json())
        if not hasattr(self._config, "workeroutput") and PART_VARIABLE not in os.environ:
            self.conclude()  # xdist may now wait for its workers for longer than CI waits for us.

    def pytest_collection_finish(self) -> None:
        """Launches made on import belong to no test, and fail only the session."""
        self.add(self._watcher.finish_stretch().as_json())

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if part := getattr(report, "unrace", None):
            self.add(part)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if part := getattr(node, "workeroutput", {}).get("unrace"):
            self.add(part)
        else:
            self.fail("an xdist worker died, and its last launches were not checked")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        inventory = self._watcher.inventory()
        self.add({"results": [], "failures": [], "defined": inventory.defined, "used": inventory.used})
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput["unrace"] = self._part()
            return
        if self._config.option.collectonly:
            return
        if session.shouldfail or session.exitstatus not in (*_ENDED_NORMALLY, pytest.ExitCode.USAGE_ERROR):
            self.stopped_by = self.stopped_by or KeyboardInterrupt()
        if part := os.environ.get(PART_VARIABLE):  # The process that started this one gives the verdict.
            Path(part).write_text(
                json.dumps(self._part() | {"partial": bool(self.stopped_by)}), encoding="utf-8"
            )
        else:
            self._final = self.conclude()
            session.exitstatus = self.exit_status(self._final, session.exitstatus)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._final is not None:
            terminalreporter.section("unrace")
            terminalreporter.write(self.text(self._final))

    def _part(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "results": list(self._results.values()),
            "failures": list(dict.fromkeys(self._failures)),
            "defined": self._defined,
            "binaries": sorted(self._binaries),
            "used": sorted(self._used),
        }
