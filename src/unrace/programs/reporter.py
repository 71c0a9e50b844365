"""From what happens in a program's process to events, each of them once."""

import itertools
import os
import threading
from collections.abc import Hashable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from unrace.model.launch import Launch
from unrace.model.results import Access, Finding, Gap
from unrace.plumbing.cache import digest
from unrace.programs import events
from unrace.sources.triton.configs import Config
from unrace.sources.triton.selection import Selection
from unrace.streams.uses import Meeting

if TYPE_CHECKING:
    from unrace.executor import Fault
    from unrace.sources.triton.calls import Call

_MAX_MEETINGS = 100_000
_TOKENS = itertools.count()


class Reporter:
    """`used` gains the name of each kernel that is reported."""

    def __init__(self, arch: str, selection: Selection, emit: events.Emit) -> None:
        self._arch, self._selection, self._emit = arch, selection, emit
        self.used: set[str] = set()
        self._seen: set[Hashable] = set()
        self._meetings = 0
        self._compiling: set[str] = set()
        self._compiled = threading.Condition()

    def wait(self) -> None:
        """Until every launch so far has been compiled and reported."""
        with self._compiled:
            self._compiled.wait_for(lambda: not self._compiling)

    def forget(self) -> None:
        self._seen.clear()
        self._meetings = 0

    def launched(self, launch: Launch, source: str | None = None) -> None:
        kernel = launch.kernel or ""
        if self._selection.wants(kernel) and self._is_new(launch.identity()):
            source = launch.ptx_name if source is None else source
            self._emit(events.Captured(self._announce(kernel, launch.config, source, launch.arch), launch))

    def called(self, call: "Call") -> None:
        if self._selection.wants(call.kernel) and self._is_new(
            digest(call.build.key, repr((call.grid, call.arguments)))
        ):
            token, compiled = self._announce(call.kernel, call.config, call.source), call.build.compiled
            self._compiling.add(token)
            compiled.add_done_callback(lambda _: self._report_call(token, call, compiled))

    def skipped(self, kernel: str, config: Config, reason: str) -> None:
        if self._selection.wants(kernel) and self._is_new(kernel, repr(config), reason):
            self._emit(events.Dropped(self._announce(kernel, config), reason))

    def unchecked(self, kernel: str, gap: Gap) -> None:
        if (not kernel or self._selection.wants(kernel)) and self._is_new(kernel, gap):
            self._emit(events.Unchecked(self._announce(kernel or events.PROGRAM, {}), gap))

    def without_ptx(self, kernel: str, reason: str, image: bytes = b"", *, is_operator: bool = False) -> None:
        if not is_operator and self._is_new(events.Parallel):
            self._emit(events.Parallel(self._arch, is_known=False))
        if self._selection.wants(kernel) and self._is_new(kernel, reason):
            self._emit(events.Binary(self._announce(kernel, {}), Gap(reason), image))

    def not_executed(self, kernel: str, reason: str) -> None:
        if self._is_new(kernel, events.NotExecuted):
            self._emit(events.NotExecuted(f"{kernel}: {reason}"))

    def faulted(self, launch: Launch, fault: "Fault") -> None:
        message = f"executed with the program's own data, the kernel stops: {fault.reason}"
        accesses = [Access(fault.file, fault.line, fault.opcode, ptx_line=fault.ptx_line)] * bool(
            fault.opcode
        )
        if self._is_new(identity := launch.identity(), events.Faulted):
            # Here kernels run one at a time, so one that waits for another stream's hangs through no fault.
            gap = Gap(message, fault.file, fault.line, fault.ptx_line)
            problem = (
                gap if fault.kind == "hang" else Finding.of("execution-fault", *accesses, message=message)
            )
            self._emit(events.Faulted(identity, problem))

    def read(self, description: str) -> None:
        if self._is_new(description):
            self._emit(events.ReadUnknown(description))

    def met(self, meeting: Meeting) -> None:
        if self._meetings == _MAX_MEETINGS:
            self.unchecked(
                "", Gap(f"races between launches, past the first {_MAX_MEETINGS:,} unordered pairs")
            )
        elif self._is_new(meeting):
            self._meetings += 1
            self._emit(events.Met(meeting, self._arch))

    def parallel(self) -> None:
        if self._selection.wants(events.PROGRAM):  # A filter that selects nothing must not pass.
            self._emit(events.Parallel(self._arch))

    def _report_call(self, token: str, call: "Call", compiled: Future[Any]) -> None:
        from triton.runtime.errors import OutOfResources

        from unrace.sources.triton.calls import shortage

        try:
            if not compiled.cancelled():
                self._emit(events.Captured(token, call.launch()))
        except OutOfResources as error:
            self._emit(events.Dropped(token, shortage(error, call.card)))
        except Exception as error:
            self._emit(events.Unchecked(token, Gap(f"Triton failed to compile it: {error}")))
        finally:
            with self._compiled:
                self._compiling.discard(token)
                self._compiled.notify_all()

    def _announce(self, kernel: str, config: Config, source: str = "", arch: str | None = None) -> str:
        token = f"{os.getpid()}-{self._arch}-{next(_TOKENS)}"
        self.used.add(kernel)
        self._emit(events.Announced(token, kernel, arch or self._arch, config, source))
        return token

    def _is_new(self, *identity: Hashable) -> bool:
        is_new = identity not in self._seen
        self._seen.add(identity)
        return is_new
