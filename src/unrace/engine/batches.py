"""Checks many launches and gathers one report. A launch that fails costs the others nothing."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace

from unrace.engine.result_cache import Checker, outcome
from unrace.model.errors import UnraceError
from unrace.model.launch import Launch
from unrace.model.results import Gap, Report, Result
from unrace.plumbing.interrupts import as_partial
from unrace.sources.inputs import Inputs

Progress = Callable[[int, int], None]


def check_all(
    inputs: Inputs, checker: Checker, progress: Progress | None = None, *, or_raise: bool = False
) -> Report:
    """Whatever fails is listed in the report, and an interruption makes it partial.

    With `or_raise` an interruption is raised, and so is a failure if nothing else was checked.
    """
    futures, stopped = [checker.submit(launch) for launch, _ in inputs.launches], None
    try:
        for done, future in enumerate(futures, 1):
            with suppress(UnraceError):
                checker.wait_for(future)
            if progress and len(futures) > 1:
                progress(done, len(futures))
    except KeyboardInterrupt as cause:
        if or_raise:
            raise
        checker.stop()
        stopped = cause
    results, errors = [], list(inputs.errors)
    for (launch, source), future in zip(inputs.launches, futures, strict=True):
        try:
            results.append(replace(_so_far(launch, future), config=launch.config, source=source))
        except UnraceError as error:
            errors.append(_naming(launch, error) if len(futures) > 1 else error)
    if or_raise and errors and not results:
        raise errors[0]
    report = Report(tuple(results), tuple(dict.fromkeys(map(str, errors))), tuple(inputs.notes))
    return as_partial(report, stopped) if stopped else report


def _so_far(launch: Launch, future: Future[Result]) -> Result:
    if future.done() and not future.cancelled():
        return outcome(future)
    gap = Gap("the run ended before this launch was checked")
    return Result(launch.kernel or "", launch.arch or "", gaps=(gap,))


def _naming(launch: Launch, error: UnraceError) -> UnraceError:
    labels = " ".join(f"{key}={value}" for key, value in launch.config.items())
    names = (launch.ptx_name, launch.kernel, labels)
    context = " ".join(name for name in names if name and name != "<ptx>" and name not in str(error))
    return type(error)(f"{context}: {error}") if context else error
