"""A launch for each of a range of shapes, for faults that only some sizes or some cards have."""

import dataclasses
import itertools
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from unrace.model.launch import Launch
from unrace.plumbing import fields

MakeLaunch = Callable[..., Launch | Iterable[Launch] | None]
Shapes = Mapping[str, Iterable[Any]] | Iterable[Any]


def launches_for(make_launch: MakeLaunch, shapes: Shapes, sm_counts: Iterable[int] | None) -> list[Launch]:
    """Each has its shape in `config`."""
    if isinstance(shapes, Mapping):
        choices = (
            each if isinstance(each, Iterable) and not isinstance(each, str) else [each]
            for each in shapes.values()
        )
        shapes = [dict(zip(shapes, values, strict=True)) for values in itertools.product(*choices)]
    cards = [{}] if sm_counts is None else [{"sm_count": fields.integer(count, 1)} for count in sm_counts]
    return [
        launch for shape in shapes for card in cards for launch in _shape_launches(make_launch, shape, card)
    ]


def _shape_launches(make_launch: Callable[..., Any], shape: Any, card: dict[str, int]) -> list[Launch]:
    if isinstance(shape, Mapping):
        made, labels = make_launch(**shape, **card), shape
    else:
        made, labels = (
            make_launch(*(shape if isinstance(shape, tuple) else [shape]), **card),
            {"shape": shape},
        )
    if made is None:
        return []
    launches = list(made) if isinstance(made, Iterable) else [made]
    if not all(isinstance(launch, Launch) for launch in launches):
        raise fields.expected("a Launch, a list of them or None from make_launch", made)
    config = {key: _label(value) for key, value in {**labels, **card}.items()}
    return [
        dataclasses.replace(
            launch, config=config | {**launch.config}, sm_count=card.get("sm_count", launch.sm_count)
        )
        for launch in launches
    ]


def _label(value: object) -> int | float | str | None:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if isinstance(value, numbers.Integral) and not isinstance(value, int):
        return int(value)
    return value if value is None or isinstance(value, int | float) else str(value)
