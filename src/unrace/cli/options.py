"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from unrace.model.errors import InputError
from unrace.model.launch import Argument
from unrace.plumbing.fields import within
from unrace.sources.arguments import parameter_key, to_argument
from unrace.sources.overrides import LaunchOptions, normalise


class Format(StrEnum):
    text = "text"
    json = "json"
    sarif = "sarif"
    html = "html"


class GlobalMemory(StrEnum):
    auto = "auto"
    full = "full"
    off = "off"


FormatOption = Annotated[
    Format | None,
    typer.Option("--format", help="Report format. Default: by the suffix of --output, else text."),
]
OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the report here, not to stdout.")
]
StrictOption = Annotated[bool, typer.Option("--strict", help="Exit 1 on warnings too.")]
VerboseOption = Annotated[
    bool, typer.Option("--verbose", "-v", help="Also print the checks that ran and what they assume.")
]
BaselineOption = Annotated[
    Path | None, typer.Option("--baseline", metavar="FILE", help="What is known already, and does not fail.")
]
WriteBaselineOption = Annotated[
    Path | None,
    typer.Option("--write-baseline", metavar="FILE", help="Record the findings and the coverage."),
]
TimeBudgetOption = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="Stop after this long, and report what there is.")
]
GlobalMemoryOption = Annotated[
    GlobalMemory | None,
    typer.Option(
        metavar="off", help="Leave global memory unchecked. By default it is checked for every CTA."
    ),
]

_SIZES = "X[,Y[,Z]]"
_ARG_HELP = (
    "An argument, by position or name; repeatable. VALUE is a number, i32:128,256 (a buffer's contents), "
    "@FILE, tensor:f32,512x128 or buffer[:NAME[+OFFSET]],size=BYTES (a pointer with bounds), "
    "map:bf16,64x128,swizzle=128 (a tensor map), hex:BYTES (a struct) or JSON."
)


def _launch_options(
    kernel: Annotated[str | None, typer.Option(metavar="NAME", help="Only this kernel.")] = None,
    arch: Annotated[str | None, typer.Option(metavar="sm_XX", help="Target. Default: the PTX's own.")] = None,
    grid: Annotated[str | None, typer.Option(metavar=_SIZES, help="CTAs in the grid.")] = None,
    block: Annotated[str | None, typer.Option(metavar=_SIZES, help="Threads in a CTA.")] = None,
    cluster: Annotated[str | None, typer.Option(metavar=_SIZES, help="CTAs in a cluster.")] = None,
    smem: Annotated[
        str | None, typer.Option(metavar="BYTES", help="Dynamic shared memory, such as 48K.")
    ] = None,
    arg: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help=_ARG_HELP)] = None,
    sm_count: Annotated[int | None, typer.Option(metavar="N", help="SMs on the card.")] = None,
    dependent_launch: Annotated[
        bool, typer.Option("--dependent-launch", help="The kernel may start before the one ahead of it ends.")
    ] = False,
    cooperative: Annotated[
        bool, typer.Option("--cooperative", help="A cooperative launch: all CTAs are resident at once.")
    ] = False,
    launch: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take these options from a saved launch.")
    ] = None,
    include: Annotated[
        list[Path] | None, typer.Option("-I", "--include", metavar="DIR", help="Header folder for CUDA C++.")
    ] = None,
    define: Annotated[
        list[str] | None, typer.Option("-D", "--define", metavar="NAME[=VALUE]", help="Macro for CUDA C++.")
    ] = None,
    nvcc_flag: Annotated[
        list[str] | None, typer.Option(metavar="FLAG", help="Further compiler flag.")
    ] = None,
) -> LaunchOptions:
    return normalise(
        {
            "kernel": kernel,
            "arch": arch,
            "grid": grid,
            "block": block,
            "cluster": cluster,
            "smem": smem,
            "args": _arguments(arg) if arg else None,
            "sm_count": sm_count,
            "dependent_launch": dependent_launch or None,
            "cooperative": cooperative or None,
            "launch": launch,
            "include": include or None,
            "define": define or None,
            "nvcc_flags": nvcc_flag or None,
        }
    )


def _arguments(pairs: list[str]) -> dict[int | str, Argument]:
    arguments = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        with within(f"--arg {pair}"):
            if not equals:
                raise InputError("expected KEY=VALUE, where KEY is a parameter's position or name")
            if parameter_key(key) in arguments:
                raise InputError(f"the argument {key} is given twice")
            arguments[parameter_key(key)] = to_argument(value)
    return arguments


def with_launch_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` the launch options. It gets them as `launch_options`, ready for `read_launches`."""
    shared = inspect.signature(_launch_options).parameters
    parameters = []
    for parameter in inspect.signature(command, eval_str=True).parameters.values():
        replacement = shared.values() if parameter.name == "launch_options" else [parameter]
        parameters += [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in replacement]

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        options = _launch_options(**{name: values.pop(name) for name in shared})
        command(launch_options=options, **values)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
