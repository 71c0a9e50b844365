"""A report as pytest shows it."""

import re

import pytest

from unrace.model.results import Report
from unrace.report.formats import render


def is_verbose(config: pytest.Config) -> bool:
    return bool(config.option.unrace_verbose)


def report_text(report: Report, config: pytest.Config) -> str:
    """Advice names the options of `unrace run`, and here each has a prefix."""

    def spelt(option: re.Match[str]) -> str:
        is_ours = hasattr(config.option, f"unrace_{option[1].replace('-', '_')}")
        return f"--unrace-{option[1]}" if is_ours else option[0]

    return re.sub(r"(?<![\w-])--([a-z][a-z-]*)", spelt, render(report, verbose=is_verbose(config)))
