"""`unrace check`."""

from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from unrace.api.checking import check_all
from unrace.capture.overrides import LaunchOptions
from unrace.cli import options
from unrace.cli.output import finish, refuse_to_overwrite, with_progress


@options.with_launch_options
def command(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...", help="PTX, CUDA C++, a binary that carries its PTX, or a saved launch."
        ),
    ],
    launch_options: LaunchOptions,
    global_memory: options.GlobalMemoryOption = options.GlobalMemory.auto,
    jobs: Annotated[
        int, typer.Option("--jobs", "-j", min=1, metavar="N", help="Launches to check at once.")
    ] = 1,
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
    refuse_to_overwrite(output, [*files, Path(described)] if described else files)
    with ProcessPoolExecutor(jobs) if jobs > 1 else nullcontext() as executor:
        report = check_all(
            files,
            global_memory=global_memory.value,
            executor=executor,
            progress=with_progress,
            **launch_options,
        )
    finish(report, format, output, strict, verbose=verbose)
