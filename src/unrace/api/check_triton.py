"""Checking one call of a Triton or Gluon kernel."""

import dataclasses
from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Any, get_args

from unrace.api.check import GlobalMemory
from unrace.api.result_cache import Checker, outcome
from unrace.model.cards import DEFAULT_ARCH, cards_for
from unrace.model.errors import InputError
from unrace.model.results import Report
from unrace.plumbing import fields
from unrace.plumbing.cache import Cache, default_folder
from unrace.programs.policy.acceptance import Policy
from unrace.sources.triton.compile import compile_call


def check_triton(
    kernel: Any,
    grid: Any = None,
    /,
    *args: Any,
    arch: str | Iterable[str] = DEFAULT_ARCH,
    global_memory: GlobalMemory = "auto",
    executor: Executor | None = None,
    **meta: Any,
) -> Report:
    """One result for each configuration of `kernel[grid](*args, **meta)` on each `arch`."""
    grid = meta.pop("grid", None) if grid is None else grid
    if not hasattr(kernel, "run"):
        raise fields.expected("a path, a Launch, or a Triton or Gluon kernel", kernel)
    if grid is None:
        raise InputError("a kernel needs its grid: check(kernel, grid, *args, arch=..., **meta)")
    if global_memory not in get_args(GlobalMemory):
        raise fields.expected("auto, full or off for global_memory", global_memory)
    cache = Cache(default_folder())
    checker = Checker(cache, executor, global_memory)
    compilations = [compile_call(kernel, grid, args, meta, card, cache=cache) for card in cards_for(arch)]
    started = [
        (launch, compilation.source, checker.submit(launch))
        for compilation in compilations
        for launch in compilation.launches
    ]
    while checker.step():
        pass
    results = (
        dataclasses.replace(outcome(future), config=launch.config, source=source)
        for launch, source, future in started
    )
    notes = (f"an autotuner would drop {reason}" for each in compilations for reason in each.skipped)
    return Policy().apply(Report(tuple(results), notes=tuple(notes)))
