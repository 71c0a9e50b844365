"""`confirm --arch`: shows a race's effect with no GPU, by executing the launch under the schedule that it
names.
"""

import time
from dataclasses import replace

from unrace.card.outcomes import Confirmation
from unrace.executor import Fault, Stopped, Trapped, show_race
from unrace.model.errors import ToolError
from unrace.model.launch import Launch
from unrace.model.results import Finding
from unrace.repair.listing import Listing


def confirm_in_model(
    launch: Launch, finding: Finding, repaired: Listing | None, deadline: float
) -> Confirmation:
    """`repaired` keeps the lines of the original, so the finding names the same schedule in both."""
    outcome = Confirmation(launch, finding, runs=1)
    try:
        shown = show_race(launch, finding, limit_seconds=deadline - time.monotonic())
    except (Fault, Trapped) as stop:
        if finding.kind == "race":
            raise ToolError(f"{launch.kernel} stops under an ordinary schedule too: {stop}") from None
        return replace(outcome, wrong=1, plain_wrong=1, fault=str(stop), schedule="an ordinary one")
    except Stopped as stop:
        raise ToolError(f"{launch.kernel} cannot be executed: {stop}") from None
    outcome = replace(outcome, plans_tried=shown.schedules_tried)
    if not shown.differences and not shown.stop:
        return outcome
    if repaired:
        control = show_race(
            replace(launch, ptx=repaired.text), finding, limit_seconds=deadline - time.monotonic()
        )
        outcome = replace(outcome, repaired_wrong=int(bool(control.differences or control.stop)))
    return replace(outcome, wrong=1, fault=shown.stop, schedule=shown.schedule, wrong_bytes=shown.differences)
