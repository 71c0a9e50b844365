"""The report for a terminal: findings as a compiler prints them, then a verdict for each kernel."""

import textwrap
from collections.abc import Iterator, Sequence

from rich.text import Text

from unrace.model.codes import Code
from unrace.model.results import Finding, Gap, Report, Result, Wait
from unrace.report import grouping, wording
from unrace.report.grouping import Group
from unrace.report.matrix import Matrix, build_matrix, worst
from unrace.report.sources import Sources

STYLES = {
    "error": "bold red",
    "hazard": "bold red",
    "warning": "bold yellow",
    "incomplete": "bold yellow",
    "note": "bold cyan",
    "accepted": "yellow",
    "clean": "green",
}
_PROSE_COLUMNS = 100
_LISTED_CLEAN_KERNELS = 40


def render_text(report: Report, *, verbose: bool = False, failures: bool = True) -> Text:
    """`failures` is off where the caller prints them apart."""
    sources = Sources()
    paragraphs = [
        *(_finding(group, sources, verbose) for group in grouping.faults(report)),
        *(_gap(group, sources) for group in grouping.gaps(report)),
        (_labelled("error", failure) for failure in report.failures if failures),
        _accepted(report, sources) if verbose else (),
        _verdicts(report, verbose),
        _closing(report, verbose),
    ]
    blocks = [Text("\n").join(lines) for paragraph in paragraphs if (lines := list(paragraph))]
    return Text("\n\n").join(blocks) + "\n"


def render_code(code: Code) -> Text:
    """What `unrace explain CODE` prints."""
    paragraphs = [
        _labelled(code.severity, code.title, code.name) + f"\nkind: {code.kind}",
        *(Text(_wrapped(paragraph)) for paragraph in code.explanation.strip().split("\n\n")),
        _line(("Broken:\n", STYLES["error"]), textwrap.indent(code.broken.strip("\n"), "    ")),
        _line(("Fixed:\n", STYLES["clean"]), textwrap.indent(code.fixed.strip("\n"), "    ")),
        _line(("help: ", "bold"), code.help),
    ]
    return Text("\n\n").join(paragraphs) + "\n"


def render_codes(codes: Sequence[Code]) -> Text:
    rows = [
        [(code.name, "bold"), (code.severity, STYLES[code.severity]), (code.kind, ""), (code.title, "")]
        for code in codes
    ]
    return Text("\n").join(_aligned(rows, indent="")) + "\n"


def _wrapped(paragraph: str) -> str:
    return textwrap.fill(paragraph, _PROSE_COLUMNS, break_on_hyphens=False, break_long_words=False)


def _line(*parts: str | tuple[str, str]) -> Text:
    styled = ((part, "") if isinstance(part, str) else part for part in parts)
    return Text.assemble(*((wording.printable(text), style) for text, style in styled))


def _labelled(label: str, message: str, code: str = "") -> Text:
    return _line((f"{label}[{code}]" if code else label, STYLES[label]), (f": {message}", "bold"))


def _finding(group: Group[Finding], sources: Sources, verbose: bool) -> Iterator[Text]:
    finding, origin = group.item, group.results[0].source
    yield _labelled(finding.severity, finding.message, finding.code)
    if finding.severity == "note" and finding.tolerance and not verbose:
        yield _line(("  tolerated: ", "bold"), finding.tolerance, ("; --verbose shows where", "dim"))
        return
    waits = list(finding.waits)
    for index, access in enumerate(finding.accesses):
        yield _quote(access.file, access.line, origin, sources)
        particulars = wording.particulars(access, group.results[0])
        if access.detail or particulars:
            aside = f" ({particulars})" if access.detail and particulars else particulars
            yield _line("      ", access.detail, (aside, "dim"))
        if wait := next((each for each in waits if each.access == index), None):
            waits.remove(wait)
            yield from _awaited(wait)
    for wait in waits:
        yield _line(("  blocked: ", "bold"), f"{wait.waiter} on {wait.barrier}; {wait.missing}")
        yield from _awaited(wait)
    if verbose and finding.timeline:
        yield _line(("  timeline:", "bold"))
        yield from _timeline(finding, origin, sources)
    yield _launches(group.results)
    if finding.tolerance:
        yield _line(("  tolerated: ", "bold"), finding.tolerance)
    if finding.accepted_by:
        yield _line(("  lowered: ", "bold"), "an error, but for the project's settings")
    if finding.help:
        yield _line(("  help: ", "bold"), finding.help)


def _awaited(wait: Wait) -> Iterator[Text]:
    if wait.awaited:
        yield _line(f"      waiting for {', '.join(wait.awaited)}")


