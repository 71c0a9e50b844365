"""Intercept Triton and Gluon launches: specialise and compile each as a real one would be, but run nothing.

Triton's own binder decides the specialisation. Wrappers such as `triton.heuristics` run unchanged. The
autotuner is replaced: it offers every configuration on every call, and never reads or writes its timings.
"""

import math
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from triton import knobs
from triton.compiler import make_backend
from triton.compiler.compiler import ASTSource, CompiledKernel
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.autotuner import Autotuner
from triton.runtime.driver import DriverConfig
from triton.runtime.jit import JITFunction, compute_cache_key, create_function_from_signature

from unrace.model.cards import Card
from unrace.model.launch import Dim3
from unrace.plumbing.patching import Patches
from unrace.sources.tensors import Buffers, unobserved
from unrace.sources.triton import arguments as triton_arguments
from unrace.sources.triton.calls import Call, Handle
from unrace.sources.triton.configs import Config, label, plain_config
from unrace.sources.triton.driver import AbsentDriver
from unrace.sources.triton.listening import Listener
from unrace.sources.triton.pipeline import Build, Pipeline, build_of
from unrace.sources.triton.selection import Selection
from unrace.sources.triton.writes import Writes

_SCHEDULE = ("num_warps", "num_stages")


@dataclass(frozen=True)
class _Specialised:
    build: Build
    signature: Mapping[str, Any]
    config: Config


class _Tuning(threading.local):
    """The configuration that an autotuner is trying in this thread, and the tensors that any has written."""

    config: Mapping[str, Any] | None = None
    written: list[Callable[[], None]] | None = None


