"""`unrace check`."""

from pathlib import Path
from typing import Annotated

import typer

from unrace.cli import options
from unrace.cli.output import finish
from unrace.cli.progress import progress_bar
from unrace.engine.batches import check_all
from unrace.engine.result_cache import Checker
from unrace.engine.workers import workers
from unrace.model.results import Report
from unrace.plumbing.interrupts import as_partial, interruptible
from unrace.plumbing.overwrites import protecting, require_unread
from unrace.programs.policy import settings as project
from unrace.programs.policy.acceptance import Policy
from unrace.programs.policy.baseline import command_line
from unrace.sources.inputs import Inputs, read_inputs
from unrace.sources.overrides import LaunchOptions

_FILES = "PTX, CUDA C++, a binary that carries its PTX, HIP, AMD code, or a saved launch."


@options.with_launch_options
def command(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help=_FILES)],
    launch_options: LaunchOptions,
    global_memory: options.GlobalMemoryOption = None,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, metavar="N", help="Launches to check at once.")
    ] = None,
    time_budget: options.TimeBudgetOption = None,
    baseline: options.BaselineOption = None,
    write_baseline: options.WriteBaselineOption = None,
    format: options.FormatOption = None,
    output: options.OutputOption = None,
    strict: options.StrictOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Check one launch of each kernel in each FILE for races and hangs. Needs no GPU.

    What the PTX states (block, cluster, target) need not be given. A pointer that is not given is a buffer of
    its own with unknown contents.
    """
    with protecting(output, write_baseline):
        settings = project.load().overridden(
            global_memory=global_memory, jobs=jobs, time_budget=time_budget, strict=strict or None
        )
        policy, inputs = Policy.load(baseline, settings, write_baseline), Inputs()
        try:
            with (
                interruptible(settings.time_budget),
                workers(settings.jobs or 1) as pool,
                progress_bar() as bar,
            ):
                inputs = read_inputs(files, launch_options)
                require_unread(output, write_baseline)
                report = check_all(inputs, Checker(inputs.cache, pool, settings.global_memory), bar)
        except KeyboardInterrupt as cause:
            report = as_partial(Report(), cause)
        choices = {name: launch_options.get(name) for name in ("kernel", "define")}
        report = policy.conclude(report, command_line("check", sorted(files), choices))
        if report.verdict == "hazard" and not report.partial:
            from unrace.repair.offers import with_offers

            report = with_offers(report, inputs.launches)
        finish(report, format, output, verbose=verbose)