def _timeline(finding: Finding, origin: str, sources: Sources) -> Iterator[Text]:
    rows = [
        [
            (" " if step.marks is None else ">", STYLES[finding.severity]),
            (step.lane, ""),
            (step.opcode, "" if step.marks is None else "bold"),
            (sources.place(step.file, step.line, origin), "cyan"),
        ]
        for step in finding.timeline
    ]
    return _aligned(rows, indent="    ")


def _gap(group: Group[Gap], sources: Sources) -> Iterator[Text]:
    gap = group.item
    yield _labelled("incomplete", gap.reason)
    if gap.file:
        yield _quote(gap.file, gap.line, group.results[0].source, sources)
    if gap.ptx_line not in (0, gap.line):
        yield _line((f"      {wording.code_line(gap.ptx_line, group.results[0])}", "dim"))
    yield _launches(group.results)


def _accepted(report: Report, sources: Sources) -> Iterator[Text]:
    for fault in grouping.faults(report, suppressed=True):
        finding, origin = fault.item, fault.results[0].source
        places = ", ".join(sources.place(each.file, each.line, origin) for each in finding.accesses)
        yield _labelled("accepted", f"{places} (by {finding.accepted_by or 'the project'})", finding.code)
    for gap in grouping.gaps(report, accepted=True):
        yield _labelled("accepted", gap.item.reason, "incomplete")


def _quote(file: str, line: int, origin: str, sources: Sources) -> Text:
    code = sources.excerpt(file, line, origin).get(line, "").strip()
    return _line("  ", (sources.place(file, line, origin), "cyan"), f"  {code}" if code else "")


def _launches(results: Sequence[Result]) -> Text:
    first = results[0]
    name = wording.launch_name(first)
    others = f", and {len(results) - 1} more" if len(results) > 1 else ""
    return _line(("  in: ", "bold"), wording.kernel_name(first.kernel), f" ({name})" if name else "", others)


def _verdicts(report: Report, verbose: bool) -> Iterator[Text]:
    kernels = grouping.by_kernel(report)
    quiet = {name for name, results in kernels.items() if worst(results) == "clean"}
    if verbose or len(quiet) <= _LISTED_CLEAN_KERNELS:
        quiet.clear()
    for name, results in kernels.items():
        if name not in quiet:
            yield from _kernel(name, results, verbose)
    if quiet:
        yield _line(("clean", STYLES["clean"]), f": {len(quiet)} kernels; --verbose lists them")


def _kernel(name: str, results: list[Result], verbose: bool) -> Iterator[Text]:
    verdict = worst(results)
    matrix = build_matrix(results)
    if matrix:
        shared = dict(matrix.fixed)
        about = " ".join(
            filter(None, [shared.pop("arch", ""), shared.pop("file", ""), wording.settings(shared)])
        )
    else:
        about = wording.launch_name(results[0])
    extent = wording.tally(results) if len(results) > 1 else wording.grid_coverage(results[0].coverage)
    extent = "; ".join(filter(None, [extent, wording.warnings(results)]))
    yield _line(
        (verdict, STYLES[verdict]),
        ": ",
        (name if verbose else wording.kernel_name(name), "bold"),
        f" ({about})" if about else "",
        f": {extent}" if extent else "",
    )
    if matrix and (verbose or verdict != "clean"):
        yield from _matrix(matrix)


def _matrix(matrix: Matrix) -> Iterator[Text]:
    rows = [[(heading, "bold") for heading in (*matrix.keys, *matrix.columns)]]
    for row in matrix.rows:
        verdicts = [(worst(cell), STYLES[worst(cell)]) if cell else ("-", "dim") for cell in row.cells]
        rows.append([*((label, "") for label in row.labels), *verdicts])
    return _aligned(rows, indent="  ")


def _aligned(rows: list[list[tuple[str, str]]], indent: str) -> Iterator[Text]:
    widths = [max(len(text) for text, _ in column) for column in zip(*rows, strict=True)]
    for row in rows:
        line = _line(
            indent,
            *((text.ljust(width + 2), style) for (text, style), width in zip(row, widths, strict=True)),
        )
        line.rstrip()
        yield line


def _closing(report: Report, verbose: bool) -> Iterator[Text]:
    parts = {"checks": "checked", "assumptions": "assumed"} if verbose else {}
    for part, label in {**parts, "skipped": "not checked"}.items():
        lines = grouping.coverage_lines(report, part)
        for line in lines if verbose else wording.without_near_repeats(lines):
            yield _line((f"{label}: {line}", "dim"))
    for note in report.notes:
        yield _line(("note", STYLES["note"]), f": {note}")
    if len(report) != 1 or report.failures or report.partial or report.status == "accepted":
        yield _line((report.status, STYLES[report.status]), f": {wording.outcome(report)}")
