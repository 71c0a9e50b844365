"""Keeps Triton's autotuner from timing, or choosing, a configuration with a hazard.

One that could not be decided is kept only if none was proved clean.
"""

import dataclasses
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial, wraps
from typing import Any

from unrace.engine.result_cache import Checker
from unrace.model.errors import InputError, UnraceError
from unrace.model.launch import Launch
from unrace.model.results import Gap, Report, Result
from unrace.plumbing.patching import Patches
from unrace.programs.planning import result_cache
from unrace.programs.policy import settings as project
from unrace.programs.policy.acceptance import Policy
from unrace.sources.triton.compile import compile_call
from unrace.sources.triton.configs import describe
from unrace.sources.triton.selection import Selection

_log = logging.getLogger("unrace.guard")
_VETTED = "_unrace_vetted"


def guard_one(kernel: Any) -> None:
    from triton.runtime.autotuner import Autotuner

    tuner = kernel
    while tuner is not None and not isinstance(tuner, Autotuner):
        tuner = getattr(tuner, "fn", None)
    if tuner is None:
        raise InputError(f"{kernel!r} is not autotuned: put @unrace.guard above @triton.autotune")
    keeper = Guard()
    tuner.run = partial(keeper.running(lambda *args, **meta: type(tuner).run(*args, **meta)), tuner)
    tuner.prune_configs = partial(keeper.pruning(type(tuner).prune_configs), tuner)


@cache
def guard_all() -> Patches:
    return Guard().install(Patches())


class Guard:
    def __init__(self) -> None:
        self._settings = project.load()
        self._selection = Selection(self._settings.kernels, self._settings.exclude)
        self._policy = Policy.load(None, self._settings.overridden(strict=False))
        self._cache = result_cache(self._settings)

    def install(self, patches: Patches) -> Patches:
        from triton.runtime.autotuner import Autotuner

        patches.set(Autotuner, "run", self.running(Autotuner.run))
        patches.set(Autotuner, "prune_configs", self.pruning(Autotuner.prune_configs))
        return patches

    def pruning(self, prune: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(prune)
        def guarded(tuner: Any, meta: Mapping[str, Any]) -> list[Any]:
            return self._require_safe(tuner, prune(tuner, meta), tuple(tuner.nargs.values()), meta)

        return guarded

    def running(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """A winner is reused for calls that it was not tuned on, so each new kind of call checks it again."""

        @wraps(run)
        def guarded(tuner: Any, /, *args: Any, **meta: Any) -> Any:
            vetted = vars(tuner).setdefault(_VETTED, set())
            kind = (tuple(map(_kind, args)), tuple((name, _kind(value)) for name, value in meta.items()))
            key = _tuning_key(tuner, args, meta)
            if len(tuner.configs) == 1:
                if (kind, key) not in vetted:
                    self._require_safe(tuner, tuner.configs, args, meta)
            elif (
                key in tuner.cache
                and (kind, key) not in vetted
                and not self._is_clean(tuner, tuner.cache[key], args, meta)
            ):
                del tuner.cache[key]
                vetted.clear()
            handle = run(tuner, *args, **meta)
            vetted.add((kind, key))
            return handle

        return guarded

    def _require_safe(
        self, tuner: Any, configs: Sequence[Any], args: Sequence[Any], meta: Mapping[str, Any]
    ) -> list[Any]:
        safe, reasons = self._sift(tuner, configs, args, meta)
        if not safe:
            raise UnraceError(
                "\n  ".join([f"no configuration of {_name(tuner)} is free of hazards:", *reasons])
            )
        return safe

    def _is_clean(self, tuner: Any, winner: Any, args: Sequence[Any], meta: Mapping[str, Any]) -> bool:
        if not self._selection.wants(_name(tuner)):
            return True
        try:
            return self._check(tuner, [winner], args, meta).verdict == "clean"
        except UnraceError:
            return False

    def _sift(
        self, tuner: Any, configs: Sequence[Any], args: Sequence[Any], meta: Mapping[str, Any]
    ) -> tuple[list[Any], list[str]]:
        """The configurations to time, and why each hazardous one is dropped."""
        from unrace.sources.triton.configs import label

        if not self._selection.wants(_name(tuner)):
            return list(configs), []
        try:
            results = self._check(tuner, configs, args, meta)
        except UnraceError as error:  # If the call is wrong, Triton will say so itself.
            _log.warning("unrace could not check %s: %s", _name(tuner), error)
            return list(configs), []
        clean = [result.config for result in results if result.verdict == "clean"]
        hazards = [result for result in results if result.errors]
        reasons = [f"{describe(result.kernel, result.config)}: {_reason(result)}" for result in hazards]
        for reason in reasons:
            _log.warning("unrace dropped %s", reason)
        for result in results:
            if result.verdict == "incomplete":
                name, fate = describe(result.kernel, result.config), "dropped" if clean else "kept"
                _log.warning(
                    "unrace %s %s, of which it could not check all: %s", fate, name, result.gaps[0].reason
                )
        dropped = [result.config for result in hazards]
        labelled = [(config, label(config.all_kwargs())) for config in configs]
        return [
            config for config, name in labelled if (name in clean if clean else name not in dropped)
        ], reasons

    def _check(
        self, tuner: Any, configs: Sequence[Any], args: Sequence[Any], meta: Mapping[str, Any]
    ) -> Report:
        from triton.runtime.autotuner import Autotuner

        from unrace.sources.triton.driver import active_card

        candidates = Autotuner(tuner.fn, tuner.arg_names, list(configs), [], None, None)
        given = {name: value for name, value in meta.items() if name not in ("grid", "warmup")}
        compiled = compile_call(
            candidates, meta.get("grid"), args, given, active_card(), cache=self._cache, prune=False
        )
        checker = Checker(self._cache, global_memory=self._settings.global_memory)

        def checked(launch: Launch) -> Result:
            try:
                return dataclasses.replace(checker.check(launch), source=compiled.source)
            except UnraceError as error:
                return Result(_name(tuner), gaps=(Gap(str(error)),), config=launch.config)

        return self._policy.apply(Report(tuple(map(checked, compiled.launches))))


def _name(tuner: Any) -> str:
    return tuner.base_fn.__name__


def _reason(result: Result) -> str:
    finding = result.errors[0]
    places = ", ".join(f"{access.file}:{access.line}" for access in finding.accesses)
    return f"[{finding.code}] {finding.message}" + (f" ({places})" if places else "")


def _tuning_key(tuner: Any, args: Sequence[Any], meta: Mapping[str, Any]) -> Hashable:
    """The key under which Triton keeps the winner."""
    named = dict(zip(tuner.arg_names, args, strict=False))
    named |= {name: value for name, value in meta.items() if name in tuner.arg_names}
    types = (str(value.dtype) for value in named.values() if hasattr(value, "dtype"))
    return (*(named[name] for name in tuner.keys if name in named), *types)


def _kind(value: Any) -> Hashable:
    """Integers of like size and alignment are one kind, so that a training run pays for few checks."""
    if type(value) is int:
        return value.bit_length(), value % 16 == 0
    if isinstance(value, tuple):
        return tuple(map(_kind, value))
    if hasattr(value, "data_ptr"):
        return value.data_ptr() % 16 == 0
    return value if value is None or isinstance(value, bool | str) else type(value).__name__
