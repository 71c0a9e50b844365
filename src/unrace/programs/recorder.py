"""Watches the program in this process, with a GPU or without, and turns what it launches into events."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from unrace.kernels.hook import diverting
from unrace.model.cards import card_for
from unrace.model.errors import UnraceError
from unrace.model.launch import Launch
from unrace.plumbing.cache import Cache
from unrace.plumbing.importing import when_imported
from unrace.plumbing.patching import Patches
from unrace.programs import events
from unrace.programs.reporter import Reporter
from unrace.sources.triton.selection import Selection
from unrace.sources.triton.support import require_triton
from unrace.virtual import adapters, nvidia_smi, timings
from unrace.virtual.adapters.device import Device
from unrace.virtual.adapters.triton_launches import TritonLaunches
from unrace.virtual.cuda import in_process, line_info
from unrace.virtual.gpu import Gpu

if TYPE_CHECKING:
    from unrace.card.cupti.launches import Capture
    from unrace.sources.triton.inventory import Definitions


@dataclass(frozen=True)
class Plan:
    """With `arch` None, the program runs on this machine's GPU."""

    arch: str | None
    selection: Selection = field(default_factory=Selection)
    cache: Cache = field(default_factory=lambda: Cache(None))
    jobs: int = 1
    trust_reads: bool = False
    execute_seconds: float = 60

    def gpu(self, reporter: Reporter) -> Gpu:
        gpu = Gpu(card_for(self.arch or ""), reporter, self.execute_seconds, trust_reads=self.trust_reads)
        gpu.queues.timeline.on_parallel = reporter.parallel
        return gpu


class Recorder:
    """With a GPU, each new launch waits for `before_start`."""

    def __init__(
        self, plan: Plan, emit: events.Emit, before_start: Callable[[Launch], None] = lambda _: None
    ) -> None:
        self._plan, self._emit, self._before_start = plan, emit, before_start
        self._reporter = Reporter(plan.arch or "", plan.selection, emit)
        self._device = Device(plan.gpu(self._reporter), plan.cache, self._reporter) if plan.arch else None
        self._definitions: Definitions | None = None
        self._capture: Capture | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        with Patches() as patches:
            patches.callback(lambda: self._emit(self.inventory()))
            if self._device:
                self._replace_gpu(patches, self._device)
            else:
                self._watch_gpu(patches)
            line_info.install(patches)
            patches.callback(when_imported("triton", lambda: self._watch_triton(patches)))
            yield

    def wait(self) -> None:
        """Until every launch so far has been compiled and reported."""
        self._reporter.wait()

    def forget(self) -> None:
        """Report launches and reads again, even if they repeat earlier ones.

        None races with what came before.
        """
        self._reporter.forget()
        if self._device:
            self._device.gpu.queues.timeline.synchronize()
        if self._capture:
            self._capture.forget()

    def inventory(self) -> events.Inventory:
        defined = self._definitions.kernels() if self._definitions else {}
        wanted = {name: file for name, file in defined.items() if self._plan.selection.wants(name)}
        return events.Inventory(wanted, frozenset(self._reporter.used))

    def _replace_gpu(self, patches: Patches, device: Device) -> None:
        gpu, card = device.gpu, device.card
        patches.enter_context(diverting(device.start, card.arch, card.sm_count, is_known=device.is_known))
        patches.callback(
            timings.guard(lambda path: gpu.read(f"timings, to keep a choice between them in {path}"))
        )
        patches.callback(when_imported("torch", lambda: patches.enter_context(device.with_torch())))
        if not card.is_amd:  # After the shim, so that its torch.compile gives way to the adapter's.
            patches.enter_context(adapters.capturing(device))
            in_process.install(patches, gpu)
            nvidia_smi.install(patches, card)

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
        if device := self._device:
            pipeline = Pipeline(self._plan.cache, self._plan.jobs, lambda: self._emit(events.Compiling()))
            patches.callback(pipeline.close)
            interceptor = Interceptor(device.card, pipeline, TritonLaunches(device), self._plan.selection)
            patches.enter_context(interceptor.installed(all_threads=True))

    def _watch_gpu(self, patches: Patches) -> None:
        from unrace.card.cupti import launches as cupti
        from unrace.sources.triton.labels import Labels

        labels = Labels()
        patches.callback(when_imported("triton", lambda: labels.install(patches)))

        def on_launch(launch: Launch) -> None:
            self._reporter.launched(*labels.applied(launch))
            self._before_start(launch)

        def on_unchecked(item: cupti.Unchecked) -> None:
            is_operator = bool(self._capture and self._capture.ordering.in_operator.depth)
            self._reporter.without_ptx(item.kernel, item.reason, item.image, is_operator=is_operator)

        wanted, met = self._plan.selection.wants, self._reporter.met
        self._capture = capture = patches.enter_context(
            cupti.capturing(on_launch, on_unchecked, wanted=wanted, on_meeting=met)
        )
        capture.ordering.queues.timeline.on_parallel = self._reporter.parallel

        def watch_operators() -> None:
            from unrace.card.cupti.operators import OperatorWatch

            patches.enter_context(OperatorWatch(capture.ordering))

        patches.callback(when_imported("torch", watch_operators))
