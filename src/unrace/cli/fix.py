"""`unrace fix`."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from unrace.api import fix
from unrace.cli import options
from unrace.model.errors import InputError
from unrace.model.launch import Launch
from unrace.plumbing.editing import with_edits
from unrace.plumbing.overwrites import note_read, protecting, require_unread
from unrace.plumbing.reading import decode, read_bytes
from unrace.plumbing.writing import write_bytes
from unrace.report.gpu_text import render_fix
from unrace.sources.inputs import launches_of
from unrace.sources.overrides import LaunchOptions
from unrace.sources.saved import save_launches

_NOT_PTX = (".cu", ".cuh", ".py", ".cubin", ".fatbin", ".so", ".o")


@options.with_launch_options
def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="PTX, or anything else that `check` reads.")],
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="OUT", help="The repaired PTX; a saved launch if it ends .json."
        ),
    ],
    launch_options: LaunchOptions,
    strict: Annotated[bool, typer.Option("--strict", help="Repair warnings too.")] = False,
) -> None:
    """Insert or move the least synchronisation that makes FILE check clean. Needs no GPU.

    The result is checked again. If it is not clean, nothing is written, and the exit code is 1 or 3.
    """
    if output.suffix.lower() in _NOT_PTX:
        raise InputError(f"fix writes PTX or a saved launch, so {output} should end in .ptx or .json")
    with protecting(output):
        note_read(file)
        require_unread(output)
        launches = launches_of(file, launch_options)
        require_unread(output)
        outcome = fix(launches, strict=strict)
        if outcome.ptx is not None and output.suffix.lower() == ".json":
            save_launches([replace(launch, ptx=outcome.ptx) for launch in launches], output)
        elif outcome.ptx is not None:
            write_bytes(output, _as_its_file_has_it(launches[0], outcome.ptx))
    typer.echo(render_fix(outcome, str(output)), nl=False)
    raise typer.Exit(outcome.exit_code())


def _as_its_file_has_it(launch: Launch, ptx: str) -> bytes:
    """PTX that came from a file keeps the bytes of every line that the repair leaves alone."""
    with suppress(InputError):
        if Path(launch.ptx_name).is_file() and decode(data := read_bytes(launch.ptx_name), "") == launch.ptx:
            return with_edits(data, launch.ptx, ptx)
    return ptx.encode(errors="backslashreplace")
