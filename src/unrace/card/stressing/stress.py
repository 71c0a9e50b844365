"""Showing faults on a GPU: `stress` repeats and compares, `confirm` forces a reported race to happen."""

import itertools
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from unrace.api.fix import Target, launches_of
from unrace.card import presence
from unrace.card.forcing.confirming import Confirmer
from unrace.card.forcing.saved_plans import load_reproducers, save_reproducers
from unrace.card.outcomes import Cell, Condition, Confirmation, Confirmations, Stress, conditions_named
from unrace.card.replay.isolation import Child, ChildEnded
from unrace.card.replay.repeater import View, parse_view
from unrace.card.replay.safety import require_bounded
from unrace.card.replay.session import Session
from unrace.card.stressing.launches import around_one_wave, stress_launch
from unrace.card.traces import compare_runs
from unrace.engine import judge
from unrace.isa.ptx.geometry import resolve
from unrace.model.errors import InputError, ToolError
from unrace.model.launch import Launch
from unrace.model.results import Report, Result
from unrace.plumbing import fields
from unrace.plumbing.reading import PathLike, read_bytes
from unrace.repair.listing import Listing
from unrace.repair.search import faults_of

MAX_RUNS = 1_000_000
MAX_TIMEOUT_S = 86_400


def stress(
    target: Any, /, *args: Any, runs: int | None = None, timeout_s: float = 600, **options: Any
) -> Stress:
    """Repeat a function, a launch or a whole program on a GPU, and compare the outputs bit for bit.

    `target` is a callable, followed by its arguments; a `.py` file, followed by its command line; or a
    `Launch`, a file that `check` reads, or a list of those. The work runs in a child process, which is killed
    after `timeout_s`. docs/hardware.md lists the options of each kind of target.
    """
    deadline = _deadline(timeout_s)
    if callable(target):
        return _stress_function(target, args, _runs(runs, 100), deadline, **options)
    if isinstance(target, str | os.PathLike) and Path(target).suffix == ".py":
        if options:
            raise InputError(f"a program takes only runs and a time limit, not {', '.join(options)}")
        return _stress_program(os.fspath(target), [str(each) for each in args], _runs(runs, 3), deadline)
    if args:
        raise InputError("a file or a Launch takes its options as keywords, such as grid=(4, 128)")
    return _stress_launches(target, _runs(runs, 100), deadline, **options)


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
    shown = _views(views)
    presence.require_nvidia_gpu("stress")
    device, cells = "", list[Cell]()
    for launch in _launches(target, options):
        with Session(launch, deadline, shown) as session:
            try:
                for cell in stress_launch(session, launch, runs, scenes, waves=waves):
                    cells.append(cell)
                    device = device or session.device().name
            except (InputError, ToolError) as error:
                cells.append(Cell({"kernel": launch.kernel, **launch.config}, scenes[0], failure=str(error)))
    return Stress(device, tuple(cells))


def stress_fixture() -> Callable[..., Stress]:
    """`stress` for a test: it skips if there is no GPU, and fails unless the outputs are stable."""
    import pytest

    from unrace.report.gpu_text import render_stress

    if not presence.has_gpu():
        pytest.skip("unrace_stress needs a GPU")

    def stressing(target: Any, /, *args: Any, **options: Any) -> Stress:
        outcome = stress(target, *args, **options)
        if not outcome.stable:
            pytest.fail(render_stress(outcome), pytrace=False)
        return outcome

    return stressing


def confirm(
    target: Target | Sequence[Target],
    /,
    *,
    runs: int = 200,
    replay: bool = False,
    save: PathLike | None = None,
    strict: bool = False,
    views: Mapping[int | str, str] | None = None,
    timeout_s: float = 600,
    **options: Any,
) -> Confirmations:
    """Check a launch, then force each error (with `strict`, each warning too) to happen on a GPU.

    `target` and `options` are as for `check`. `save` names a file for the plans that worked; with `replay`,
    `target` is such a file. A launch that is refused, or that cannot run, is listed in `report.failures`.
    """
    deadline, runs, shown = _deadline(timeout_s), _runs(runs, 200), _views(views)
    presence.require_nvidia_gpu("confirm")
    if replay and (options or not isinstance(target, str | os.PathLike)):
        raise InputError("replaying takes one file that `--save` wrote, and no launch options")
    saved = load_reproducers(target) if replay else []  # type: ignore[arg-type]
    device, results, failures, confirmations = "", list[Result](), list[str](), list[Confirmation]()
    for position, launch in enumerate(
        _launches([each.launch for each in saved] if replay else target, options)
    ):
        result = replace(judge(launch), config=launch.config, source=launch.ptx_name)
        results.append(result)
        findings, plan = faults_of(result, strict=strict or replay), None
        if replay:
            wanted = saved[position].code, saved[position].ptx_lines
            findings = tuple(
                each for each in findings if (each.code, tuple(a.ptx_line for a in each.accesses)) == wanted
            )
            plan = saved[position].plan
            failures += [f"the check of {launch.kernel} no longer reports the saved {wanted[0]}"] * (
                not findings
            )
        if not findings:
            continue
        with Session(launch, deadline, shown) as session:
            try:
                require_bounded(launch, Listing(launch.ptx, launch.kernel, launch.ptx_name))
                device = session.device().name
                confirmer = Confirmer(session, launch, result, runs, strict=findings[-1].severity != "error")
                confirmations.extend(confirmer.confirm(finding, plan) for finding in findings)
            except (InputError, ToolError) as error:
                failures.append(str(error))
    if save and (reproduced := [each for each in confirmations if each.reproduced]):
        save_reproducers(reproduced, save)
    return Confirmations(device, Report(tuple(results), tuple(failures)), tuple(confirmations))


def _launches(target: Target | Sequence[Target], options: Mapping[str, Any]) -> list[Launch]:
    return [resolve(launch) for launch in launches_of(target, options)]


def _views(views: Mapping[int | str, str] | None) -> dict[str, View]:
    return {str(key): parse_view(fields.string(text)) for key, text in (views or {}).items()}


def _runs(runs: int | None, default: int) -> int:
    if runs is not None and not (isinstance(runs, int) and 2 <= runs <= MAX_RUNS):
        raise fields.expected(f"from 2 to {MAX_RUNS} runs", runs)
    return runs or default


def _deadline(timeout_s: float) -> float:
    if not (
        isinstance(timeout_s, int | float) and math.isfinite(timeout_s) and 0 < timeout_s <= MAX_TIMEOUT_S
    ):
        raise fields.expected(f"a time limit above 0 and up to {MAX_TIMEOUT_S} seconds", timeout_s)
    return time.monotonic() + timeout_s
