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
from pathlib import Path
from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.compiler import compiler as triton_compiler
from triton.runtime.cache import get_cache_key

from unrace import __version__
from unrace.capture.cache import Cache, digest
from unrace.capture.triton_writes import Writes, find_writes

_LAST_STAGES = ("ptx", "amdgcn")
_WAITING_PER_JOB = 8  # bounds the memory held by modules that wait for a thread


@dataclass(frozen=True)
class Compiled:
    """`text` is PTX, or an AMDGCN listing."""

    text: str
    metadata: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Build:
    """One specialisation of a kernel, perhaps still being compiled."""

    key: str
    writes: Writes
    compiled: Future[Compiled]


class Pipeline:
    """Compiles each specialisation once. `compilations` counts those that the cache did not have."""

    def __init__(self, cache: Cache, jobs: int = 1) -> None:
        self.compilations = 0
        self._cache = cache
        self._builds: dict[str, Build] = {}
        self._threads = ThreadPoolExecutor(jobs, "unrace-compile") if jobs > 1 else None
        self._room = threading.Semaphore(jobs * _WAITING_PER_JOB)
        self._pid = os.getpid()

    def build(self, source: Any, backend: Any, options: Any) -> Build:
        variables = get_cache_invalidating_env_vars()
        # Triton's own key leaves out the file's name, which reports take from the PTX.
        file = source.fn.fn.__code__.co_filename
        key = digest("triton", __version__, file, get_cache_key(source, backend, options, variables))
        if key not in self._builds:
            self._builds[key] = self._load(key) or self._start(key, source, backend, options, variables)
        return self._builds[key]

    def close(self, *, cancel: bool = False) -> None:
        if self._threads:
            self._threads.shutdown(cancel_futures=cancel)

    def _load(self, key: str) -> Build | None:
        if (entry := self._cache.get(key)) is None:
            return None
        writes = Writes(tuple(entry["writes"]["tensors"]), entry["writes"]["indirect"])
        return Build(key, writes, _now(lambda: Compiled(**entry["compiled"])))

    def _start(self, key: str, source: Any, backend: Any, options: Any, variables: dict[str, str]) -> Build:
        context = ir.context()
        module = _front_end(source, backend, options, context)
        writes = find_writes(module)
        metadata = {"hash": key, **options.__dict__, **variables, "triton_version": triton.__version__}
        self.compilations += 1

        def lower() -> Compiled:
            compiled = _lower(module, source, backend, options, metadata, context)
            if not metadata.get("ir_override"):  # The key does not cover that file.
                self._cache.put(key, {"compiled": asdict(compiled), "writes": asdict(writes)})
            return compiled

        if self._threads is None or os.getpid() != self._pid:  # Threads do not survive a fork.
            return Build(key, writes, _now(lower))
        self._room.acquire()
        future = self._threads.submit(lower)
        future.add_done_callback(lambda _: self._room.release())
        return Build(key, writes, future)


def _front_end(source: Any, backend: Any, options: Any, context: Any) -> Any:
    ir.load_dialects(context)
    backend.load_dialects(context)
    helpers = backend.get_codegen_implementation(options)
    try:
        return source.make_ir(backend.target, options, helpers, backend.get_module_map(), context)
    except Exception as error:
        triton_compiler.filter_traceback(error)
        raise


def _lower(
    module: Any, source: Any, backend: Any, options: Any, metadata: dict[str, Any], context: Any
) -> Compiled:
    metadata["target"] = backend.target
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    names = list(stages)
    for stage in names[names.index(source.ext) :]:
        module = stages[stage](module, metadata)
        if (override := metadata.get("ir_override")) and Path(override).suffix == f".{stage}":
            module = triton_compiler.parse(override, stage, context)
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
