"""Checking files, launches and Triton kernels, and scanning a range of shapes."""

import dataclasses
import itertools
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from functools import partial
from typing import Any, Literal, get_args

from unrace.engine import judge
from unrace.model.errors import InputError, UnraceError
from unrace.model.launch import Launch
from unrace.model.results import Report, Result
from unrace.plumbing import fields
from unrace.plumbing.crashes import own_failures
from unrace.programs.policy.acceptance import Policy
from unrace.report import wording
from unrace.sources.files import read_launches
from unrace.sources.overrides import apply, normalise

GlobalMemory = Literal["auto", "full", "off"]
Target = str | os.PathLike[str] | Launch


def check(target: Any, /, *args: Any, **options: Any) -> Report:
    """Check a file, a `Launch`, a list of those, or a Triton or Gluon kernel.

    A kernel is followed by its grid and arguments: `check(kernel, grid, *args, arch="sm_90", **meta)`.
    The others take the options of `unrace check` as keywords (`grid=(64, 32)`, `args={"n": 512}`), and
    `executor` to spread the work.

    Raises `UnraceError` if nothing could be checked. If only some launches could not, `Report.failures`
    says why.
    """
    if not isinstance(target, str | os.PathLike | Launch | list | tuple):
        from unrace.api.check_triton import check_triton

        return check_triton(target, *args, **options)
    if args:
        raise InputError(
            "a file or a Launch takes its options as keywords, such as grid=(4, 128), args={6: 512}"
        )
    return _report_or_raise(_outcomes(target if isinstance(target, list | tuple) else [target], **options))


def check_all(targets: Iterable[Target], **options: Any) -> Report:
    """Like `check`, but whatever fails is listed in the report, and no finding is suppressed."""
    return _report(_outcomes(targets, **options))


def scan_shapes(
    make_launch: Callable[..., Launch | Iterable[Launch] | None],
    shapes: Mapping[str, Iterable[Any]] | Iterable[Any],
    *,
    sm_counts: Iterable[int] | None = None,
    global_memory: GlobalMemory = "auto",
    executor: Executor | None = None,
) -> Report:
    """Check the launch that `make_launch` returns for each shape; None skips a shape.

    `shapes` maps keywords to the values to combine, or lists the shapes: a dict is passed as keywords, a
    tuple as positional arguments. With `sm_counts`, each shape is tried with each `sm_count=`.
    Every result has its shape in `config`.
    """
    if isinstance(shapes, Mapping):
        choices = (
            each if isinstance(each, Iterable) and not isinstance(each, str) else [each]
            for each in shapes.values()
        )
        shapes = [dict(zip(shapes, values, strict=True)) for values in itertools.product(*choices)]
    cards = [{}] if sm_counts is None else [{"sm_count": fields.integer(count, 1)} for count in sm_counts]
    launches = [
        launch for shape in shapes for card in cards for launch in _shape_launches(make_launch, shape, card)
    ]
    return _report_or_raise(_outcomes(launches, global_memory=global_memory, executor=executor))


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


def _outcomes(
    targets: Iterable[Target],
    *,
    global_memory: GlobalMemory = "auto",
    executor: Executor | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> list[Result | UnraceError]:
    if global_memory not in get_args(GlobalMemory):
        raise fields.expected("auto, full or off for global_memory", global_memory)
    given = normalise(options)
    launches: list[Launch] = []
    unreadable: list[UnraceError] = []
    for target in targets:
        if not isinstance(target, str | os.PathLike | Launch):
            raise fields.expected("a path or a Launch", target)
        try:
            launches += (
                [apply(target, given)] if isinstance(target, Launch) else read_launches(target, **given)
            )
        except UnraceError as error:
            unreadable.append(error)
    judged = partial(_judged, global_memory=global_memory, among_others=len(launches) > 1)
    outcomes: list[Result | UnraceError] = [*unreadable]
    for done, outcome in enumerate(executor.map(judged, launches) if executor else map(judged, launches), 1):
        outcomes.append(outcome)
        if progress and len(launches) > 1:
            progress(done, len(launches))
    return outcomes


def _judged(launch: Launch, global_memory: GlobalMemory, among_others: bool) -> Result | UnraceError:
    try:
        with own_failures():
            result = judge(launch, global_memory=global_memory)
    except UnraceError as error:
        names = (launch.ptx_name, launch.kernel, wording.settings(launch.config)) if among_others else ()
        context = " ".join(name for name in names if name and name != "<ptx>" and name not in str(error))
        if context:
            error.args = (f"{context}: {error}",)
        return error
    return dataclasses.replace(
        result, config=result.config or launch.config, source=result.source or launch.ptx_name
    )


def _report_or_raise(outcomes: list[Result | UnraceError]) -> Report:
    errors = [outcome for outcome in outcomes if isinstance(outcome, UnraceError)]
    if errors and len(errors) == len(outcomes):
        raise errors[0]
    return Policy().apply(_report(outcomes))


def _report(outcomes: list[Result | UnraceError]) -> Report:
    results = tuple(outcome for outcome in outcomes if isinstance(outcome, Result))
    failures = (str(outcome) for outcome in outcomes if isinstance(outcome, UnraceError))
    return Report(results, tuple(dict.fromkeys(failures)))