class Interceptor:
    def __init__(self, card: Card, pipeline: Pipeline, listener: Listener, selection: Selection) -> None:
        self.card = card
        self._pipeline = pipeline
        self._listener = listener
        self._selection = selection
        self._driver = AbsentDriver(card)
        self._backend = make_backend(self._driver.get_current_target())
        self._binders: dict[int, tuple[JITFunction, Any, dict[Any, str], dict[str, _Specialised]]] = {}
        self._tuning = _Tuning()

    @contextmanager
    def installed(self, *, all_threads: bool) -> Iterator[None]:
        """Without `all_threads`, other threads go on launching for real."""
        owner = threading.get_ident()

        def route(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args, **kwargs: (
                ours if all_threads or threading.get_ident() == owner else theirs
            )(*args, **kwargs)

        with Patches() as patches:
            patches.set(JITFunction, "run", route(self._run, JITFunction.run))
            patches.set(CompiledKernel, "_init_handles", route(self._load, CompiledKernel._init_handles))
            patches.set(Autotuner, "run", route(self._tune, Autotuner.run))
            patches.set(
                DriverConfig, "active", property(route(lambda _: self._driver, DriverConfig.active.fget))
            )
            if self.card.is_amd:  # Triton's version imports torch, which need not be installed.
                patches.set(type(self._backend), "is_within_2gb", staticmethod(_is_within_2gb))
            yield

    def _tune(self, tuner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
        tuner.nargs = named = dict(zip(tuner.arg_names, args, strict=False))
        configs = (
            tuner.prune_configs(kwargs) if self._selection.prune and len(tuner.configs) > 1 else tuner.configs
        )
        selected = self._selection.wants(tuner.base_fn.__name__)
        outcomes, failure, seen = [], None, []
        with self._writing_at_the_end():
            for config in configs:
                given = config.all_kwargs()
                for tried in self._selection.variations(given) if selected else (given,):
                    if (tried, config.pre_hook) in seen:
                        continue
                    seen.append((tried, config.pre_hook))
                    if config.pre_hook:
                        config.pre_hook({**named, **kwargs, **tried})
                    try:
                        outcomes.append((config, self._try(tuner, tried, args, kwargs)))
                    except CompilationError as error:
                        if tried == given and not isinstance(error, CompileTimeAssertionFailure):
                            raise
                        failure = error
                        self._skip(tuner.base_fn.__name__, tried, error)
                if outcomes and not selected:
                    break
        if not outcomes and failure:
            raise failure
        tuner.nargs = None
        tuner.best_config, handle = outcomes[0]
        return handle

    def _skip(self, kernel: str, config: Mapping[str, Any], error: Exception) -> None:
        is_assertion = isinstance(error, CompileTimeAssertionFailure)
        reason = "a static assertion fails" if is_assertion else "Triton cannot compile it"
        self._listener.skipped(kernel, label(config), reason)

    def _try(self, tuner: Autotuner, config: Mapping[str, Any], args: Sequence[Any], kwargs: Any) -> Any:
        self._tuning.config = config
        try:
            return tuner.fn.run(*args, **kwargs, **config)
        finally:
            self._tuning.config = None

    @contextmanager
    def _writing_at_the_end(self) -> Iterator[None]:
        """Only one configuration really runs, so each must see the tensors as they were before the call."""
        if self._tuning.written is not None:
            yield
            return
        written: list[Callable[[], None]] = []
        self._tuning.written = written
        try:
            yield
        finally:
            self._tuning.written = None
            for report in written:
                report()

    def _run(self, kernel: JITFunction, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Handle:
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        specialised, bound = self._specialise(kernel, args, kwargs)
        if not warmup:
            with self._writing_at_the_end():
                self._launch(kernel, specialised, bound, grid, self._tuning.config)
                if self._tuning.config is None and self._selection.wants(kernel.__name__):
                    self._launch_variations(kernel, specialised.config, bound, grid, kwargs)
        return self._handle(kernel, specialised)

    def _load(self, compiled: CompiledKernel) -> None:
        """What `triton.compile` returned is about to be launched."""
        if compiled._run is None:
            config = {name: getattr(compiled.metadata, name) for name in _SCHEDULE}
            handle = self._handle(
                compiled.src.fn, _Specialised(build_of(compiled), compiled.src.signature, config)
            )
            compiled._run, compiled.n_regs, compiled.n_spills = handle.run, handle.n_regs, handle.n_spills

    def _handle(self, kernel: JITFunction, specialised: _Specialised) -> Handle:
        def relaunch(grid: Any, values: Sequence[Any]) -> None:
            with self._writing_at_the_end():
                self._launch(
                    kernel, specialised, dict(zip(specialised.signature, values, strict=True)), grid, None
                )

        return Handle(specialised.build, self.card, relaunch)

    def _launch_variations(
        self,
        kernel: JITFunction,
        config: Config,
        bound: Mapping[str, Any],
        grid: Any,
        kwargs: Mapping[str, Any],
    ) -> None:
        _, *others = self._selection.variations({name: config[name] for name in _SCHEDULE})
        for other in others:
            try:
                specialised, _ = self._specialise(kernel, (), {**kwargs, **bound, **other})
            except CompilationError as error:
                self._skip(kernel.__name__, other, error)
            else:
                self._launch(kernel, specialised, bound, grid, specialised.config)

    def _specialise(
        self, kernel: JITFunction, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[_Specialised, dict[str, Any]]:
        if id(kernel) not in self._binders:
            binder = create_function_from_signature(kernel.signature, kernel.params, self._backend)
            self._binders[id(kernel)] = (kernel, binder, {}, {})
        _, binder, keys, known = self._binders[id(kernel)]
        kwargs = {**kwargs, **_implied_options(kernel, kwargs)}
        with unobserved():
            bound, specialisation, extra = binder(*args, **kwargs)
        key = compute_cache_key(keys, specialisation, extra)
        if key not in known:
            options, signature, constants, attributes = kernel._pack_args(
                self._backend, kwargs, bound, specialisation, extra
            )
            source = (GluonASTSource if kernel.is_gluon() else ASTSource)(
                kernel, signature, constants, attributes
            )
            config = {param.name: bound[param.name] for param in kernel.params if param.is_constexpr}
            config |= {name: getattr(options, name) for name in (*_SCHEDULE, "num_ctas")}
            build = self._pipeline.build(source, self._backend, options)
            known[key] = _Specialised(build, signature, plain_config(config))
        return known[key], bound

    def _launch(
        self,
        kernel: JITFunction,
        specialised: _Specialised,
        bound: Mapping[str, Any],
        grid: Any,
        candidate: Mapping[str, Any] | None,
    ) -> None:
        programs = _dimensions(grid(bound) if callable(grid) else grid)
        if math.prod(programs) <= 0:  # Triton launches nothing.
            self._listener.emptied(kernel.__name__)
            return
        values = list(bound.values())
        if self._selection.wants(kernel.__name__):
            with unobserved():
                buffers = Buffers(self._listener.is_known)
                arguments = triton_arguments.record(specialised.signature, values, buffers)
            config = label(specialised.config if candidate is None else candidate)
            source = kernel.fn.__code__.co_filename
            build = specialised.build
            is_candidate = candidate is not None
            self._listener.called(
                Call(kernel.__name__, source, self.card, build, programs, arguments, config, is_candidate)
            )
        tensors = triton_arguments.tensors(specialised.signature, values)
        writes = specialised.build.writes or Writes(tuple(range(len(tensors))), indirect=True)
        assert self._tuning.written is not None
        self._tuning.written.append(
            lambda: self._listener.wrote(
                kernel.__name__, [tensors[i] for i in writes.tensors], indirect=writes.indirect
            )
        )


def _implied_options(kernel: JITFunction, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """What `JITFunction.run` adds to every launch."""
    implied = {"debug": kwargs.get("debug", kernel.debug) or knobs.runtime.debug}
    for name in ("instrumentation_mode", "fpsan_homomorphic_casts"):
        if hasattr(knobs.compilation, name):
            implied[name] = getattr(knobs.compilation, name)
    return implied


def _dimensions(grid: Any) -> Dim3:
    if not 1 <= len(grid) <= 3:
        raise ValueError(f"a grid has one to three dimensions, not {grid!r}")
    x, y, z = (*map(operator.index, grid), 1, 1)[:3]
    return x, y, z


def _is_within_2gb(tensor: Any) -> bool:
    if hasattr(tensor, "ptr_range"):
        return tensor.ptr_range() < 2**31
    return hasattr(tensor, "untyped_storage") and tensor.untyped_storage().size() < 2**31
