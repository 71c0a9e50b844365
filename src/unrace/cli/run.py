"""`unrace run`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from unrace.api import run
from unrace.cli import options
from unrace.cli.output import finish
from unrace.cli.progress import progress_bar
from unrace.plumbing.overwrites import note_read, protecting, require_unread
from unrace.sources.triton.selection import parse_variations

# Everything after the script or the module is the program's.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def command(
    program: Annotated[
        list[str], typer.Argument(metavar="SCRIPT.py [ARG...]", help="Or a command; or, after -m, a module.")
    ],
    as_module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    arch: Annotated[
        list[str] | None,
        typer.Option(metavar="sm_XX", help="Use no GPU, and check for this target; repeatable."),
    ] = None,
    kernel: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Check only these kernels; repeatable.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Do not check these kernels; repeatable.")
    ] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=A,B", help="Also check these values of a tuning parameter; repeatable."),
    ] = None,
    no_prune: Annotated[
        bool, typer.Option("--no-prune", help="Also check the configurations that an autotuner prunes.")
    ] = False,
    ptx_only: Annotated[
        bool, typer.Option("--ptx-only", help="Only list kernels with no PTX, such as torch's own.")
    ] = False,
    trust_reads: Annotated[
        bool,
        typer.Option(
            "--trust-reads", help="Go on, with zeros, when the program reads a value that was not computed."
        ),
    ] = False,
    execute_seconds: Annotated[
        float | None,
        typer.Option(
            metavar="S", help="Longest that one launch may execute on the CPU; a longer one is only checked."
        ),
    ] = None,
    halt: Annotated[
        bool, typer.Option("--halt", help="On a GPU, check each new launch first and stop at a hazard.")
    ] = False,
    save: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each launch here, for `unrace check`.")
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option("--jobs", "-j", min=1, metavar="N", help="Compile and check N at once. Default: cores."),
    ] = None,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Neither read nor write the cache.")] = False,
    global_memory: options.GlobalMemoryOption = None,
    time_budget: options.TimeBudgetOption = None,
    baseline: options.BaselineOption = None,
    write_baseline: options.WriteBaselineOption = None,
    format: options.FormatOption = None,
    output: options.OutputOption = None,
    strict: options.StrictOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Run an unchanged program and check every distinct launch that it makes.

    With --arch, or with no GPU, kernels are checked instead of run.
    Otherwise the program runs on the GPU and every launch is captured. Options go before the program.
    """
    name, *arguments = program
    is_data_on_stdout = format not in (None, options.Format.text) and str(output or "-") == "-"
    with protecting(output, write_baseline):
        note_read(name, *filter(None, [baseline]))
        require_unread(output, write_baseline)
        with progress_bar() as progress:
            report = run(
                None if as_module else name,
                arguments,
                module=name if as_module else None,
                arch=arch,
                kernels=kernel,
                exclude=exclude,
                vary=parse_variations(vary) if vary else None,
                prune=not no_prune,
                ptx_only=ptx_only or None,
                trust_reads=trust_reads or None,
                execute_seconds=execute_seconds,
                halt=halt,
                save=save,
                baseline=baseline,
                write_baseline=write_baseline,
                strict=strict or None,
                time_budget=time_budget,
                global_memory=global_memory.value if global_memory else None,
                cache=not no_cache,
                jobs=jobs,
                progress=progress,
                stdout=sys.__stderr__ if is_data_on_stdout else None,
                verbose=verbose,
            )
        finish(report, format, output, verbose=verbose)
