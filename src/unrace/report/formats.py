"""A report in the format that is asked for."""

from pathlib import PurePath
from typing import Literal, get_args

from unrace.model.errors import InputError
from unrace.model.results import Report, Result

ReportFormat = Literal["text", "json", "sarif", "html"]
_SUFFIX_FORMATS = {".json": "json", ".sarif": "sarif", ".html": "html", ".htm": "html"}


def format_for(path: PurePath | None) -> str:
    return _SUFFIX_FORMATS.get(path.suffix.lower() if path else "", "text")


def render(report: Report | Result, format: str = "text", *, verbose: bool = False) -> str:
    """`report` as text, json, sarif or html. `verbose` adds timelines and full coverage to the text."""
    if isinstance(report, Result):
        report = Report((report,))
    # Each renderer loads only when it is asked for: start-up is much of a short check's time.
    match format:
        case "text":
            from unrace.report.text import render_text

            return render_text(report, verbose=verbose).plain
        case "json":
            from unrace.report.json_report import render_json

            return render_json(report)
        case "sarif":
            from unrace.report.sarif import render_sarif

            return render_sarif(report)
        case "html":
            from unrace.report.html import render_html

            return render_html(report)
    raise InputError(f"there is no report format {format!r}; choose from {', '.join(get_args(ReportFormat))}")
