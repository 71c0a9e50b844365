"""Watches the program in this process, with a GPU or without, and turns what it launches into events."""

import itertools
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from unrace.kernels.hook import diverting
from unrace.model.cards import Card, card_for
from unrace.model.errors import UnraceError
from unrace.model.launch import Launch
from unrace.model.results import Gap
from unrace.plumbing.cache import Cache
from unrace.plumbing.importing import when_imported
from unrace.plumbing.patching import Patches
from unrace.programs import events
from unrace.sources.triton.configs import Config
from unrace.sources.triton.listening import Listener
from unrace.sources.triton.selection import Selection
from unrace.sources.triton.support import require_triton
from unrace.virtual import adapters
from unrace.virtual.taint.dependence import Dependence, is_explaining_failure

if TYPE_CHECKING:
    from unrace.card.cupti.launches import Capture
    from unrace.sources.triton.calls import Call
    from unrace.sources.triton.inventory import Definitions
    from unrace.virtual.shim.machine import Machine

_TOKENS = itertools.count()


@dataclass(frozen=True)
class Plan:
    """With `arch` None, the program runs on this machine's GPU."""

    arch: str | None
    selection: Selection = field(default_factory=Selection)
    cache: Cache = field(default_factory=lambda: Cache(None))
    jobs: int = 1
    trust_reads: bool = False


