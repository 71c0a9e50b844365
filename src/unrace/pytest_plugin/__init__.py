"""`pytest --unrace`. `_unrace_pytest` declares the options, and imports this package only if it is on."""

import os
from contextlib import ExitStack
from typing import Any

import pytest

from unrace.model.errors import UnraceError
from unrace.plumbing.interrupts import interruptible
from unrace.plumbing.overwrites import protecting
from unrace.programs.planning import plans
from unrace.programs.policy import settings as project
from unrace.programs.policy.acceptance import Policy
from unrace.programs.watching import Watcher
from unrace.pytest_plugin.architectures import ARCH_VARIABLE, EachArchitecture, OwnFiles
from unrace.pytest_plugin.outcomes import Outcomes
from unrace.pytest_plugin.summary import PART_VARIABLE, Summary
from unrace.sources.triton.selection import parse_variations


def start(config: pytest.Config, options: Any) -> object:
    """Begin to watch launches, and return the plugin for this session."""
    is_worker, is_part = "PYTEST_XDIST_WORKER" in os.environ, PART_VARIABLE in os.environ
    installed, folder = ExitStack(), config.invocation_params.dir
    config.add_cleanup(installed.close)
    names = (options.unrace_output, options.unrace_write_baseline, options.unrace_save)
    output, record_to, save = (folder / name if name else None for name in names)
    try:
        installed.enter_context(protecting(output, record_to))
        settings = _settings(config, options, is_worker)
        policy = Policy.load(options.unrace_baseline, settings, record_to)
        targets, notes = plans(settings, prune=not options.unrace_no_prune, cache=not options.unrace_no_cache)
        watcher = Watcher(targets[0], settings, save)
        installed.enter_context(watcher.installed())
        # The process that started the others keeps the time.
        installed.enter_context(interruptible(None if is_worker or is_part else settings.time_budget))
    except UnraceError as error:
        raise pytest.UsageError(f"unrace: {error}") from None
    summary = Summary(config, watcher, policy, output, notes)
    if len(targets) > 1:
        return EachArchitecture(settings.arch, summary)
    if is_part:
        config.pluginmanager.register(OwnFiles(), "unrace-files")
    config.pluginmanager.register(summary, "unrace-summary")
    return Outcomes(watcher, policy)


def _settings(config: pytest.Config, options: Any, is_worker: bool) -> project.Settings:
    return project.load(config.rootpath).overridden(
        arch=os.environ.get(ARCH_VARIABLE) or options.unrace_arch,
        kernels=options.unrace_kernel,
        exclude=options.unrace_exclude,
        vary=parse_variations(options.unrace_vary) if options.unrace_vary else None,
        ptx_only=options.unrace_ptx_only or None,
        trust_reads=options.unrace_trust_reads or None,
        execute_seconds=options.unrace_execute_seconds,
        global_memory=options.unrace_global_memory,
        time_budget=options.unrace_time_budget,
        strict=options.unrace_strict or None,
        jobs=1 if is_worker else options.unrace_jobs,
    )
