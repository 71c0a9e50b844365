"""`unrace scan`."""

from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from unrace.api import scan
from unrace.cli import options
from unrace.cli.output import finish, refuse_to_overwrite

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
    format: options.FormatOption = None,
    output: options.OutputOption = None,
    strict: options.StrictOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Apply the machine-code rules for sm_90, gfx942 and gfx950 to every kernel in each PATH.

    Needs no launch and no GPU. A damaged or foreign file is named and skipped, and the exit code is then 2.
    """
    refuse_to_overwrite(output, paths)
    with ProcessPoolExecutor(jobs) if jobs > 1 else nullcontext() as executor:
        report = scan(
            paths,
            arch=arch,
            kernel=kernel,
            ptxas=ptxas or (),
            include=include or (),
            define=define or (),
            executor=executor,
        )
    finish(report, format, output, strict, verbose=verbose)
