"""Printing a report and leaving with its exit code."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import typer

from unrace.model.results import Report
from unrace.plumbing.writing import write_text
from unrace.report import wording
from unrace.report.formats import format_for, render

if TYPE_CHECKING:
    from rich.text import Text


def finish(report: Report, format: str | None, output: Path | None, *, verbose: bool = False) -> NoReturn:
    """Print or write `report`. Failures always reach stderr, and a report in a file leaves its text here."""
    chosen, has_file = format or format_for(output), output and str(output) != "-"
    if has_file or chosen == "text":
        _show_text(report, verbose)
    else:
        _write(render(report, chosen))
    for failure in report.failures:
        typer.echo(f"error: {wording.printable(failure)}", err=True)
    if output and has_file:
        write_text(output, render(report, chosen, verbose=verbose))
    raise typer.Exit(report.exit_code())


def show(text: "Text") -> None:
    """Print styled text: in colour on a terminal, and never wrapped, so that paths stay clickable."""
    if sys.stdout.isatty() or os.environ.get("FORCE_COLOR"):
        from rich.console import Console

        Console(soft_wrap=True).print(text, end="")
    else:
        _write(text.plain)


def _show_text(report: Report, verbose: bool) -> None:
    from unrace.report.text import render_text

    if report.results or report.notes or not report.failures:
        show(render_text(report, verbose=verbose, failures=False))


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        sys.stdout.write(text.encode(encoding, errors="backslashreplace").decode(encoding))
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has seen enough (`| head`); the exit code still has to be the verdict's.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
