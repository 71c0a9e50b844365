"""`unrace scan`."""

from pathlib import Path
from typing import Annotated

import typer

from unrace.api import scan
from unrace.cli import options
from unrace.cli.output import finish
from unrace.engine.workers import workers
from unrace.plumbing.interrupts import interruptible
from unrace.plumbing.overwrites import note_read, protecting, require_unread, unnoticed
from unrace.programs.policy import settings as project
from unrace.programs.policy.acceptance import Policy
from unrace.programs.policy.baseline import command_line
from unrace.report.formats import format_for

_PATHS = (
    "Cubins, fatbins, libraries, wheels, AMD code objects or bundles, listings, PTX, CUDA C++, or folders."
)
_ARCH = "Only code for this target; also the target of a listing that states none."
_PTXAS = "Assemble PTX with this ptxas; repeat it to compare. `all` is every version that can be found."


def command(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help=_PATHS)],
    arch: Annotated[str | None, typer.Option(metavar="TARGET", help=_ARCH)] = None,
    kernel: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Only kernels with this in their name.")
    ] = None,
    ptxas: Annotated[list[str] | None, typer.Option(metavar="PROGRAM", help=_PTXAS)] = None,
    include: Annotated[
        list[Path] | None, typer.Option("-I", "--include", metavar="DIR", help="Header folder for CUDA C++.")
    ] = None,
    define: Annotated[
        list[str] | None, typer.Option("-D", "--define", metavar="NAME[=VALUE]", help="Macro for CUDA C++.")
    ] = None,
    jobs: Annotated[
        int, typer.Option("--jobs", "-j", min=1, metavar="N", help="Binaries to scan at once.")
    ] = 1,
    time_budget: options.TimeBudgetOption = None,
    baseline: options.BaselineOption = None,
    write_baseline: options.WriteBaselineOption = None,
    format: options.FormatOption = None,
    output: options.OutputOption = None,
    strict: options.StrictOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Apply the machine-code rules for sm_90, gfx942 and gfx950 to every kernel in each PATH.

    Needs no launch and no GPU. A damaged or foreign file is named and skipped, and the exit code is then 2.
    """
    with protecting(output, write_baseline):
        settings = project.load().overridden(time_budget=time_budget, strict=strict or None)
        policy = Policy.load(baseline, settings, write_baseline)
        note_read(*paths)
        require_unread(output, write_baseline)
        # A scanned folder may hold the last report, which is opened and passed over. Only text can be code.
        reports = [each for each in (output, write_baseline) if each and format_for(each) != "text"]
        with interruptible(settings.time_budget), workers(jobs) as executor, unnoticed(*reports):
            report = scan(
                paths,
                arch=arch,
                kernel=kernel,
                ptxas=ptxas or (),
                include=include or (),
                define=define or (),
                executor=executor,
            )
        report = policy.conclude(report, command_line("scan", sorted(paths), {"kernel": kernel}))
        finish(report, format, output, verbose=verbose)
