"""Starts Triton's launches on the absent GPU."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from unrace.ir.operands import Location
from unrace.model.launch import Buffer
from unrace.sources.triton.configs import Config
from unrace.sources.triton.listening import Listener
from unrace.streams.clocks import Stream
from unrace.streams.sites import call_site
from unrace.virtual.adapters.buffers import DeviceBuffers
from unrace.virtual.adapters.device import Device
from unrace.virtual.gpu import Start
from unrace.virtual.memory import Block
from unrace.virtual.timings import Milliseconds

if TYPE_CHECKING:
    from unrace.sources.triton.calls import Bound


class TritonLaunches(Listener):
    executes = True

    def __init__(self, device: Device) -> None:
        self._device, self._observer, self._queues = device, device.calls, device.gpu.queues

    def check(self, bind: Callable[[], "Bound"], stream: int | None = None) -> None:
        self._queues.submit(self._queues.stream(stream), lambda _: self._observer.called(bind().call))

    def start(self, bind: Callable[[], "Bound"], stream: int | None = None) -> None:
        site = call_site()
        self._queues.submit(self._queues.stream(stream), lambda on: self._run(bind(), on, site))

    def skipped(self, kernel: str, config: Config, reason: str) -> None:
        self._observer.skipped(kernel, config, reason)

    def buffers(self) -> DeviceBuffers:
        return DeviceBuffers(self._device.gpu.memory, self._device.is_known)

    def current_stream(self) -> int:
        return self._queues.current.handle

    def timing(self) -> float:
        return Milliseconds()

    def _run(self, bound: "Bound", stream: Stream, site: Location) -> None:
        launch = bound.call.launch()  # The program gets its errors, as it would on a card.
        self._observer.called(bound.call)
        buffers = self._device.allocations(bound.tensors, stream)
        for scratch in launch.args.values():
            if isinstance(scratch, Buffer) and scratch.name not in buffers:
                buffers[scratch.name] = Block(scratch.size_bytes or 0)
        self._device.gpu.run(
            Start(launch, buffers, bound.written, bound.writes_indirectly, site=site), stream
        )
