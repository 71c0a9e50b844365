"""Libraries ask for the device once, when imported, so each architecture gets a pytest process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import pytest

from unrace.plumbing.interrupts import Terminated
from unrace.plumbing.writing import write_bytes
from unrace.pytest_plugin.summary import PART_VARIABLE, Summary

ARCH_VARIABLE = "_UNRACE_PYTEST_ARCH"
# Where pytest and its common plugins keep the names of the files that a session writes.
_SESSION_FILES = ("log_file", "report_log", "htmlpath", "json_report_file")


class EachArchitecture:
    def __init__(self, archs: Sequence[str], summary: Summary) -> None:
        self._archs = archs
        self._summary = summary

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int | None:
        if config.option.help or config.option.version:
            return None
        statuses = []
        with tempfile.TemporaryDirectory(prefix="unrace-") as folder:
            parts = [Path(folder, arch) for arch in self._archs]
            try:
                for part in parts:
                    statuses.append(self._test(config, part))
                    if statuses[-1] == pytest.ExitCode.INTERRUPTED:
                        break
            except KeyboardInterrupt as cause:
                self._summary.stopped_by = cause
            if junit := getattr(config.option, "xmlpath", None):
                _join_junit(
                    parts, config.invocation_params.dir / os.path.expanduser(os.path.expandvars(junit))
                )
        report = self._summary.conclude()
        print(f"unrace, for all targets:\n{self._summary.text(report)}", end="")
        failed = next((status for status in statuses if status), pytest.ExitCode.OK)
        return self._summary.exit_status(report, failed)

    def _test(self, config: pytest.Config, part: Path) -> int:
        print(f"unrace: testing for {part.name}", flush=True)
        command = [sys.executable, "-m", "pytest", *map(str, config.invocation_params.args)]
        environment = {**os.environ, ARCH_VARIABLE: part.name, PART_VARIABLE: str(part)}
        process = subprocess.Popen(command, env=environment, cwd=config.invocation_params.dir)
        try:
            return process.wait()
        except KeyboardInterrupt as cause:
            if isinstance(cause, Terminated):
                process.terminate()
            process.wait()
            raise
        finally:
            if part.exists():
                self._summary.add(json.loads(part.read_text(encoding="utf-8")))
            else:
                self._summary.fail(
                    f"pytest for {part.name} exited with status {process.poll()} and left no report"
                )


class OwnFiles:
    """In the process for one architecture, keeps pytest's files from replacing those of the others."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        part = Path(os.environ[PART_VARIABLE])
        if getattr(config.option, "xmlpath", None):
            config.option.xmlpath = str(part.with_suffix(".xml"))
        for option in _SESSION_FILES:
            name = getattr(config.option, option, None)
            if name and name != os.devnull:
                setattr(config.option, option, str(Path(name).with_stem(f"{Path(name).stem}-{part.name}")))


def _join_junit(parts: Sequence[Path], path: Path) -> None:
    """A suite for each architecture. Viewers merge cases of one name, so the names carry it too."""
    joined = ElementTree.Element("testsuites", name="pytest tests")
    for part in parts:
        if part.with_suffix(".xml").exists():
            for suite in ElementTree.parse(part.with_suffix(".xml")).iter("testsuite"):
                for named in (suite, *suite.iter("testcase")):
                    named.set("name", f"{named.get('name', '')}[{part.name}]")
                joined.append(suite)
    write_bytes(path, ElementTree.tostring(joined, encoding="utf-8", xml_declaration=True))
