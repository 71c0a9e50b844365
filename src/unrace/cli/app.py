"""The command line.

Each sub-command is a module of this package with a function `command` and, if it needs them, Click
`CONTEXT_SETTINGS`. Only the one that is asked for is imported.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Annotated, Any

import typer

import unrace
from unrace.model.errors import UnraceError
from unrace.plumbing.crashes import own_failures
from unrace.report.wording import printable

COMMANDS = {
    "check": "Check kernels in PTX, CUDA C++, cubins or saved launches.",
    "run": "Run an unchanged program and check every launch it makes.",
    "scan": "Apply the machine-code rules to NVIDIA and AMD binaries and listings.",
    "fix": "Insert the least synchronisation that makes the check pass.",
    "stress": "Repeat launches on a GPU and compare their outputs bit for bit.",
    "confirm": "Force a reported race to happen on a GPU.",
    "explain": "Say what a finding means, with a broken and a fixed example.",
}


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"unrace {unrace.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find, show and repair races and hangs in tensor-core GPU kernels.

    Exit codes: 0 clean, 1 hazard, 2 bad input or a failed tool, 3 incomplete.
    """


def build_app(wanted: str | None) -> typer.Typer:
    """The application with the command `wanted` loaded; the others are only listed."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_root)
    for name, summary in COMMANDS.items():
        if name == wanted:
            module = import_module(f"{__package__}.{name}")
            settings = getattr(module, "CONTEXT_SETTINGS", None)
            app.command(name, short_help=summary, context_settings=settings)(_guarded(module.command))
        else:
            app.command(name, short_help=summary)(lambda: None)
    return app


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Click would turn some exceptions, such as EOFError, into exit code 1."""

    @functools.wraps(command)
    def guarded(**options: Any) -> None:
        try:
            with own_failures(but=typer.Exit):
                command(**options)
        except UnraceError as error:
            typer.echo(f"error: {printable(str(error))}", err=True)
            raise typer.Exit(2) from None

    return guarded


def run_command(arguments: list[str]) -> int:
    wanted = next((argument for argument in arguments if not argument.startswith("-")), None)
    try:
        build_app(wanted)(arguments, prog_name="unrace")
    except SystemExit as end:
        return int(end.code or 0)
    return 0
