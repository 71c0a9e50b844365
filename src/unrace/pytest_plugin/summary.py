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
from unrace.plumbing.writing import write_text
from unrace.programs.ledger import unlaunched, without_ptx
from unrace.programs.policy.acceptance import Policy, record_baseline
from unrace.programs.watching import Watcher
from unrace.pytest_plugin.outcomes import is_failing
from unrace.report.formats import format_for, render
from unrace.report.json_report import SCHEMA, report_from_dict

PART_VARIABLE = "_UNRACE_PYTEST_PART"


class Summary:
    def __init__(
        self, config: pytest.Config, watcher: Watcher, policy: Policy, strict: bool, notes: Iterable[str]
    ) -> None:
        self._config = config
        self._watcher = watcher
        self._policy = policy
        self._strict = strict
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
        self._defined.update(part.get("defined", {}))
        self._binaries.update(part.get("binaries", ()))
        self._used.update(part.get("used", ()))

    def fail(self, message: str) -> None:
        self._failures.append(message)

    def report(self) -> Report:
        notes = [
            *self._notes,
            *without_ptx(sorted(self._binaries)),
            *unlaunched(self._defined, self._used, in_full=self._config.option.verbose > 0),
        ]
        if not self._results and not self._failures:
            notes.append("no test launched a kernel that the filters select, so nothing was checked")
        return report_from_dict({**self._part(), "notes": notes})

    def write(self, report: Report) -> Report:
        """Write the files that were asked for, and return the report less what the project accepts."""
        options, folder = self._config.option, self._config.invocation_params.dir
        try:
            if options.unrace_write_baseline:
                report = record_baseline(report, folder / options.unrace_write_baseline)
            report = self._policy.apply(report)
            if options.unrace_output:
                path = folder / options.unrace_output
                write_text(path, render(report, format_for(path)))
        except UnraceError as error:
            return dataclasses.replace(report, failures=(*report.failures, str(error)))
        return report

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
        if session.exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) and self._results:
            self.fail("pytest did not run to its end, so these are the results so far")
        if part := os.environ.get(PART_VARIABLE):
            Path(part).write_text(json.dumps(self._part()), encoding="utf-8")
            self._final = self._policy.apply(self.report())
        else:
            self._final = self.write(self.report())
        is_recording = part and self._config.option.unrace_write_baseline
        if session.exitstatus == pytest.ExitCode.OK and not is_recording:
            if is_failing(self._final, self._strict):
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            elif not self._final.results:
                session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._final is not None:
            terminalreporter.section("unrace")
            terminalreporter.write(render(self._final))

    def _part(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "results": list(self._results.values()),
            "failures": list(dict.fromkeys(self._failures)),
            "defined": self._defined,
            "binaries": sorted(self._binaries),
            "used": sorted(self._used),
        }
