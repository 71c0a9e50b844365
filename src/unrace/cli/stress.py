"""`unrace stress`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from unrace.api import stress
from unrace.card.outcomes import CONDITIONS
from unrace.cli import gpu_options, options
from unrace.report.gpu_text import render_json, render_stress
from unrace.sources.overrides import LaunchOptions


@options.with_launch_options
def command(
    target: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE... | SCRIPT.py [-- ARG...]", help="What `check` reads, or a Python program."
        ),
    ],
    launch_options: LaunchOptions,
    runs: Annotated[
        int | None,
        typer.Option("--runs", "-n", metavar="N", help="Default: 100 of a launch, 3 of a program."),
    ] = None,
    condition: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"Only this of {', '.join(CONDITIONS)}; repeatable."),
    ] = None,
    waves: Annotated[
        bool, typer.Option("--waves", help="Also run smaller grids, around one CTA an SM.")
    ] = False,
    view: gpu_options.ViewOption = None,
    timeout: gpu_options.TimeoutOption = 600,
    format: gpu_options.FormatOption = gpu_options.Format.text,
) -> None:
    """Repeat launches on a GPU with the same inputs, and count the distinct outputs.

    For a program, name the first launch whose outputs differ on equal inputs. Exits 1 if an output varies.
    """
    given: dict[str, Any] = {"conditions": condition, "waves": waves, "views": gpu_options.views(view)}
    given = {key: value for key, value in given.items() if value} | {**launch_options}
    positional = target if Path(target[0]).suffix == ".py" else [target]
    outcome = stress(*positional, runs=runs, timeout_s=timeout, **given)
    typer.echo(render_json(outcome) if format == "json" else render_stress(outcome), nl=False)
    raise typer.Exit(outcome.exit_code())
