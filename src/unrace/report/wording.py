"""Small phrases that every format shares."""

import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from unrace.model.results import Access, Coverage, Report, Result
from unrace.plumbing.names import demangled, function_name
from unrace.report.grouping import fault_key

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
LISTED = 8
_SHOWN_RANGES = 6
_LONGEST_NAME = 80


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that a file cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def kernel_name(name: str) -> str:
    """Demangled. A template's name can fill a screen; then its instances are told apart by a checksum."""
    scoped, is_template = function_name(name)
    spelt = demangled(name).removeprefix("void ")
    if scoped == name or len(spelt) <= _LONGEST_NAME:
        return spelt
    return f"{scoped}{'<...>' * is_template} #{zlib.crc32(name.encode(errors='replace')) >> 8:06x}"


def count(number: int, noun: str) -> str:
    plural = noun + "es" if noun.endswith(("ch", "ss")) else re.sub(r"(?<=r)y$", "ie", noun) + "s"
    return f"{number} {noun if number == 1 else plural}"


def listed(items: Iterable[str], noun: str, what: str, *, limit: int | None = LISTED) -> Iterator[str]:
    """One note about `items`, if there are any."""
    if distinct := list(dict.fromkeys(items)):
        lines = distinct[:limit]
        if len(lines) < len(distinct):
            lines.append(f"and {len(distinct) - len(lines)} more")
        yield "\n  ".join([f"{count(len(distinct), noun)} {what}:", *lines])


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """`warp 3`, or `warps 0-3, 8`."""
    ordered = sorted(set(numbers))
    runs = [
        [number for _, number in run]
        for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    spans = [span for run in runs for span in ([f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run))]
    shown = ", ".join(spans[:_SHOWN_RANGES]) + (", ..." if len(spans) > _SHOWN_RANGES else "")
    return f"{noun}{'' if len(ordered) == 1 else 's'} {shown}"


def settings(config: Mapping[str, object]) -> str:
    return " ".join(f"{key}={value}" for key, value in config.items())


def code_line(number: int, result: Result) -> str:
    return f"{'listing' if result.arch.startswith('gfx') else 'PTX'} line {number}"


def source_file(result: Result) -> str:
    """Without the mark that says its code was compiled or unpacked from it."""
    return result.source.removesuffix(" (PTX)").removesuffix(" (AMDGCN)")


def particulars(access: Access, result: Result) -> str:
    """What is known of an access and its `detail` does not say already."""
    parts = [
        access.opcode if "opcode" not in access.stated else "",
        numbered("wave" if result.arch.startswith("gfx") else "warp", access.warps)
        if access.warps and "warps" not in access.stated
        else "",
        numbered("CTA", access.ctas) if access.ctas and "ctas" not in access.stated else "",
        code_line(access.ptx_line, result) if access.ptx_line not in (0, access.line) else "",
    ]
    return ", ".join(filter(None, parts))


def launch_name(result: Result) -> str:
    """What tells a launch from others of the same kernel."""
    return " ".join(filter(None, [result.arch, settings(result.config) or source_file(result)]))


def grid_coverage(coverage: Coverage) -> str:
    if not coverage.ctas_total:
        return ""
    classes = (
        f" in {count(coverage.classes, 'class')}" if coverage.classes and coverage.ctas_total > 1 else ""
    )
    return f"{coverage.ctas_covered} of {count(coverage.ctas_total, 'CTA')} covered{classes}"


def without_near_repeats(lines: Iterable[str]) -> list[str]:
    """The first of each set of lines that differ only in their numbers."""
    alike: dict[str, list[str]] = {}
    for line in lines:
        alike.setdefault(re.sub(r"\d+", "0", line), []).append(line)
    return [first + (f" (and {len(rest)} alike)" if rest else "") for first, *rest in alike.values()]


def tally(results: Iterable[Result]) -> str:
    """`12 hazard, 12 clean`."""
    verdicts = Counter(result.status for result in results)
    return ", ".join(
        f"{verdicts[name]} {name}" for name in ("hazard", "incomplete", "accepted", "clean") if verdicts[name]
    )


def warnings(results: Sequence[Result]) -> str:
    """So that `clean` is not read as "nothing to look at"."""
    found = {
        fault_key(result, each)
        for result in results
        for each in result.findings
        if each.severity == "warning"
    }
    strictly = ", failing under --strict" * any(result.strict for result in results)
    return count(len(found), "warning") + strictly if found else ""


def outcome(report: Report) -> str:
    """The closing sentence of a report, after its verdict."""
    parts = [f"{len(report)} checked ({tally(report)})" if report.results else "nothing was checked"]
    if suppressed := sum(len(result.suppressed) for result in report):
        parts.append(f"{count(suppressed, 'finding')} suppressed")
    if accepted := sum(len(result.accepted_gaps) for result in report):
        parts.append(f"{count(accepted, 'gap')} accepted")
    if report.partial:
        parts.append("partial")
    if report.failures:
        parts.append(count(len(report.failures), "failure"))
    return ", ".join(parts)
