"""Streams, events, host functions and graphs."""

from unrace.sources.cuda.shapes import Shape
from unrace.streams.clocks import Stream
from unrace.streams.graphs import Event, Graph, Node, Work
from unrace.virtual.cuda.calls import Int, Status, answers, require
from unrace.virtual.cuda.parts.copies import Copies, Rows
from unrace.virtual.cuda.parts.launches import Launches
from unrace.virtual.cuda.state import CONTEXT, Part, State

_NON_BLOCKING = 1


class Streams(Part):
    @answers("cudaStreamCreate")
    def create(self, result: int, flags: int = 0) -> None:
        self._program.store("Q", result, self._gpu.queues.create(is_blocking=not flags & _NON_BLOCKING))

    @answers("cudaStreamCreateWithFlags cudaStreamCreateWithPriority cuStreamCreate")
    @answers("cuStreamCreateWithPriority")
    def create_with_flags(self, result: int, flags: Int) -> None:
        self.create(result, flags)

    @answers("cudaStreamDestroy cuStreamDestroy")
    def destroy(self, handle: int) -> None:
        require(self._state.stream(handle) is not self._gpu.queues.timeline.legacy, Status.INVALID_HANDLE)
        self._gpu.queues.by_handle.pop(handle, None)

    @answers("cudaStreamSynchronize cudaStreamQuery cuStreamSynchronize cuStreamQuery")
    def synchronize(self, handle: int) -> None:
        """Work is always done, and a program that learns so has waited for it."""
        self._state.synchronize(self._state.stream(handle))

    @answers("cudaStreamGetFlags cuStreamGetFlags")
    def flags(self, handle: int, result: int) -> None:
        stream = self._state.stream(handle)
        self._program.store(
            "I", result, not (stream.is_blocking or stream is self._gpu.queues.timeline.legacy)
        )

    @answers(
        "cudaStreamGetPriority cuStreamGetPriority cudaStreamGetDevice cuStreamGetDevice", layout="i", value=0
    )
    @answers("cuStreamGetCtx", layout="Q", value=CONTEXT)
    def constant(self, _handle: int, result: int, *, layout: str, value: int) -> None:
        self._program.store(layout, result, value)

    @answers("cudaStreamSetAttribute cuStreamSetAttribute cudaGraphUpload cuGraphUpload")
    def change_nothing(self) -> None:
        """These only tune."""

    @answers("cudaEventCreate cudaEventCreateWithFlags cuEventCreate")
    def create_event(self, result: int) -> None:
        self._state.handle(Event(), result)

    @answers("cudaEventDestroy cuEventDestroy cudaGraphDestroy cuGraphDestroy cudaGraphExecDestroy")
    @answers("cuGraphExecDestroy")
    def forget(self, handle: int) -> None:
        require(self._state.objects.pop(handle, None), Status.INVALID_HANDLE)

    @answers("cudaEventRecord cudaEventRecordWithFlags cuEventRecord cuEventRecordWithFlags")
    def record(self, event: int, stream: int) -> None:
        self._gpu.queues.record(self._state.find(event, Event), self._state.stream(stream))

    @answers("cudaStreamWaitEvent cuStreamWaitEvent")
    def wait(self, stream: int, event: int) -> None:
        self._gpu.queues.wait(self._state.stream(stream), self._state.find(event, Event))

    @answers("cudaEventSynchronize cudaEventQuery cuEventSynchronize cuEventQuery")
    def wait_on_host(self, event: int) -> None:
        self._gpu.queues.timeline.wait_on_host(self._state.find(event, Event).clock)
        require(not self._state.failure, self._state.failure)

    @answers("cudaEventElapsedTime cuEventElapsedTime")
    def elapsed(self, result: int) -> None:
        self._program.store("f", result, 1.0)

    @answers("cudaLaunchHostFunc cuLaunchHostFunc")
    def host_function(self, stream: int, function: int, data: int) -> None:
        self._gpu.queues.submit(self._state.stream(stream), _on_host(self._state, function, data))

    @answers("cudaStreamAddCallback cuStreamAddCallback")
    def callback(self, stream: int, function: int, data: int) -> None:
        self._gpu.queues.submit(self._state.stream(stream), _on_host(self._state, function, stream, 0, data))


