"""`unrace fix`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from unrace.api.fixing import fix, launches_of
from unrace.capture.overrides import LaunchOptions
from unrace.capture.reading import read_bytes
from unrace.capture.saved import save_launch
from unrace.capture.writing import write_text
from unrace.cli import options
from unrace.errors import InputError
from unrace.report.gpu_text import render_fix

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
    for source in filter(None, (file, launch_options.get("launch"))):
        if output.exists() and Path(source).exists() and output.samefile(source):
            raise InputError(f"{output} is an input, which is never overwritten; name another file")
    if output.suffix.lower() in _NOT_PTX:
        raise InputError(f"fix writes PTX or a saved launch, so {output} should end in .ptx or .json")
    launches = launches_of(file, launch_options)
    as_launch = output.suffix.lower() == ".json"
    if as_launch and len(launches) > 1:
        raise InputError(
            f"{file} has {len(launches)} launches; choose one with --kernel, or write a .ptx file"
        )
    outcome = fix(launches, strict=strict)
    if outcome.ptx is not None and as_launch:
        save_launch(replace(launches[0], ptx=outcome.ptx), output)
    elif outcome.ptx is not None:
        write_text(output, _in_style_of(read_bytes(file), outcome.ptx))
    typer.echo(render_fix(outcome, str(output)), nl=False)
    raise typer.Exit(outcome.exit_code())


def _in_style_of(original: bytes, ptx: str) -> str:
    """With the BOM and line ends of an input that was PTX, so that a diff shows only the repair."""
    text = original.decode(errors="replace")
    plain = ptx.removeprefix("\ufeff").replace("\r\n", "\n")
    if text.removeprefix("\ufeff").replace("\r\n", "\n") == plain:
        return text
    if not text.removeprefix("\ufeff").replace("\r\n", "\n").startswith(plain[: plain.find(".target")]):
        return plain
    return "\ufeff" * text.startswith("\ufeff") + (plain.replace("\n", "\r\n") if "\r\n" in text else plain)
