"""Intercept Triton and Gluon launches: specialise and compile each as a real one would be, as far as PTX.

Triton's own binder decides the specialisation. Wrappers such as `triton.heuristics` run unchanged.
"""

import math
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from triton import knobs, testing
from triton.compiler import make_backend
from triton.compiler.compiler import ASTSource, CompiledKernel
from triton.compiler.errors import CompilationError
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.driver import DriverConfig
from triton.runtime.jit import JITFunction, compute_cache_key, create_function_from_signature

from unrace.model.cards import Card
from unrace.model.launch import Dim3
from unrace.plumbing.patching import Patches
from unrace.sources.tensors import unobserved
from unrace.sources.triton.calls import Call, Handle, bind
from unrace.sources.triton.configs import Config, label, plain_config
from unrace.sources.triton.driver import AbsentDriver
from unrace.sources.triton.listening import Listener
from unrace.sources.triton.pipeline import Build, Pipeline, build_of
from unrace.sources.triton.selection import Selection
from unrace.sources.triton.tuning import Tuning

_SCHEDULE = ("num_warps", "num_stages")


@dataclass(frozen=True)
class _Specialised:
    kernel: str
    source: str
    build: Build
    signature: Mapping[str, Any]
    config: Config


class Interceptor:
    def __init__(self, card: Card, pipeline: Pipeline, listener: Listener, selection: Selection) -> None:
        self.card = card
        self._pipeline = pipeline
        self._listener = listener
        self._selection = selection
        self._driver = AbsentDriver(card, listener)
        self._backend = make_backend(self._driver.get_current_target())
        self._binders: dict[int, tuple[JITFunction, Any, dict[Any, str], dict[str, _Specialised]]] = {}
        self._tuning = Tuning(listener, selection)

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
            self._tuning.install(patches, route)
            for name in ("do_bench", "do_bench_cudagraph"):
                patches.set(testing, name, route(self._driver.pretend_to_time, getattr(testing, name)))
            patches.set(
                DriverConfig, "active", property(route(lambda _: self._driver, DriverConfig.active.fget))
            )
            if self.card.is_amd:  # Triton's version imports torch, which need not be installed.
                patches.set(type(self._backend), "is_within_2gb", staticmethod(_is_within_2gb))
            yield

    def _run(self, kernel: JITFunction, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Handle:
        self._tuning.settle()
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        specialised, bound = self._specialise(kernel, args, kwargs)
        if not warmup:
            trying = self._tuning.trying
            if trying.config is None and self._selection.wants(kernel.__name__):
                self._check_variations(kernel, specialised.config, bound, grid, kwargs)
            self._launch(specialised, bound, grid, trying.config, starts=not trying.only_checks)
        return self._handle(specialised)

    def _load(self, compiled: CompiledKernel) -> None:
        """What `triton.compile` returned is about to be launched."""
        if compiled._run is None:
            config = {name: getattr(compiled.metadata, name) for name in _SCHEDULE}
            source = (
                getattr(compiled.src, "path", None) or compiled.src.fn.fn.__code__.co_filename
            )  # IR or Python
            signature = {str(name): kind for name, kind in compiled.src.signature.items()}
            handle = self._handle(
                _Specialised(compiled.name, str(source), build_of(compiled), signature, config)
            )
            compiled._run, compiled.n_regs, compiled.n_spills = handle.run, handle.n_regs, handle.n_spills

    def _handle(self, specialised: _Specialised) -> Handle:
        def relaunch(grid: Any, values: Sequence[Any], stream: int | None) -> None:
            if len(values) != (wanted := len(specialised.signature)):  # as Triton's launcher refuses it
                raise TypeError(
                    f"{specialised.kernel} takes exactly {wanted} arguments ({len(values)} given)"
                )
            bound = dict(zip(specialised.signature, values, strict=True))
            self._launch(specialised, bound, grid, None, starts=True, stream=stream)

        return Handle(specialised.build, self.card, relaunch)

    def _check_variations(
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
                self._tuning.skip(kernel.__name__, other, error)
            else:
                self._launch(specialised, bound, grid, specialised.config, starts=False)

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
            known[key] = _Specialised(
                kernel.__name__, kernel.fn.__code__.co_filename, build, signature, plain_config(config)
            )
        return known[key], bound

    def _launch(
        self,
        specialised: _Specialised,
        bound: Mapping[str, Any],
        grid: Any,
        candidate: Mapping[str, Any] | None,
        *,
        starts: bool,
        stream: int | None = None,
    ) -> None:
        programs = _dimensions(grid(bound) if callable(grid) else grid)
        if math.prod(programs) <= 0:  # Triton launches nothing.
            return
        config = label(specialised.config if candidate is None else candidate)
        call = Call(
            specialised.kernel,
            specialised.source,
            self.card,
            specialised.build,
            programs,
            (),
            config,
        )
        binder = partial(bind, call, specialised.signature, list(bound.values()), self._listener.buffers)
        if starts:
            self._listener.start(binder, stream)
        elif self._selection.wants(call.kernel):
            self._listener.check(binder, stream)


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
