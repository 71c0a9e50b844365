"""Making a graph from the work that is given to streams."""

from unrace.streams.graphs import Capture
from unrace.virtual.cuda.calls import Int, Status, answers, require
from unrace.virtual.cuda.capture_rules import GLOBAL, RELAXED
from unrace.virtual.cuda.graphs.handles import Handles
from unrace.virtual.cuda.state import Part, State

_REPLACES = 1  # cudaStreamSetCaptureDependencies


class Captures(Part):
    def __init__(self, state: State, handles: Handles) -> None:
        super().__init__(state)
        self._handles, self._queues, self._rules = handles, state.queues, state.rules

    @answers("cudaStreamBeginCapture cuStreamBeginCapture")
    def begin(self, stream: int, mode: Int) -> None:
        self.begin_in_graph(stream, 0, 0, 0, 0, mode)

    @answers("cudaStreamBeginCaptureToGraph cuStreamBeginCaptureToGraph")
    def begin_in_graph(self, handle: int, graph: int, after: int, edges: int, count: int, mode: Int) -> None:
        require((stream := self._state.stream(handle)) not in self._queues.captures, Status.ILLEGAL_STATE)
        require(stream is not self._queues.timeline.legacy, Status.STREAM_CAPTURE_UNSUPPORTED)
        needs = self._handles.nodes(after, count, edges)
        capture = self._queues.begin_capture(stream, self._handles.graph(graph) if graph else None, needs)
        self._rules.begun[capture] = mode, self._state.thread

    @answers("cudaStreamEndCapture cuStreamEndCapture")
    def end(self, handle: int, result: int) -> None:
        capture, stream = self._capture_on(handle), self._state.stream(handle)
        self._program.store("Q", result, 0)
        capture.is_spoilt |= stream is not capture.origin
        require(stream is capture.origin, Status.STREAM_CAPTURE_UNMATCHED)
        self._queues.end_capture(stream)
        require(not capture.is_spoilt, Status.STREAM_CAPTURE_INVALIDATED)
        require(capture.is_joined(), Status.STREAM_CAPTURE_UNJOINED)
        self._handles.of(capture.graph, result)

    @answers("cudaStreamIsCapturing cuStreamIsCapturing")
    def status(self, handle: int, result: int) -> None:
        capture = self._queues.captures.get(self._state.stream(handle))
        self._program.store("i", result, 1 + capture.is_spoilt if capture else 0)

    @answers("cudaStreamGetCaptureInfo cuStreamGetCaptureInfo")
    def describe(self, handle: int, status: int, identity: int, graph: int, nodes: int, *rest: int) -> None:
        self.status(handle, status)
        if capture := self._queues.captures.get(stream := self._state.stream(handle)):
            edges, count = rest[:2] if self._state.is_revised("_v3") else (0, rest[0])
            tail = capture.tails[stream]
            self._program.store("Q", identity, self._handles.of(capture.graph, graph))
            self._program.store("Q", nodes, nodes and self._handles.array(tail))
            self._program.store("Q", edges, edges and self._program.map(8 * len(tail) + 8))
            self._program.store("Q", count, len(tail))

    @answers("cudaStreamUpdateCaptureDependencies cuStreamUpdateCaptureDependencies")
    def change_tail(self, handle: int, after: int, *rest: int) -> None:
        edges, count, flags = rest[:3] if self._state.is_revised() else (0, *rest[:2])
        capture, stream = self._capture_on(handle), self._state.stream(handle)
        nodes = self._handles.nodes(after, count, edges)
        if flags & _REPLACES:
            capture.tails[stream] = []
        capture.wait(stream, nodes)

    @answers("cudaThreadExchangeStreamCaptureMode cuThreadExchangeStreamCaptureMode")
    def exchange_mode(self, place: int) -> None:
        (mode,), modes = self._program.load("i", place), self._rules.modes
        require(GLOBAL <= mode <= RELAXED)
        self._program.store("i", place, modes.get(self._state.thread, GLOBAL))
        modes[self._state.thread] = mode

    def _capture_on(self, handle: int) -> Capture:
        require((stream := self._state.stream(handle)) in self._queues.captures, Status.ILLEGAL_STATE)
        return self._queues.captures[stream]
