"""The options that let a project with known findings pass."""

from pathlib import Path
from typing import Annotated

import typer

from unrace.model.results import Report
from unrace.programs.policy import settings as project
from unrace.programs.policy.acceptance import Policy, record_baseline

BaselineOption = Annotated[
    Path | None, typer.Option("--baseline", metavar="FILE", help="Known findings, which do not fail.")
]
WriteBaselineOption = Annotated[
    Path | None, typer.Option("--write-baseline", metavar="FILE", help="Record the findings as known.")
]


def adopt(
    report: Report, baseline: Path | None, write_baseline: Path | None, strict: bool
) -> tuple[Report, bool]:
    """The report less what comments and the baseline accept, and whether warnings fail."""
    settings = project.load()
    if write_baseline:
        return record_baseline(report, write_baseline), strict or settings.strict
    return Policy.load(baseline, settings).apply(report), strict or settings.strict
