"""Reports as JSON, and back."""

import dataclasses
import json
import math
import typing
from collections.abc import Mapping
from functools import cache
from typing import Any

from unrace.model.errors import InputError
from unrace.model.results import Report, Result

SCHEMA = 1


def render_json(report: Report) -> str:
    return json.dumps(report_to_dict(report), indent=2) + "\n"


def report_to_dict(report: Report) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "verdict": report.verdict,
        "results": [result_to_dict(result) for result in report.results],
        "failures": list(report.failures),
        "notes": list(report.notes),
    }


def report_from_dict(table: Mapping[str, Any]) -> Report:
    if not isinstance(table, Mapping) or table.get("schema") != SCHEMA or "results" not in table:
        raise InputError(f"this is not an unrace report of schema {SCHEMA}")
    return _rebuild(Report, table)


def result_to_dict(result: Result) -> dict[str, Any]:
    return {"kernel": result.kernel, "verdict": result.verdict, **_plain(result)}


def result_from_dict(table: Mapping[str, Any]) -> Result:
    """The inverse of `result_to_dict`. Raises InputError if `table` has another shape."""
    return _rebuild(Result, table)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value.item() if hasattr(value, "item") else value  # NumPy's scalars are not JSON


def _rebuild(kind: type, table: Mapping[str, Any]) -> Any:
    try:
        return _typed(kind, table)
    except (TypeError, AttributeError) as error:
        raise InputError(f"the report is damaged: {error}") from None


_field_types = cache(typing.get_type_hints)


def _typed(kind: Any, value: Any) -> Any:
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        types = _field_types(kind)
        return kind(**{name: _typed(types[name], item) for name, item in value.items() if name in types})
    if typing.get_origin(kind) is tuple:
        return tuple(_typed(typing.get_args(kind)[0], item) for item in value)
    return value
