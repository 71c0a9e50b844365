"""Reports as SARIF 2.1.0, which code-scanning services and editors show beside the source."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

from unrace import __version__
from unrace.model.codes import catalogue
from unrace.model.results import Finding, Gap, Report, Result
from unrace.report import grouping, wording
from unrace.report.grouping import Group
from unrace.report.sources import Sources

_SCHEMA_URI = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_ROOT = "SRCROOT"
_GAP_RULE = "incomplete"
Table = dict[str, Any]


def render_sarif(report: Report) -> str:
    sources = Sources()
    results = [
        *(_fault(group, sources) for group in grouping.faults(report)),
        *(_gap(group, sources) for group in grouping.gaps(report)),
    ]
    # GitHub ignores SARIF's `suppressions` and would raise an alert for each, so these are no results.
    accepted = [
        *(_fault(group, sources) for group in grouping.faults(report, suppressed=True)),
        *(_gap(group, sources) for group in grouping.gaps(report, accepted=True)),
    ]
    rules = sorted({result["ruleId"] for result in results})
    notices = [("error", failure) for failure in report.failures] + [("note", note) for note in report.notes]
    run = {
        "tool": {
            "driver": {"name": "unrace", "version": __version__, "rules": [_rule(name) for name in rules]}
        },
        "originalUriBaseIds": {_ROOT: {"uri": Path.cwd().as_uri().rstrip("/") + "/"}},
        "invocations": [
            {
                "executionSuccessful": not (report.failures or report.partial),
                "toolExecutionNotifications": [
                    {"level": level, "message": _message(text)} for level, text in notices
                ],
            }
        ],
        "results": results,
        "properties": {"verdict": report.status, "partial": report.partial, "accepted": accepted},
    }
    return json.dumps({"$schema": _SCHEMA_URI, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(name: str) -> Table:
    code = catalogue().get(name)
    if code is None:
        summary = "the check met something that it cannot decide" if name == _GAP_RULE else name
        return {"id": name, "shortDescription": {"text": summary}}
    examples = f"Broken:\n```\n{code.broken.strip()}\n```\nFixed:\n```\n{code.fixed.strip()}\n```"
    return {
        "id": name,
        "shortDescription": {"text": code.title},
        "fullDescription": {"text": code.explanation.strip()},
        "help": {"text": code.help, "markdown": f"{code.explanation.strip()}\n\n{examples}\n\n{code.help}"},
        "defaultConfiguration": {"level": code.severity},
        "properties": {"tags": [code.kind]},
    }


def _fault(group: Group[Finding], sources: Sources) -> Table:
    finding, first = group.item, group.results[0]
    locations = [
        _location(access.file, access.line, first, sources, access.detail or access.opcode)
        for access in finding.accesses
    ] or [_location(first.source, 0, first, sources)]
    waits = [f"{wait.waiter} blocked on {wait.barrier}: {wait.missing}" for wait in finding.waits]
    quoted = [
        sources.excerpt(access.file, access.line, first.source).get(access.line)
        for access in finding.accesses
    ]
    # Source text and not line numbers, so that an edit elsewhere in the file does not make a finding new.
    identity = [
        (text or access.opcode).strip() for text, access in zip(quoted, finding.accesses, strict=True)
    ]
    entry = {
        "ruleId": finding.code,
        "level": finding.severity,
        "message": _message(
            "\n".join(filter(None, [finding.message, *waits, _launches(group.results), finding.help]))
        ),
        "locations": locations[:1],
        "relatedLocations": [{"id": index, **location} for index, location in enumerate(locations[1:], 1)],
        "partialFingerprints": _fingerprint(first.kernel, finding.code, *identity),
    }
    return entry | ({"codeFlows": [_flow(finding, first, sources)]} if finding.timeline else {})


def _gap(group: Group[Gap], sources: Sources) -> Table:
    gap, first = group.item, group.results[0]
    return {
        "ruleId": _GAP_RULE,
        "level": "warning",
        "message": _message(f"{gap.reason}\n{_launches(group.results)}"),
        "locations": [_location(gap.file or first.source, gap.line, first, sources)],
        "partialFingerprints": _fingerprint(first.kernel, gap.reason),
    }


def _flow(finding: Finding, result: Result, sources: Sources) -> Table:
    lanes: dict[str, list[Table]] = {}
    for order, step in enumerate(finding.timeline):
        lanes.setdefault(step.lane, []).append(
            {
                "location": _location(step.file, step.line, result, sources, f"{step.lane}: {step.opcode}"),
                "executionOrder": order,
                "importance": "important" if step.marks is None else "essential",
            }
        )
    return {"threadFlows": [{"id": lane, "locations": steps} for lane, steps in lanes.items()]}


def _location(file: str, line: int, result: Result, sources: Sources, text: str = "") -> Table:
    location: Table = {"logicalLocations": [{"name": result.kernel, "kind": "function"}]}
    if file:
        path = Path(sources.name(file, result.source))
        relative = {"uri": quote(path.as_posix(), errors="backslashreplace"), "uriBaseId": _ROOT}
        location["physicalLocation"] = {
            "artifactLocation": {"uri": path.as_uri()} if path.is_absolute() else relative
        }
        if line > 0:
            location["physicalLocation"]["region"] = {"startLine": line}
    return location | ({"message": _message(text)} if text else {})


def _launches(results: list[Result]) -> str:
    names = "; ".join(filter(None, dict.fromkeys(map(wording.launch_name, results))))
    return f"In {results[0].kernel}" + (f" ({names})" if names else "")


def _message(text: str) -> Table:
    """In a SARIF message, braces mark placeholders and `[text](target)` is a link."""
    unlinked = re.sub(r"\[([^\[\]]*)\](?=\()", r"\\[\1\\]", text)
    return {"text": unlinked.replace("{", "{{").replace("}", "}}")}


def _fingerprint(*parts: str) -> Table:
    return {"unrace/v1": hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]}
