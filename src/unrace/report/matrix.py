"""The verdicts of one kernel's configurations, laid out as a table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from unrace.model.results import Report, Result, Status

_MAX_COLUMNS = 8
_ABSENT = "-"


@dataclass(frozen=True)
class Row:
    """`cells` has the results under each column; none where that configuration was not checked."""

    labels: tuple[str, ...]
    cells: tuple[tuple[Result, ...], ...]


@dataclass(frozen=True)
class Matrix:
    """`fixed` holds the settings that all results share; `keys` head the rows' labels."""

    fixed: dict[str, str]
    keys: tuple[str, ...]
    columns: tuple[str, ...]
    rows: tuple[Row, ...]


def worst(results: Sequence[Result]) -> Status:
    return Report(tuple(results)).status


def build_matrix(results: Sequence[Result]) -> Matrix | None:
    """None if nothing tells the results apart."""
    points = _points(results)
    values = {key: sorted({point[key] for point in points}, key=_natural) for key in points[0]}
    keys = [key for key in values if len(values[key]) > 1]
    if not keys:
        return None
    fixed = {key: options[0] for key, options in values.items() if key not in keys and options[0]}
    across = next((key for key in reversed(keys) if _fills_columns(key, keys, points)), None)
    down = tuple(key for key in keys if key != across)
    cells: dict[tuple[str, ...], dict[str, list[Result]]] = {}
    for point, result in zip(points, results, strict=True):
        row = cells.setdefault(tuple(point[key] for key in down), {})
        row.setdefault(f"{across}={point[across]}" if across else "verdict", []).append(result)
    columns = tuple(f"{across}={value}" for value in values[across]) if across else ("verdict",)
    rows = (
        Row(labels, tuple(tuple(cells[labels].get(column, ())) for column in columns))
        for labels in sorted(cells, key=lambda labels: [_natural(label) for label in labels])
    )
    return Matrix(fixed, down, columns, tuple(rows))


def _points(results: Sequence[Result]) -> list[dict[str, str]]:
    keys = list(dict.fromkeys(key for result in results for key in result.config))
    points = [{key: str(result.config.get(key, _ABSENT)) for key in keys} for result in results]
    for point, result in zip(points, results, strict=True):
        point.setdefault("arch", result.arch)
    if not keys:
        points = [{"file": result.source, **point} for point, result in zip(points, results, strict=True)]
    return points


def _fills_columns(key: str, keys: list[str], points: list[dict[str, str]]) -> bool:
    """Whether `key` across the top gives a table that is narrow and more than half full."""
    columns = {point[key] for point in points}
    rows = {tuple(point[other] for other in keys if other != key) for point in points}
    filled = {tuple(point[other] for other in keys) for point in points}
    fits = key != "file" and len(keys) > 1 and len(columns) <= _MAX_COLUMNS
    return fits and 2 * len(filled) > len(rows) * len(columns)


def _natural(label: str) -> list[tuple[int, str]]:
    """Sorts 4 before 16, and sm_90 before sm_100."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", label)]
