"""Checks many launches and gathers one report. A launch that fails costs the others nothing."""

from collections.abc import Callable
from dataclasses import replace

from unrace.engine.result_cache import Checker
from unrace.model.errors import UnraceError
from unrace.model.launch import Launch
from unrace.model.results import Report
from unrace.sources.inputs import Inputs

Progress = Callable[[int, int], None]


def check_all(
    inputs: Inputs, checker: Checker, progress: Progress | None = None, *, or_raise: bool = False
) -> Report:
    """Whatever fails is listed in the report; with `or_raise`, it is raised if nothing else was checked."""
    results, errors, several = [], list(inputs.errors), len(inputs.launches) > 1
    started = [(launch, source, checker.submit(launch)) for launch, source in inputs.launches]
    for done, (launch, source, future) in enumerate(started, 1):
        try:
            results.append(replace(checker.wait_for(future), config=launch.config, source=source))
        except UnraceError as error:
            errors.append(_naming(launch, error) if several else error)
        if progress and several:
            progress(done, len(started))
    if or_raise and errors and not results:
        raise errors[0]
    return Report(tuple(results), tuple(dict.fromkeys(map(str, errors))), tuple(inputs.notes))


def _naming(launch: Launch, error: UnraceError) -> UnraceError:
    labels = " ".join(f"{key}={value}" for key, value in launch.config.items())
    names = (launch.ptx_name, launch.kernel, labels)
    context = " ".join(name for name in names if name and name != "<ptx>" and name not in str(error))
    return type(error)(f"{context}: {error}") if context else error
