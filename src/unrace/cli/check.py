"""`unrace check`."""

from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from unrace.cli import options
from unrace.cli.adoption import BaselineOption, WriteBaselineOption, adopt
from unrace.cli.output import finish, refuse_to_overwrite
from unrace.cli.progress import progress_bar
from unrace.engine.batches import check_all
from unrace.engine.result_cache import Checker
from unrace.model.errors import InputError
from unrace.programs.policy import settings as project
from unrace.sources.inputs import read_inputs
from unrace.sources.overrides import LaunchOptions

_FILES = "PTX, CUDA C++, a binary that carries its PTX, or a saved launch."


@options.with_launch_options
def command(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help=_FILES)],
    launch_options: LaunchOptions,
    global_memory: options.GlobalMemoryOption = None,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", min=1, metavar="N", help="Launches to check at once.")
    ] = None,
    baseline: BaselineOption = None,
    write_baseline: WriteBaselineOption = None,
    format: options.FormatOption = None,
    output: options.OutputOption = None,
    strict: options.StrictOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Check one launch of each kernel in each FILE for races and hangs. Needs no GPU.

    What the PTX states (block, cluster, target) need not be given. A pointer that is not given is a buffer of
    its own with unknown contents.
    """
    described = launch_options.get("launch")
    for written in (output, write_baseline):
        refuse_to_overwrite(written, [*files, Path(described)] if described else files)
    if baseline and write_baseline:
        raise InputError("give --baseline or --write-baseline, not both")
    settings = project.load().overridden(global_memory=global_memory, jobs=jobs)
    pool = ProcessPoolExecutor(settings.jobs) if (settings.jobs or 1) > 1 else nullcontext()
    with pool as executor, progress_bar() as progress:
        inputs = read_inputs(files, launch_options)
        report = check_all(inputs, Checker(inputs.cache, executor, settings.global_memory), progress)
    report, strict = adopt(report, baseline, write_baseline, strict)
    finish(report, format, output, strict, verbose=verbose)
