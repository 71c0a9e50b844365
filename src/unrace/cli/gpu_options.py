"""Options that `stress` and `confirm` share."""

from enum import StrEnum
from typing import Annotated

import typer

from unrace.model.errors import InputError


class Format(StrEnum):
    text = "text"
    json = "json"


FormatOption = Annotated[Format, typer.Option("--format", help="Report format.")]
TimeoutOption = Annotated[
    float, typer.Option(metavar="SECONDS", help="Kill the work on the GPU after this long.")
]
ViewOption = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=TYPE[xCOLUMNS]", help="How to read a buffer that differs, such as 2=f16x8192."),
]


def views(pairs: list[str] | None) -> dict[int | str, str]:
    for pair in pairs or ():
        if "=" not in pair:
            raise InputError(f"--view {pair}: expected KEY=TYPE[xCOLUMNS], such as 2=f16x8192")
    return {pair.partition("=")[0]: pair.partition("=")[2] for pair in pairs or ()}
