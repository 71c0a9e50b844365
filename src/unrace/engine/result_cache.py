"""Checks each distinct launch once: results are kept by the launch's content and the checker's own."""

import dataclasses
import pickle
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import cache, partial
from pathlib import Path

from unrace.binaries import tools
from unrace.engine import judge
from unrace.model.launch import GlobalMemory, Launch
from unrace.model.results import Result
from unrace.plumbing.cache import Cache, digest
from unrace.plumbing.crashes import own_failures
from unrace.scanner.launches import judge_binary

_Work = Callable[[], Result]
_PACKAGE = Path(__file__).parent.parent


@cache
def checker_version() -> str:
    """Changes with any of unrace's code, and with the tools that the register rules use."""
    sources = sorted(path for pattern in ("*.py", "*.toml") for path in _PACKAGE.rglob(pattern))
    programs = (path for name in ("ptxas", "nvdisasm") for path in tools.candidates(name)[:1])
    sizes = (str(path.stat().st_size) for path in programs)
    return digest(*sizes, *(path.read_bytes() for path in sources))


class Checker:
    """Without an executor, `step` does the work. `checked` and `reused` count distinct launches."""

    def __init__(
        self, results: Cache, executor: Executor | None = None, global_memory: GlobalMemory = "auto"
    ) -> None:
        self.checked = self.reused = 0
        self._cache = results
        self._executor = executor
        self._global_memory = global_memory
        self._futures: dict[str, Future[Result]] = {}
        self._alike: dict[str, Future[Result]] = {}
        self._waiting: deque[tuple[_Work, Future[Result]]] = deque()

    def submit(self, launch: Launch) -> Future[Result]:
        key = digest(self._global_memory, launch.identity())
        return self._submit(key, partial(judge, launch, global_memory=self._global_memory))

    def submit_binary(self, image: bytes, kernel: str) -> Future[Result]:
        return self._submit(digest(image, kernel), partial(judge_binary, image, kernel))

    def step(self) -> bool:
        """Do one waiting check, if there is one."""
        if not self._waiting:
            return False
        work, future = self._waiting.popleft()
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        return True

    def check(self, launch: Launch) -> Result:
        return dataclasses.replace(self.wait_for(self.submit(launch)), config=launch.config)

    def wait_for(self, future: Future[Result]) -> Result:
        while not future.done() and self.step():
            pass
        return outcome(future)

    def shared(self, future: Future[Result]) -> Future[Result]:
        """One finished future for all equal results, since most of a long program's launches have them."""
        if future.cancelled() or future.exception():
            return future
        return self._alike.setdefault(digest(pickle.dumps(future.result())), future)

    def stop(self) -> None:
        """From now on only the cache answers."""
        self._executor = None
        self._waiting.clear()
        for future in list(self._futures.values()):
            future.cancel()

    def _submit(self, content: str, work: _Work) -> Future[Result]:
        key = digest("result", checker_version(), content) if self._cache.folder else content
        if key not in self._futures:
            self._futures[key] = future = self._recall(key) or self._start(work, key)
            future.add_done_callback(lambda done: self._futures.update({key: self.shared(done)}))
        return self._futures[key]

    def _recall(self, key: str) -> Future[Result] | None:
        if (kept := self._cache.get(key, Result)) is None:
            return None
        self.reused += 1
        future: Future[Result] = Future()
        future.set_result(kept)
        return future

    def _start(self, work: _Work, key: str) -> Future[Result]:
        future: Future[Result] = Future()
        if self._executor is None:
            self._waiting.append((work, future))
        else:
            try:
                future = self._executor.submit(work)
            except RuntimeError as error:  # It is broken or shut down.
                future.set_exception(error)
        future.add_done_callback(partial(self._keep, key))
        return future

    def _keep(self, key: str, future: Future[Result]) -> None:
        if not future.cancelled() and future.exception() is None:
            self.checked += 1
            self._cache.put(key, future.result())


def outcome(future: Future[Result]) -> Result:
    """One launch that crashes the checker or its worker must not cost the others their results."""
    with own_failures():
        return future.result()
