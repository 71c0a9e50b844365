"""`unrace explain`."""

from typing import Annotated

import typer

from unrace.api import explain
from unrace.cli.output import show
from unrace.model.codes import catalogue
from unrace.report.text import render_code, render_codes


def command(code: Annotated[str | None, typer.Argument(metavar="[CODE]", show_default=False)] = None) -> None:
    """Say what a finding means, with a broken and a fixed example. With no CODE, list them all."""
    show(render_code(explain(code)) if code else render_codes(list(catalogue().values())))
