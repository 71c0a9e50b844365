"""Kernel launches, in all the forms that the driver and the runtime have."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from unrace.ir.operands import Location
from unrace.model.errors import UnraceError
from unrace.model.launch import Argument
from unrace.plumbing.names import function_name
from unrace.sources.cuda.arguments import Arguments
from unrace.sources.cuda.images import how_to_get_ptx, ptx_name
from unrace.sources.cuda.shapes import Shape
from unrace.sources.cuda.usage import usage_of
from unrace.streams.clocks import Stream
from unrace.virtual.cuda.calls import Int, Status, answers, require
from unrace.virtual.cuda.configs import dim3, read_config
from unrace.virtual.cuda.parts.functions import launchable, parameter_places
from unrace.virtual.cuda.parts.modules import Kernel
from unrace.virtual.cuda.state import Part, State
from unrace.virtual.cuda.tasks import Kind, Task
from unrace.virtual.gpu import KernelTrap, Start
from unrace.virtual.memory import Memory

_BUFFER_POINTER = 1  # CU_LAUNCH_PARAM_BUFFER_POINTER


class KernelCall(NamedTuple):
    handle: int
    shapes: Sequence[Shape]
    parameters: Sequence[bytes]
    site: Location


class Launches(Part):
    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._pushed: defaultdict[int, list[tuple[tuple[int, ...], list[int]]]] = defaultdict(list)
        # By thread: `<<<>>>` is in the program's own code, and its launch in a stub.
        self._frames: dict[int, list[int]] = {}

    @answers("__cudaPushCallConfiguration")
    def push(self, *words: int) -> None:
        self._pushed[self._state.thread].append((words, self._state.frames))

    @answers("__cudaPopCallConfiguration")
    def pop(self, grid: int, block: int, smem: int, stream: int) -> None:
        words, self._frames[self._state.thread] = self._pushed[self._state.thread].pop()
        self._program.store("3I", grid, *dim3(*words[:2]))
        self._program.store("3I", block, *dim3(*words[2:4]))
        self._program.store("Q", smem, words[4])
        self._program.store("Q", stream, words[5])

    @answers("__cudaLaunchKernel cudaLaunchKernel", cooperative=False)
    @answers("cudaLaunchCooperativeKernel", cooperative=True)
    def launch_by_runtime(self, handle: int, *words: int, cooperative: bool) -> None:
        values, smem, stream = words[4:7]
        self._state.frames = self._frames.pop(self._state.thread, self._state.frames)
        shape = Shape(dim3(*words[:2]), dim3(*words[2:4]), smem, cooperative=cooperative)
        self._submit(stream, self.launching(handle, [shape], values))

    @answers("cuLaunchKernel", cooperative=False)
    @answers("cuLaunchCooperativeKernel", cooperative=True)
    def launch_by_driver(
        self,
        handle: int,
        x: Int,
        y: Int,
        z: Int,
        width: Int,
        height: Int,
        depth: Int,
        smem: Int,
        *rest: int,
        cooperative: bool,
    ) -> None:
        stream, values, extra = rest[:3]
        shape = Shape((x, y, z), (width, height, depth), smem, cooperative=cooperative)
        self._submit(stream, self.launching(handle, [shape], values, 0 if cooperative else extra))

    @answers("cudaLaunchKernelExC cuLaunchKernelEx")
    def launch_configured(self, config: int, handle: int, values: int, extra: int) -> None:
        shapes, stream = read_config(self._program, config)
        self._submit(stream, self.launching(handle, shapes, values, extra))

    def launching(self, handle: int, shapes: Sequence[Shape], values: int, extra: int = 0) -> Task:
        """The parameters are read now, and the memory that they point to when the work is done."""
        try:
            parameters = self._parameters(self._state.find(handle, Kernel), values, extra)
        except UnraceError:  # Its PTX cannot be read, which the task reports.
            parameters = []
        return self.task(KernelCall(handle, shapes, parameters, self._state.site()))

    def task(self, call: KernelCall) -> Task:
        kernel = self._state.find(call.handle, Kernel)
        try:
            if kernel.ptx is None:
                raise UnraceError(how_to_get_ptx(self._card.sm_number))
            usage = usage_of(kernel.ptx, kernel.name)
        except UnraceError as error:
            reason = str(error)
            return Task(Kind.KERNEL, lambda _: self._go_without(kernel, reason), call)
        shapes = [launchable(self._card, kernel, shape) for shape in call.shapes]
        pairs = zip(usage.parameters, call.parameters, strict=True)
        given = [(each, usage.without_padding(each.name, data, self._state.maps)) for each, data in pairs]

        def work(on: Stream) -> None:
            reader, card, ptx = (
                Arguments(_Reader(self._gpu.memory), self._state.maps, 0),
                self._card,
                kernel.ptx or "",
            )
            args: dict[int | str, Argument] = {at: reader.read(*pair) for at, pair in enumerate(given)}
            details = {"arch": card.arch, "args": args, "sm_count": card.sm_count, "ptx_name": ptx_name(ptx)}
            launches = [shape.launch(kernel.ptx_to_check(), kernel.name, **details) for shape in shapes]
            for launch in launches:
                self._gpu.observer.launched(launch)
            buffers = {name: self._gpu.memory.at(start) for name, (start, _) in reader.buffers().items()}
            written, variables = usage.written_buffers(launches[0]), kernel.module.variables(ptx)
            indirect = usage.writes_indirectly
            self._run(Start(launches[0], buffers, written, indirect, variables, call.site, ptx, usage), on)

        return Task(Kind.KERNEL, work, call)

    def _parameters(self, kernel: Kernel, values: int, extra: int) -> list[bytes]:
        places = parameter_places(kernel)
        if values or not places:
            addresses = self._program.load(f"{len(places)}Q", values) if places else ()
            return [
                self._program.read(address, size)
                for address, (_, size) in zip(addresses, places, strict=True)
            ]
        require(extra)
        while (entry := self._program.load("2Q", extra))[0] != _BUFFER_POINTER:
            require(entry[0])
            extra += 16
        return [self._program.read(entry[1] + offset, size) for offset, size in places]

    def _submit(self, stream: int, task: Task) -> None:
        require(not self._state.failure, self._state.failure)
        self._state.submit(self._state.stream(stream), task)

    def _run(self, start: Start, on: Stream) -> None:
        try:
            self._gpu.run(start, on)
        except KernelTrap as trap:
            print(trap, file=sys.stderr, flush=True)
            self._state.failure = (
                Status.ASSERT if "assert" in str(trap.__context__).lower() else Status.LAUNCH_FAILED
            )
        finally:
            while self._state.fetched:
                self._state.fetched.pop()()

    def _go_without(self, kernel: Kernel, reason: str) -> None:
        self._gpu.observer.without_ptx(kernel.name, reason, kernel.module.code.image)
        name = function_name(kernel.name)[0]
        for allocation in self._gpu.memory:
            allocation.was_written(f"what {name} may have written, which has no PTX to execute")


class _Reader:
    """The absent GPU's memory, as `Arguments` asks a driver about it."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def allocation(self, address: int) -> tuple[int, int] | None:
        return (found.address, found.size_bytes) if (found := self._memory.at(address)) else None

    def read(self, address: int, size: int, stream: int) -> bytes | None:
        return found.known_contents() if (found := self._memory.at(address)) else None
