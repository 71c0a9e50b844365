"""Stands in for Triton's autotuner: each call checks every configuration, and runs the first that fits.

Nothing is timed, so no tuner's cache is written. A subclass with a `run` of its own is let run up to its
first timing, and is abandoned there, before it has anything to keep.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner

from unrace.plumbing.patching import Patches
from unrace.sources.triton.configs import label
from unrace.sources.triton.listening import Listener
from unrace.sources.triton.selection import Selection

Route = Callable[[Callable[..., Any], Callable[..., Any]], Callable[..., Any]]


class _WouldTime(BaseException):
    """Carries the arguments of the call that was about to be timed."""


class _Trying(threading.local):
    """`config` is the one that an autotuner has picked. `owed` checks a subclass's other configurations."""

    config: Mapping[str, Any] | None = None
    only_checks = False
    owed: Callable[[], object] | None = None


class Tuning:
    def __init__(self, listener: Listener, selection: Selection) -> None:
        self._listener, self._selection = listener, selection
        self.trying = _Trying()

    def install(self, patches: Patches, route: Route) -> None:
        def adopt(subclass: Any, **_: Any) -> None:
            if own := vars(subclass).get("run"):
                patches.set(
                    subclass, "run", route(lambda *args, **kwargs: self._run_own(own, *args, **kwargs), own)
                )
            for inner in subclass.__subclasses__():
                adopt(inner)

        patches.set(Autotuner, "run", route(self._tune, Autotuner.run))
        patches.set(Autotuner, "_bench", route(self._bench, Autotuner._bench))
        patches.set(Autotuner, "__init_subclass__", classmethod(adopt))
        for subclass in Autotuner.__subclasses__():
            adopt(subclass)

    def settle(self) -> None:
        """A kernel is about to be launched. If a subclass chose it from its cache, check the others first."""
        if owed := self.trying.owed:
            self.trying.owed = None
            owed()

    def skip(self, kernel: str, config: Mapping[str, Any], error: Exception) -> None:
        is_assertion = isinstance(error, CompileTimeAssertionFailure)
        reason = "a static assertion fails" if is_assertion else "Triton cannot compile it"
        self._listener.skipped(kernel, label(config), reason)

    def _run_own(self, own: Callable[..., Any], tuner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
        try:
            with self._while(owed=lambda: self._check_all(tuner, args, kwargs)):
                return own(tuner, *args, **kwargs)
        except _WouldTime as call:
            return self._tune(tuner, *call.args[0], **call.args[1])

    def _bench(self, tuner: Autotuner, /, *args: Any, config: Any, **kwargs: Any) -> list[float]:
        if self.trying.owed:
            raise _WouldTime(args, kwargs)
        with self._while(only_checks=True):
            self._try(tuner, config, config.all_kwargs(), args, kwargs)
        return [self._listener.timing()] * 3

    def _tune(self, tuner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
        self.trying.owed = None
        outcomes = self._check_all(tuner, args, kwargs)
        tuner.nargs = None
        tuner.best_config, _, handle = outcomes[0]
        if not self._listener.executes or kwargs.get("warmup"):
            return handle
        fitting = (each for each in outcomes if each[2].fits())
        tuner.best_config, tried, _ = next(fitting, outcomes[0])
        return self._try(tuner, tuner.best_config, tried, args, kwargs)

    def _check_all(self, tuner: Autotuner, args: Sequence[Any], kwargs: Any) -> list[tuple[Any, Any, Any]]:
        """Each configuration that compiles, with its values and its handle."""
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        prunes = self._selection.prune and len(tuner.configs) > 1
        selected = self._selection.wants(name := tuner.base_fn.__name__)
        outcomes, failure, seen = [], None, []
        for config in tuner.prune_configs(kwargs) if prunes else tuner.configs:
            given = config.all_kwargs()
            for tried in self._selection.variations(given) if selected else (given,):
                if (tried, config.pre_hook) in seen:
                    continue
                seen.append((tried, config.pre_hook))
                try:
                    with self._while(only_checks=True):
                        outcomes.append((config, tried, self._try(tuner, config, tried, args, kwargs)))
                except CompilationError as error:
                    if tried == given and not isinstance(error, CompileTimeAssertionFailure):
                        raise
                    self.skip(name, tried, failure := error)
            if outcomes and not selected and outcomes[-1][2].fits():
                break
        if not outcomes and failure:
            raise failure
        return outcomes

    def _try(self, tuner: Autotuner, config: Any, tried: Any, args: Sequence[Any], kwargs: Any) -> Any:
        if config.pre_hook:
            config.pre_hook({**dict(zip(tuner.arg_names, args, strict=False)), **kwargs, **tried})
        with self._while(config=tried):
            return tuner.fn.run(*args, **kwargs, **tried)

    @contextmanager
    def _while(self, **state: Any) -> Iterator[None]:
        outer = {name: getattr(self.trying, name) for name in state}
        vars(self.trying).update(state)
        try:
            yield
        finally:
            vars(self.trying).update(outer)
