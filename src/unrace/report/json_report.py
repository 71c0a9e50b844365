"""Reports as JSON, and back."""

import json
import math
from collections.abc import Mapping
from typing import Any

from unrace.model.errors import InputError
from unrace.model.results import Report, Result
from unrace.plumbing import fields
from unrace.plumbing.records import convert, to_json

SCHEMA = 1


def render_json(report: Report) -> str:
    return json.dumps(report_to_dict(report), indent=2) + "\n"


def report_to_dict(report: Report) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "verdict": report.verdict,
        "status": report.status,
        "partial": report.partial,
        "results": [result_to_dict(result) for result in report.results],
        "failures": list(report.failures),
        "notes": list(report.notes),
    }


def report_from_dict(table: Mapping[str, Any]) -> Report:
    if not isinstance(table, Mapping) or table.get("schema") != SCHEMA or "results" not in table:
        raise InputError(f"this is not an unrace report of schema {SCHEMA}")
    with fields.within("the report is damaged"):
        return convert(table, Report)


def result_to_dict(result: Result) -> dict[str, Any]:
    table = {"kernel": result.kernel, "verdict": result.verdict, "status": result.status, **to_json(result)}
    for key, value in table["config"].items():
        if isinstance(value, float) and not math.isfinite(value):
            table["config"][key] = str(value)
    return table
