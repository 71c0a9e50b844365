"""A file of known findings, so that only new ones fail.

A finding is known by its kernel, architecture, code and the text of its lines, so it stays known when
the lines move. Lines that read alike are only counted: if there is one more of them, all are new.
"""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Annotated, Any, NamedTuple

import msgspec

from unrace.model.errors import InputError
from unrace.model.results import Access, Finding, Report, Result
from unrace.plumbing import fields
from unrace.plumbing.reading import PathLike, read_text
from unrace.plumbing.records import convert
from unrace.plumbing.writing import write_text
from unrace.programs.policy.source_lines import SourceLines

SCHEMA = 1
_MARK = "unrace_baseline"
_TRAILING_COMMENT = re.compile(r"\s(#|/\*|//\s*unrace:).*")


class Fingerprint(NamedTuple):
    kernel: str
    arch: str
    code: str
    severity: str
    lines: tuple[str, ...]


def fingerprint(result: Result, finding: Finding, lines: SourceLines) -> Fingerprint:
    def describe(access: Access) -> str:
        text = _TRAILING_COMMENT.sub("", lines.line(access.file, access.line, result.source))
        return f"{PureWindowsPath(access.file).name}: {' '.join(text.split()) or access.line}"

    places = tuple(map(describe, finding.accesses))
    return Fingerprint(result.kernel, result.arch, finding.code, finding.severity, places)


def tally(report: Report, lines: SourceLines) -> dict[Fingerprint, int]:
    """How many different sets of lines have each fingerprint."""
    places = defaultdict(set)
    for result in report:
        for finding in result.findings:
            places[fingerprint(result, finding, lines)].add(tuple(each.line for each in finding.accesses))
    return {key: len(numbers) for key, numbers in places.items()}


def write(report: Report, path: PathLike) -> int:
    """Record the errors and warnings of `report`, and return how many there are."""
    counts = sorted(tally(report, SourceLines()).items())
    entries = [{**key._asdict(), "count": count} for key, count in counts if key.severity != "note"]
    write_text(path, json.dumps({_MARK: SCHEMA, "findings": entries}, indent=2, ensure_ascii=False) + "\n")
    return len(entries)


def read(path: PathLike) -> Mapping[Fingerprint, int]:
    text = read_text(path)
    with fields.within(path):
        document = fields.table(fields.parse_json(text))
        if document.get(_MARK) != SCHEMA or "findings" not in document:
            raise InputError(f"this is not a baseline of schema {SCHEMA}; --write-baseline makes one")
        entries = convert(document["findings"], list[_Entry])
    return {Fingerprint(*msgspec.structs.astuple(entry)[:5]): entry.count for entry in entries}


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    kernel: str
    arch: str
    code: str
    severity: str
    lines: tuple[str, ...]
    count: Annotated[int, msgspec.Meta(ge=1)] = 1
    comment: Any = None
