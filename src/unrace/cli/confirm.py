"""`unrace confirm`."""

from pathlib import Path
from typing import Annotated

import typer

from unrace.api import confirm
from unrace.cli import gpu_options, options
from unrace.plumbing.overwrites import note_read, protecting, require_unread
from unrace.report import wording
from unrace.report.gpu_text import render_confirmations, render_json
from unrace.sources.overrides import LaunchOptions


@options.with_launch_options
def command(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="What `check` reads; with --replay, saved plans.")
    ],
    launch_options: LaunchOptions,
    runs: Annotated[int, typer.Option("--runs", "-n", metavar="N", help="Launches to count.")] = 200,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the launch and the plans that work.")
    ] = None,
    replay: Annotated[
        bool, typer.Option("--replay", help="Run the plans in a file that --save wrote.")
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Try warnings too, and exit 1 on them.")] = False,
    view: gpu_options.ViewOption = None,
    timeout: gpu_options.TimeoutOption = 600,
    format: gpu_options.FormatOption = gpu_options.Format.text,
) -> None:
    """Check FILE, then force each race to happen on a GPU, with rewrites that keep a correct kernel correct.

    With --arch, no GPU is used: the launch is executed on the CPU, under the schedule that each finding
    names. The exit code is the check's: a finding that is not reproduced still stands.
    """
    with protecting(save):
        note_read(file)
        require_unread(save)
        outcome = confirm(
            file,
            runs=runs,
            replay=replay,
            save=save,
            strict=strict,
            views=gpu_options.views(view),
            timeout_s=timeout,
            **launch_options,
        )
    typer.echo(render_json(outcome) if format == "json" else render_confirmations(outcome), nl=False)
    for failure in outcome.report.failures:
        typer.echo(f"error: {wording.printable(failure)}", err=True)
    raise typer.Exit(outcome.report.exit_code(strict=strict))
