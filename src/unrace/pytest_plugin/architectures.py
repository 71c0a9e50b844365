"""Libraries ask for the device once, when imported, so each architecture gets a pytest process of its own."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pytest

from unrace.pytest_plugin.summary import PART_VARIABLE, Summary

ARCH_VARIABLE = "_UNRACE_PYTEST_ARCH"


class EachArchitecture:
    def __init__(self, archs: Sequence[str], summary: Summary) -> None:
        self._archs = archs
        self._summary = summary

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int | None:
        if config.option.help or config.option.version:
            return None
        command = [sys.executable, "-m", "pytest", *map(str, config.invocation_params.args)]
        status = 0
        with tempfile.TemporaryDirectory(prefix="unrace-") as folder:
            for arch in self._archs:
                print(f"unrace: testing for {arch}", flush=True)
                part = Path(folder, arch)
                environment = {**os.environ, ARCH_VARIABLE: arch, PART_VARIABLE: str(part)}
                ended = subprocess.call(command, env=environment, cwd=config.invocation_params.dir)
                status = status or ended
                if part.exists():
                    self._summary.add(json.loads(part.read_text(encoding="utf-8")))
                else:
                    self._summary.fail(f"pytest for {arch} exited with status {ended} and left no report")
        report = self._summary.write(self._summary.report())
        for failure in report.failures:
            print(f"unrace: {failure}", file=sys.stderr)
        return status or int(bool(report.failures))
