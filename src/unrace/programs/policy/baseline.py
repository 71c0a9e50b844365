"""A file of what a project knows already, so that only what is new fails; and of what its run covered.

A finding is known by its kernel, architecture, code, configurations and the text of its lines, so it stays
known when the lines move. Lines that read alike are only counted: if there is one more of them, all are new.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, NamedTuple

import msgspec

from unrace.model.errors import InputError
from unrace.model.results import Finding, Gap, Report, Result
from unrace.plumbing import fields
from unrace.plumbing.overwrites import unnoticed
from unrace.plumbing.reading import PathLike, read_text
from unrace.plumbing.records import convert, to_json
from unrace.plumbing.writing import write_text
from unrace.programs.policy.source_lines import SourceLines, code_of, places_of

SCHEMA = 2
_TRAILING_COMMENT = re.compile(r"\s(#|/\*|//\s*unrace:).*")


class Fingerprint(NamedTuple):
    kernel: str
    arch: str
    code: str
    severity: str
    lines: tuple[str, ...]
    reason: str


class Known(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A finding, or a gap with its `reason`. Schema 1 has no `configs`, and then any will do."""

    kernel: str
    arch: str
    code: str
    severity: str
    lines: tuple[str, ...]
    reason: str = ""
    count: Annotated[int, msgspec.Meta(ge=1)] = 1
    configs: tuple[str, ...] | None = None
    comment: Any = None

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.kernel, self.arch, self.code, self.severity, self.lines, self.reason)


class Covered(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    kernel: str
    arch: str
    configurations: int
    launches: int


class Baseline(msgspec.Struct, frozen=True):
    """`command` is the run that `covered` speaks of."""

    unrace_baseline: int = SCHEMA
    command: str = ""
    findings: tuple[Known, ...] = ()
    covered: tuple[Covered, ...] = ()


def command_line(name: str, words: Iterable[Any], choices: Mapping[str, Any]) -> str:
    """What tells one run from another that is meant to cover something else, alike in every checkout."""
    chosen = [f"{key}={value}" for key, value in choices.items() if value]
    return " ".join([name, *chosen, *(str(word).removeprefix(f"{Path.cwd()}/") for word in words)])


def config_label(result: Result) -> str:
    return " ".join(f"{key}={value}" for key, value in sorted(result.config.items()))


def fingerprint(result: Result, item: Finding | Gap, lines: SourceLines) -> Fingerprint:
    def describe(file: str, line: int) -> str:
        text = _TRAILING_COMMENT.sub("", lines.line(file, line, result.source))
        return f"{PureWindowsPath(file).name}: {' '.join(text.split()) or line}"

    places = tuple(describe(*place) for place in places_of(item))
    # A gap's numbers, such as lines and sizes, change with edits that leave it the same gap.
    severity, reason = (
        ("error", re.sub(r"\d+", "N", item.reason)) if isinstance(item, Gap) else (item.severity, "")
    )
    return Fingerprint(result.kernel, result.arch, code_of(item), severity, places, reason)


def tally(report: Report, lines: SourceLines) -> dict[Fingerprint, Known]:
    """The findings and gaps of `report`, as a baseline would know them."""
    places, configs = defaultdict(set), defaultdict(set)
    for result in report:
        items: tuple[Finding | Gap, ...] = (*result.findings, *result.gaps)
        for item in items:
            key = fingerprint(result, item, lines)
            places[key].add(tuple(line for _, line in places_of(item)))
            configs[key].add(config_label(result))
    return {key: Known(*key, len(places[key]), tuple(sorted(configs[key]))) for key in sorted(places)}


def coverage(report: Report) -> Iterator[Covered]:
    """A launch counts only if some check ran on it."""
    configs = defaultdict(list)
    for result in report:
        if result.coverage.checks:
            configs[result.kernel, result.arch].append(config_label(result))
    for (kernel, arch), labels in sorted(configs.items()):
        yield Covered(kernel, arch, len(set(labels)), len(labels))


def record(report: Report, path: PathLike, command: str) -> Baseline:
    """Write the errors, warnings, gaps and coverage of `report`. Comments in the old file are kept."""
    try:
        with unnoticed(path):
            comments = {each.fingerprint: each.comment for each in read(path).findings}
    except InputError:
        comments = {}
    known = tuple(
        msgspec.structs.replace(entry, comment=comments.get(key))
        for key, entry in tally(report, SourceLines()).items()
        if entry.severity != "note"
    )
    baseline = Baseline(SCHEMA, command, known, tuple(coverage(report)))
    write_text(path, json.dumps(to_json(baseline), indent=2, ensure_ascii=False) + "\n")
    return baseline


def read(path: PathLike) -> Baseline:
    text = read_text(path)
    with fields.within(path):
        document = fields.table(fields.parse_json(text))
        if document.get("unrace_baseline") not in (1, SCHEMA) or "findings" not in document:
            raise InputError(f"this is not a baseline of schema 1 or {SCHEMA}; --write-baseline makes one")
        return convert(document, Baseline)
