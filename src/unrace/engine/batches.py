"""Checks many launches and gathers one report. A launch that fails costs the others nothing."""

from collections.abc import Callable
from dataclasses import replace

from unrace.engine.result_cache import Checker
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
    errors, several = list(inputs.errors), len(inputs.launches) > 1
    results: list[Result] = []
    done, stopped = 0, None
    try:
        started = [(launch, source, checker.submit(launch)) for launch, source in inputs.launches]
        for launch, source, future in started:
            try:
                results.append(replace(checker.wait_for(future), config=launch.config, source=source))
            except UnraceError as error:
                errors.append(_naming(launch, error) if several else error)
            done += 1
            if progress and several:
                progress(done, len(started))
    except KeyboardInterrupt as cause:
        if or_raise:
            raise
        checker.stop()
        stopped = cause
        results += [_unchecked(launch, source) for launch, source in inputs.launches[done:]]
    if or_raise and errors and not results:
        raise errors[0]
    report = Report(tuple(results), tuple(dict.fromkeys(map(str, errors))), tuple(inputs.notes))
    return as_partial(report, stopped) if stopped else report


def _unchecked(launch: Launch, source: str) -> Result:
    gap = Gap("the run ended before this launch was checked")
    return Result(launch.kernel or "", launch.arch or "", gaps=(gap,), config=launch.config, source=source)


def _naming(launch: Launch, error: UnraceError) -> UnraceError:
    labels = " ".join(f"{key}={value}" for key, value in launch.config.items())
    names = (launch.ptx_name, launch.kernel, labels)
    context = " ".join(name for name in names if name and name != "<ptx>" and name not in str(error))
    return type(error)(f"{context}: {error}") if context else error