class Recorder(Listener):
    """With a GPU, each new launch waits for `before_start`."""

    def __init__(
        self, plan: Plan, emit: events.Emit, before_start: Callable[[Launch], None] = lambda _: None
    ) -> None:
        self._plan = plan
        self._emit = emit
        self._before_start = before_start
        self._arch = plan.arch or ""
        self._dependence = Dependence()
        self._machine: Machine | None = None
        self._definitions: Definitions | None = None
        self._capture: Capture | None = None
        self._used: set[str] = set()
        self._seen: set[Hashable] = set()
        self._compiling: set[str] = set()
        self._compiled = threading.Condition()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with Patches() as patches:
            patches.callback(lambda: self._emit(self.inventory()))
            if self._plan.arch is None:
                self._watch_gpu(patches)
            else:
                self._replace_gpu(patches, card_for(self._plan.arch))
            patches.callback(when_imported("triton", lambda: self._watch_triton(patches)))
            yield

    def wait(self) -> None:
        """Until every launch so far has been compiled and reported."""
        with self._compiled:
            self._compiled.wait_for(lambda: not self._compiling)

    def forget(self) -> None:
        """Report launches and reads again, even if they repeat earlier ones."""
        self._seen.clear()
        if self._capture:
            self._capture.forget()

    def inventory(self) -> events.Inventory:
        defined = self._definitions.kernels() if self._definitions else {}
        wanted = {name: file for name, file in defined.items() if self._plan.selection.wants(name)}
        return events.Inventory(wanted, frozenset(self._used))

    def called(self, call: "Call") -> None:
        doubts = self._doubts()
        if not self._is_new(call.build.key, call.grid, call.arguments, doubts):
            return
        token = self._announce(call.kernel, call.config, call.source)
        compiled = call.build.compiled
        self._compiling.add(token)
        compiled.add_done_callback(lambda _: self._report_call(token, call, doubts, compiled))

    def skipped(self, kernel: str, config: Config, reason: str) -> None:
        if self._plan.selection.wants(kernel) and self._is_new(kernel, repr(config), reason):
            self._emit(events.Dropped(self._announce(kernel, config), reason))

    def emptied(self, kernel: str) -> None:
        for doubt in self._doubts() if self._plan.selection.wants(kernel) else ():
            self._unchecked(kernel, doubt)

    def wrote(self, kernel: str, tensors: Sequence[Any], *, indirect: bool) -> None:
        if self._machine:
            self._machine.wrote(kernel, tensors, indirect=indirect)

    def is_known(self, tensor: Any) -> bool:
        return self._machine is None or self._machine.is_known(tensor)

    def _replace_cuda(self, patches: Patches) -> None:
        from unrace.virtual.shim.machine import Machine

        self._machine = Machine(card_for(self._arch), self._read, self._unseen)
        patches.enter_context(self._machine.installed())

    def _watch_triton(self, patches: Patches) -> None:
        try:
            require_triton()
        except UnraceError as error:
            self._emit(events.Failed(str(error)))
            return
        from unrace.sources.triton.hooks import Interceptor
        from unrace.sources.triton.inventory import Definitions
        from unrace.sources.triton.pipeline import Pipeline

        self._definitions = Definitions(patches)
        if self._plan.arch is not None:
            pipeline = Pipeline(self._plan.cache, self._plan.jobs, lambda: self._emit(events.Compiling()))
            patches.callback(pipeline.close)
            interceptor = Interceptor(card_for(self._arch), pipeline, self, self._plan.selection)
            patches.enter_context(interceptor.installed(all_threads=True))

    def _watch_gpu(self, patches: Patches) -> None:
        from unrace.card.cupti import launches as cupti
        from unrace.sources.triton.labels import Labels

        labels = Labels()
        patches.callback(when_imported("triton", lambda: labels.install(patches)))

        def on_launch(launch: Launch) -> None:
            self._captured(*labels.applied(launch))
            self._before_start(launch)

        def on_unchecked(item: cupti.Unchecked) -> None:
            self._emit(events.Binary(self._announce(item.kernel, {}), Gap(item.reason), item.image))

        self._capture = patches.enter_context(
            cupti.capturing(on_launch, on_unchecked, wanted=self._plan.selection.wants)
        )

    def _replace_gpu(self, patches: Patches, card: Card) -> None:
        wrote = partial(self.wrote, indirect=False)
        patches.enter_context(
            diverting(self._adapted, card.arch, card.sm_count, on_write=wrote, is_known=self.is_known)
        )
        patches.callback(when_imported("torch", lambda: self._replace_cuda(patches)))
        if not card.is_amd:  # After the shim, so that its torch.compile gives way to the adapter's.
            device = adapters.Device(card, self._plan.cache, self, self._adapted, self._unseen)
            patches.enter_context(adapters.capturing(device))

    def _adapted(self, launch: Launch) -> None:
        if self._plan.selection.wants(launch.kernel or ""):
            self._captured(launch, launch.ptx_name)

    def _captured(self, launch: Launch, source: str) -> None:
        token = self._announce(launch.kernel or "", launch.config, source, launch.arch)
        self._emit(events.Captured(token, launch, self._doubts()))

    def _report_call(self, token: str, call: "Call", doubts: tuple[Gap, ...], compiled: Future[Any]) -> None:
        from triton.runtime.errors import OutOfResources

        from unrace.sources.triton.calls import shortage

        try:
            if not compiled.cancelled():
                self._emit(events.Captured(token, call.launch(), doubts))
        except OutOfResources as error:
            reason = shortage(error, call.card)
            refusal = Gap(f"Triton would refuse this launch: {reason}")
            self._emit(
                events.Dropped(token, reason) if call.is_candidate else events.Unchecked(token, refusal)
            )
        except Exception as error:
            self._emit(events.Unchecked(token, Gap(f"Triton failed to compile it: {error}")))
        finally:
            with self._compiled:
                self._compiling.discard(token)
                self._compiled.notify_all()

    def _read(self, what: str) -> None:
        if is_explaining_failure():
            return
        read, branches = self._dependence.read(what)
        if self._is_new(read):
            self._emit(events.ReadUnknown(str(read)))
        for branch in () if self._plan.trust_reads else branches:
            self._unchecked(events.PROGRAM, branch)

    def _unseen(self, kernel: str, reason: str) -> None:
        if self._plan.selection.wants(kernel):
            self._unchecked(kernel, Gap(reason))

    def _doubts(self) -> tuple[Gap, ...]:
        read = self._dependence.doubt()
        if read is None or self._plan.trust_reads:
            return ()
        reason = f"the launch depends on a made-up value: the program reads {read.what}"
        return (Gap(reason, read.file, read.line),)

    def _unchecked(self, kernel: str, gap: Gap) -> None:
        if self._is_new(kernel, (gap.file, gap.line) if gap.file else gap.reason):
            self._emit(events.Unchecked(self._announce(kernel, {}), gap))

    def _announce(self, kernel: str, config: Config, source: str = "", arch: str | None = None) -> str:
        token = f"{os.getpid()}-{next(_TOKENS)}"
        self._used.add(kernel)
        self._emit(events.Announced(token, kernel, arch or self._arch, config, source))
        return token

    def _is_new(self, *identity: Hashable) -> bool:
        is_new = identity not in self._seen
        self._seen.add(identity)
        return is_new
