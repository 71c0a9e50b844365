"""Triton's compiler, stopped before the assembler and kept out of the user's Triton cache.

The front end runs in the caller's thread, because it reads the program's globals and raises the errors that
the program expects. The passes release the GIL, so they run in threads while the program goes on.
"""

import json
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.compiler import compiler as triton_compiler
from triton.runtime.cache import get_cache_key

from unrace import __version__
from unrace.plumbing.cache import Cache, digest
from unrace.sources.triton.writes import Writes, find_writes

_LAST_STAGES = ("ptx", "amdgcn")
_WAITING_PER_JOB = 8  # bounds the memory held by modules that wait for a thread


@dataclass(frozen=True)
class Compiled:
    """`text` is PTX, or an AMDGCN listing."""

    text: str
    metadata: Mapping[str, Any]


@dataclass(eq=False)
class Build:
    """One specialisation of a kernel. Its passes start when `compiled` is first asked for.

    `listings` compiles it again, to give the text after each stage.
    """

    key: str
    writes: Writes | None
    start: Callable[[], Future[Compiled]] | None
    listings: Callable[[], Mapping[str, Any]] = dict
    _compiled: Future[Compiled] | None = None

    @property
    def compiled(self) -> Future[Compiled]:
        if self.start:
            self._compiled, self.start = self.start(), None  # Frees the module.
        assert self._compiled is not None
        return self._compiled


class Pipeline:
    """Compiles each specialisation once. `on_compile` is called for each that the cache does not have."""

    def __init__(self, cache: Cache, jobs: int = 1, on_compile: Callable[[], None] = lambda: None) -> None:
        self._cache = cache
        self._on_compile = on_compile
        self._builds: dict[str, Build] = {}
        self._threads = ThreadPoolExecutor(jobs, "unrace-compile") if jobs > 1 else None
        self._room = threading.Semaphore(jobs * _WAITING_PER_JOB)
        self._pid = os.getpid()

    def build(self, source: Any, backend: Any, options: Any) -> Build:
        variables = get_cache_invalidating_env_vars()
        key = digest(source.fn.fn.__code__.co_filename, get_cache_key(source, backend, options, variables))
        if key not in self._builds:
            self._builds[key] = self._prepare(key, source, backend, options, variables)
        return self._builds[key]

    def close(self, *, cancel: bool = False) -> None:
        if self._threads:
            self._threads.shutdown(cancel_futures=cancel)

    def _prepare(
        self, call: str, source: Any, backend: Any, options: Any, variables: dict[str, str]
    ) -> Build:
        # Triton's own key misses constants read through a module or a constexpr function, and the files of
        # helpers. The front end's output has them all, so it runs every time.
        module, context = _front_end(source, backend, options)
        key = digest("triton", __version__, call, module.str())
        metadata = {"hash": key, **options.__dict__, **variables, "triton_version": triton.__version__}

        def lower() -> Compiled:
            compiled = _lower(module, source, backend, options, metadata, context)
            if not metadata.get("ir_override"):  # The key does not cover that file.
                self._cache.put(key, asdict(compiled))
            return compiled

        def start() -> Future[Compiled]:
            if kept := self._cache.get(key):
                return _now(lambda: Compiled(**kept))
            self._on_compile()
            return self._submit(lower)

        def listings() -> dict[str, str]:
            (fresh, owner), texts = _front_end(source, backend, options), dict[str, str]()
            texts["source"] = str(fresh)
            _lower(fresh, source, backend, options, dict(metadata), owner, texts)
            return texts

        return Build(key, find_writes(module), start, cache(listings))

    def _submit(self, work: Callable[[], Compiled]) -> Future[Compiled]:
        # Threads do not survive a fork, and none starts once the interpreter is shutting down.
        if self._threads is None or os.getpid() != self._pid or not threading.main_thread().is_alive():
            return _now(work)
        self._room.acquire()
        future = self._threads.submit(work)
        future.add_done_callback(lambda _: self._room.release())
        return future


def build_of(kernel: Any) -> Build:
    """For a `CompiledKernel` that the program made itself. There is no IR in which to trace its writes."""
    metadata = json.loads(json.dumps(kernel.metadata._asdict(), default=vars))
    compiled = Compiled(next(kernel.asm[stage] for stage in _LAST_STAGES if stage in kernel.asm), metadata)
    return Build(kernel.hash, None, lambda: _now(lambda: compiled), lambda: kernel.asm)


def _front_end(source: Any, backend: Any, options: Any) -> tuple[Any, Any]:
    """The module and the context that owns it."""
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    helpers = backend.get_codegen_implementation(options)
    try:
        return source.make_ir(backend.target, options, helpers, backend.get_module_map(), context), context
    except Exception as error:
        triton_compiler.filter_traceback(error)
        raise


def _lower(
    module: Any,
    source: Any,
    backend: Any,
    options: Any,
    metadata: dict[str, Any],
    context: Any,
    texts: dict[str, str] | None = None,
) -> Compiled:
    metadata["target"] = backend.target
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    names = list(stages)
    for stage in names[names.index(source.ext) :]:
        module = stages[stage](module, metadata)
        if (override := metadata.get("ir_override")) and Path(override).suffix == f".{stage}":
            module = triton_compiler.parse(override, stage, context)
        if texts is not None:
            texts[stage] = str(module)
        if stage in _LAST_STAGES:
            break
    return Compiled(module, json.loads(json.dumps(metadata, default=vars)))


def _now(work: Callable[[], Compiled]) -> Future[Compiled]:
    future: Future[Compiled] = Future()
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)
    return future