class Graphs(Part):
    def __init__(self, state: State, launches: Launches, copies: Copies) -> None:
        super().__init__(state)
        self._launches, self._copies, self._queues = launches, copies, state.queues

    @answers("cudaStreamBeginCapture cuStreamBeginCapture")
    def begin_capture(self, handle: int) -> None:
        require((stream := self._state.stream(handle)) not in self._queues.captures, Status.ILLEGAL_STATE)
        require(stream is not self._queues.timeline.legacy, Status.STREAM_CAPTURE_UNSUPPORTED)
        self._queues.begin_capture(stream)

    @answers("cudaStreamEndCapture cuStreamEndCapture")
    def end_capture(self, handle: int, result: int) -> None:
        require((stream := self._state.stream(handle)) in self._queues.captures, Status.ILLEGAL_STATE)
        self._state.handle(self._queues.end_capture(stream), result)

    @answers("cudaStreamIsCapturing cuStreamIsCapturing")
    def is_capturing(self, handle: int, result: int) -> None:
        self._program.store("i", result, self._state.stream(handle) in self._queues.captures)

    @answers("cudaStreamGetCaptureInfo cuStreamGetCaptureInfo")
    def capture_info(self, handle: int, status: int, identity: int, graph: int) -> None:
        self.is_capturing(handle, status)
        if captured := self._queues.captures.get(self._state.stream(handle)):
            if graph:
                raise NotImplementedError("a graph cannot be edited while it is captured")
            self._program.store("Q", identity, id(captured))

    @answers("cudaGraphCreate cuGraphCreate")
    def create(self, result: int) -> None:
        self._state.handle(Graph(), result)

    @answers("cudaGraphInstantiate cudaGraphInstantiateWithFlags cuGraphInstantiate")
    @answers("cuGraphInstantiateWithFlags")
    @answers("cudaGraphClone cuGraphClone")
    def instantiate(self, result: int, graph: int) -> None:
        self._state.handle(self._state.find(graph, Graph).copy(), result)

    @answers("cudaGraphExecUpdate cuGraphExecUpdate")
    def update(self, instance: int, graph: int, outcome: int) -> None:
        self._state.objects[instance] = self._state.find(graph, Graph).copy()
        self._program.store("i", outcome, 0)

    @answers("cudaGraphLaunch cuGraphLaunch")
    def launch(self, instance: int, stream: int) -> None:
        self._queues.launch_graph(self._state.find(instance, Graph), self._state.stream(stream))

    @answers("cudaGraphGetNodes cuGraphGetNodes")
    def count_nodes(self, graph: int, nodes: int, result: int) -> None:
        if nodes:
            raise NotImplementedError("a graph's nodes can only be counted")
        self._program.store(
            "Q", result, sum(not each.is_edge for each in self._state.find(graph, Graph).nodes)
        )

    @answers("cudaGraphAddKernelNode")
    def add_kernel(self, result: int, graph: int, after: int, count: int, description: int) -> None:
        self._add(result, graph, after, count, self._kernel(description))

    @answers("cudaGraphExecKernelNodeSetParams")
    def change_kernel(self, instance: int, node: int, description: int) -> None:
        self._state.find(instance, Graph).nodes[self._state.find(node, Node)] = self._kernel(description)

    @answers("cudaGraphAddMemcpyNode1D")
    def add_copy(
        self, result: int, graph: int, after: int, count: int, target: int, source: int, size: int
    ) -> None:
        self._add(result, graph, after, count, self._copies.copying(Rows(target, size), Rows(source, size)))

    @answers("cudaGraphAddMemcpyNode")
    def add_rows_copy(self, result: int, graph: int, after: int, count: int, description: int) -> None:
        *fields, width, rows, depth = self._program.load("19Q", description)
        if fields[0] or fields[8] or depth > 1 or fields[3] or fields[11]:
            raise NotImplementedError("copies of CUDA arrays and of three dimensions are not modelled")
        sides = (
            Rows(base + y * pitch + x, width, rows, pitch)
            for x, y, _, base, pitch in (fields[9:14], fields[1:6])
        )
        self._add(result, graph, after, count, self._copies.copying(*sides))

    @answers("cudaGraphAddMemsetNode")
    def add_fill(self, result: int, graph: int, after: int, count: int, description: int) -> None:
        target, pitch, value, size, width, rows = self._program.load("2Q2I2Q", description)
        self._add(
            result,
            graph,
            after,
            count,
            self._copies.filling(Rows(target, width * size, rows, pitch), value, size),
        )

    @answers("cudaGraphAddHostNode")
    def add_host_function(self, result: int, graph: int, after: int, count: int, description: int) -> None:
        self._add(result, graph, after, count, _on_host(self._state, *self._program.load("2Q", description)))

    @answers("cudaGraphAddEmptyNode")
    def add_nothing(self, result: int, graph: int, after: int, count: int) -> None:
        self._add(result, graph, after, count, lambda _: None)

    def _kernel(self, description: int) -> Work:
        handle, *sizes, smem, values, extra = self._program.load("Q7I4x2Q", description)
        return self._launches.launching(
            handle, [Shape.configured(sizes[:3], sizes[3:], smem, {})], values, extra
        )

    def _add(self, result: int, graph: int, after: int, count: int, work: Work) -> None:
        needed = (
            [self._state.find(each, Node) for each in self._program.load(f"{count}Q", after)] if count else []
        )
        self._state.handle(self._state.find(graph, Graph).add_after(needed, work), result)


def _on_host(state: State, function: int, *words: int) -> Work:
    def work(on: Stream) -> None:
        state.queues.timeline.synchronize(on)  # The function may tell the program's threads that it has run.
        state.program.call_back(function, *words)

    return work
