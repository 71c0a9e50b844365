"""Offers `unrace fix` for the findings that it has been seen to remove."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from unrace.model.errors import UnraceError
from unrace.model.launch import Launch
from unrace.model.results import Finding, Report, Result
from unrace.plumbing.crashes import own_failures
from unrace.repair.fixing import repair

_BUDGET_SECONDS = 3.0
_OFFER = "`unrace fix` can repair the PTX"


def with_offers(report: Report, launches: Sequence[tuple[Launch, str]]) -> Report:
    """`launches` pairs each with its source. What there is no time to try gets no offer."""
    deadline = time.monotonic() + _BUDGET_SECONDS

    def offering(result: Result) -> Result:
        behind = [
            launch
            for launch, source in launches
            if (source, launch.config) == (result.source, result.config)
            and launch.kernel in (None, result.kernel)
        ]
        if (
            not result.errors
            or result.arch.startswith("gfx")
            or not _can_repair(behind, deadline - time.monotonic())
        ):
            return result
        return replace(result, findings=tuple(map(_offered, result.findings)))

    return replace(report, results=tuple(map(offering, report)))


def _can_repair(launches: list[Launch], seconds: float) -> bool:
    if seconds > 0 and len({launch.ptx for launch in launches}) == 1:
        with suppress(UnraceError), own_failures():
            return repair(launches, seconds=seconds).ptx is not None
    return False


def _offered(finding: Finding) -> Finding:
    return replace(finding, help=f"{finding.help}; {_OFFER}") if finding.severity == "error" else finding
