"""Reports as one page that needs no other file, no script and no network."""

from collections.abc import Sequence

import jinja2

from unrace import __version__
from unrace.codes import catalogue
from unrace.findings import Report, Result
from unrace.report import diagrams, grouping, wording
from unrace.report.matrix import build_matrix, worst
from unrace.report.sources import Sources


def render_html(report: Report) -> str:
    faults, gaps = grouping.faults(report), grouping.gaps(report)
    anchors: dict[int, str] = {}
    for prefix, groups in (("finding", faults), ("gap", gaps)):
        for number, group in enumerate(groups, 1):
            for result in group.results:
                anchors.setdefault(id(result), f"{prefix}-{number}")

    def anchor(results: Sequence[Result]) -> str:
        """The entry that explains these results' verdict."""
        verdict = worst(results)
        return next((anchors.get(id(result), "") for result in results if result.verdict == verdict), "")

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("unrace.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: wording.printable(value) if type(value) is str else value,
    )
    environment.globals.update(
        anchor=anchor,
        build_matrix=build_matrix,
        codes=catalogue(),
        diagrams=diagrams,
        grouping=grouping,
        sources=Sources(),
        wording=wording,
        worst=worst,
    )
    return environment.get_template("report.html").render(
        report=report, faults=faults, gaps=gaps, version=__version__
    )
