"""Reports as one page that needs no other file, no script and no network."""

from collections.abc import Sequence

import jinja2

from unrace import __version__
from unrace.model.codes import catalogue
from unrace.model.results import Report, Result
from unrace.report import diagrams, grouping, wording
from unrace.report.matrix import build_matrix, worst
from unrace.report.sources import Sources


def render_html(report: Report) -> str:
    faults, gaps = grouping.faults(report), grouping.gaps(report)
    anchors: dict[int, str] = {}
    entries = [(f"finding-{number}", group.results) for number, group in enumerate(faults, 1)]
    entries += [(f"gap-{number}", group.results) for number, group in enumerate(gaps, 1)]
    for name, results in entries:
        for result in results:
            anchors.setdefault(id(result), name)

    def anchor(results: Sequence[Result]) -> str:
        """The entry that explains these results' verdict."""
        verdict = worst(results)
        return next((anchors.get(id(result), "") for result in results if result.status == verdict), "")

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
