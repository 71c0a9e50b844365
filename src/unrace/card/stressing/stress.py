"""`stress`: repeat a function, a program or launches on a GPU, and compare the outputs."""

import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from unrace.card import presence
from unrace.card.options import checked_runs, deadline_after, parse_views, resolved_launches
from unrace.card.outcomes import Cell, Condition, Stress, conditions_named
from unrace.card.replay.isolation import Child, ChildEnded
from unrace.card.replay.session import Session
from unrace.card.stressing.launches import around_one_wave, stress_launch
from unrace.card.traces import compare_runs
from unrace.model.errors import InputError, ToolError
from unrace.plumbing import fields
from unrace.plumbing.reading import read_bytes
from unrace.sources.inputs import Target


def stress(
    target: Any, /, *args: Any, runs: int | None = None, timeout_s: float = 600, **options: Any
) -> Stress:
    """Repeat a function, a launch or a whole program on a GPU, and compare the outputs bit for bit.

    `target` is a callable, followed by its arguments; a `.py` file, followed by its command line; or a
    `Launch`, a file that `check` reads, or a list of those. The work runs in a child process, which is killed
    after `timeout_s`. docs/hardware.md lists the options of each kind of target.
    """
    deadline = deadline_after(timeout_s)
    if callable(target):
        return _stress_function(target, args, checked_runs(runs, 100), deadline, **options)
    if isinstance(target, str | os.PathLike) and Path(target).suffix == ".py":
        if options:
            raise InputError(f"a program takes only runs and a time limit, not {', '.join(options)}")
        return _stress_program(
            os.fspath(target), [str(each) for each in args], checked_runs(runs, 3), deadline
        )
    if args:
        raise InputError("a file or a Launch takes its options as keywords, such as grid=(4, 128)")
    return _stress_launches(target, checked_runs(runs, 100), deadline, **options)


def _stress_function(
    function: Callable[..., Any],
    args: Sequence[Any],
    runs: int,
    deadline: float,
    *,
    vary: Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]] | None = None,
    waves: str | None = None,
    make_inputs: Callable[..., Any] | None = None,
    outputs: Sequence[int] = (),
    poison: bool = True,
    conditions: Iterable[str] | None = None,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    tile: tuple[int, int] | None = None,
    **unknown: Any,
) -> Stress:
    if unknown:
        raise InputError(f"stress has no option {next(iter(unknown))!r}; give a function's keywords in vary")
    if make_inputs and args:
        raise InputError("give the arguments or make_inputs, not both")
    if tile is not None and len(fields.integers(tile, 1)) != 2:
        raise fields.expected("rows and columns for tile", tile)
    points, scenes = _points(vary), conditions_named(conditions)
    presence.require_gpu("stress")
    from unrace.card.stressing.shipping import pack, start_host

    tolerances = {} if rtol is None and atol is None else {"rtol": rtol or 0, "atol": atol or 0}
    cargo = {
        "function": function,
        "args": args,
        "make_inputs": make_inputs,
        "points": points,
        "poison": poison,
    }
    data = pack({**cargo, "outputs": outputs, "reference": reference, "tolerances": tolerances, "tile": tile})
    child = Child(start_host, data, deadline=deadline)
    cells: list[Cell] = []
    try:
        name, sm_count = child.call("device")
        sizes = [{waves: ctas} for ctas in around_one_wave(sm_count)] if waves else [{}]
        for (position, point), size in itertools.product(enumerate(points), sizes):
            config = {key: _label(value) for key, value in {**point, **size}.items()}
            try:
                if not child.call("is_usable"):  # A kernel's fault ends its process's use of the GPU.
                    child.close()
                    child = Child(start_host, data, deadline=deadline)
                cells += [
                    replace(each, config=config)
                    for each in child.call("stress", position, size, runs, scenes)
                ]
            except ChildEnded as error:
                cells.append(Cell(config, scenes[0], failure=f"{error}; nothing further was run"))
                break
    finally:
        child.close()
    return Stress(name, tuple(cells))


def _points(vary: Any) -> list[dict[str, Any]]:
    try:
        if isinstance(vary, Mapping):
            vary = [dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]
        points = [{}] if vary is None else [dict(each) for each in vary]
    except (TypeError, ValueError):
        points = []
    if not points:
        raise fields.expected("a list of values for each keyword, or a list of dicts, for vary", vary)
    return points


def _label(value: object) -> object:
    return (
        value if value is None or isinstance(value, int | float) else getattr(value, "__name__", str(value))
    )


def _stress_program(script: str, arguments: list[str], runs: int, deadline: float) -> Stress:
    from unrace.card.cupti.trace import Tracer

    presence.require_nvidia_gpu("stress")
    read_bytes(script)
    traces = []
    for _ in range(runs):
        with Child(Tracer, deadline=deadline) as child:
            device, records = child.call("trace", script, arguments)
        traces.append(records)
    return compare_runs(device, traces)


def _stress_launches(
    target: Target | Sequence[Target],
    runs: int,
    deadline: float,
    *,
    waves: bool = False,
    conditions: Iterable[str] | None = None,
    views: Mapping[int | str, str] | None = None,
    **options: Any,
) -> Stress:
    scenes: Sequence[Condition] = conditions_named(conditions)
    shown = parse_views(views)
    presence.require_nvidia_gpu("stress")
    device, cells = "", list[Cell]()
    for launch in resolved_launches(target, options):
        with Session(launch, deadline, shown) as session:
            try:
                for cell in stress_launch(session, launch, runs, scenes, waves=waves):
                    cells.append(cell)
                    device = device or session.device().name
            except (InputError, ToolError) as error:
                cells.append(Cell({"kernel": launch.kernel, **launch.config}, scenes[0], failure=str(error)))
    return Stress(device, tuple(cells))
