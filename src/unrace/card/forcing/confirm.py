"""`confirm`: check launches, and force each of their races to happen, on a GPU or in the model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from unrace.card import presence
from unrace.card.forcing.confirming import Confirmer, repaired_in_place
from unrace.card.forcing.in_model import confirm_in_model
from unrace.card.forcing.saved_plans import load_reproducers, save_reproducers
from unrace.card.options import checked_runs, deadline_after, parse_views, resolved_launches
from unrace.card.outcomes import Confirmation, Confirmations
from unrace.card.replay.safety import require_bounded
from unrace.card.replay.session import Session
from unrace.engine import judge
from unrace.model.errors import InputError, ToolError
from unrace.model.results import Report, Result
from unrace.plumbing.reading import PathLike
from unrace.repair.listing import Listing
from unrace.repair.search import faults_of
from unrace.sources.inputs import Target


def confirm(
    target: Target | Sequence[Target],
    /,
    *,
    runs: int = 200,
    replay: bool = False,
    save: PathLike | None = None,
    strict: bool = False,
    views: Mapping[int | str, str] | None = None,
    timeout_s: float = 600,
    **options: Any,
) -> Confirmations:
    """Check a launch, then force each error (with `strict`, each warning too) to happen on a GPU.

    With `arch`, the launch is executed on the CPU instead. `target` and `options` are as for `check`. `save`
    names a file for the plans that worked; with `replay`, `target` is such a file. A launch that is refused,
    or that cannot run, is listed in `report.failures`.
    """
    deadline, runs, shown = deadline_after(timeout_s), checked_runs(runs, 200), parse_views(views)
    if (arch := options.get("arch")) and save:
        raise InputError("--save keeps plans for a GPU, and with --arch none is used")
    if not arch:
        presence.require_nvidia_gpu("confirm", "add --arch to run the launch in the model")
    if replay and (options or not isinstance(target, str | os.PathLike)):
        raise InputError("replaying takes one file that `--save` wrote, and no launch options")
    saved = load_reproducers(target) if replay else []  # type: ignore[arg-type]
    device, results, failures, confirmations = "", list[Result](), list[str](), list[Confirmation]()
    for position, launch in enumerate(
        resolved_launches([each.launch for each in saved] if replay else target, options)
    ):
        result = replace(judge(launch), config=launch.config, source=launch.ptx_name)
        launch = launch.as_it_would_run()
        results.append(result)
        findings, plan = faults_of(result, strict=strict or replay), None
        if replay:
            wanted = saved[position].code, saved[position].ptx_lines
            findings = tuple(
                each for each in findings if (each.code, tuple(a.ptx_line for a in each.accesses)) == wanted
            )
            plan = saved[position].plan
            failures += [f"the check of {launch.kernel} no longer reports the saved {wanted[0]}"] * (
                not findings
            )
        if not findings:
            continue
        try:
            listing, has_warnings = (
                Listing(launch.ptx, launch.kernel, launch.ptx_name),
                findings[-1].severity != "error",
            )
            if arch:
                device, repaired = f"the model of {arch}", repaired_in_place(launch, listing, has_warnings)
                confirmations.extend(confirm_in_model(launch, each, repaired, deadline) for each in findings)
                continue
            with Session(launch, deadline, shown) as session:
                require_bounded(launch, listing)
                device = session.device().name
                confirmer = Confirmer(session, launch, result, runs, strict=has_warnings)
                confirmations.extend(confirmer.confirm(finding, plan) for finding in findings)
        except (InputError, ToolError) as error:
            failures.append(str(error))
    if save and (reproduced := [each for each in confirmations if each.reproduced]):
        save_reproducers(reproduced, save)
    return Confirmations(device, Report(tuple(results), tuple(failures)), tuple(confirmations), bool(arch))
