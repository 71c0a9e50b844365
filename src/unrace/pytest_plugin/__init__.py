"""`pytest --unrace`. `_unrace_pytest` declares the options, and imports this package only if it is on."""

import os
from contextlib import ExitStack
from typing import Any

import pytest

from unrace.model.errors import UnraceError
from unrace.programs.planning import plans
from unrace.programs.policy import settings as project
from unrace.programs.policy.acceptance import Policy
from unrace.programs.watching import Watcher
from unrace.pytest_plugin.architectures import ARCH_VARIABLE, EachArchitecture
from unrace.pytest_plugin.outcomes import Outcomes
from unrace.pytest_plugin.summary import Summary
from unrace.sources.triton.selection import parse_variations


def start(config: pytest.Config, options: Any) -> object:
    """Begin to watch launches, and return the plugin for this session."""
    try:
        settings = project.load(config.rootpath).overridden(
            arch=os.environ.get(ARCH_VARIABLE) or options.unrace_arch,
            kernels=options.unrace_kernel,
            exclude=options.unrace_exclude,
            vary=parse_variations(options.unrace_vary) if options.unrace_vary else None,
            execute_seconds=options.unrace_execute_seconds,
            trust_reads=options.unrace_trust_reads or None,
            strict=options.unrace_strict or None,
            jobs=1 if "PYTEST_XDIST_WORKER" in os.environ else None,
        )
        policy = Policy() if options.unrace_write_baseline else Policy.load(options.unrace_baseline, settings)
        targets, notes = plans(settings)
        watcher, installed = Watcher(targets[0], settings), ExitStack()
        installed.enter_context(watcher.installed())
    except UnraceError as error:
        raise pytest.UsageError(f"unrace: {error}") from None
    config.add_cleanup(installed.close)
    summary = Summary(config, watcher, policy, settings.strict, notes)
    if len(targets) > 1:
        return EachArchitecture(settings.arch, summary)
    config.pluginmanager.register(summary, "unrace-summary")
    return Outcomes(watcher, policy, settings.strict, excuses_hazards=bool(options.unrace_write_baseline))
