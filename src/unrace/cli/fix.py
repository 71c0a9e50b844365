"""`unrace fix`."""

import codecs
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from unrace.api import fix
from unrace.binaries.embedded_ptx import is_binary
from unrace.cli import options
from unrace.model.errors import InputError
from unrace.plumbing.reading import decode, read_bytes
from unrace.plumbing.writing import write_text
from unrace.report.gpu_text import render_fix
from unrace.sources.inputs import launches_of
from unrace.sources.overrides import LaunchOptions
from unrace.sources.saved import save_launch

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
        _write_ptx(file, launches[0].ptx, outcome.ptx, output)
    typer.echo(render_fix(outcome, str(output)), nl=False)
    raise typer.Exit(outcome.exit_code())


def _write_ptx(source: Path, original: str, ptx: str, output: Path) -> None:
    """An input that was PTX keeps its BOM and line ends, so that a diff shows only the repair."""
    data = read_bytes(source)
    if is_binary(data) or decode(data, source) != original:
        write_text(output, ptx)
        return
    mark = "\ufeff" * data.startswith(codecs.BOM_UTF8)
    write_text(output, mark + ptx.replace("\n", "\r\n" if b"\r\n" in data else "\n"))
    if ptx == original and output.is_file() and output.read_bytes() != data:
        output.write_bytes(data)  # A clean file in another encoding comes back as it was.
