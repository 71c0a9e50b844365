"""`torch.cuda`'s streams, events and graphs, on the absent GPU's queues."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from unrace.streams import clocks, graphs
from unrace.streams.queues import Queues
from unrace.virtual.shim.storages import CUDA
from unrace.virtual.timings import Milliseconds


class Event:
    queues: Queues  # of the machine that is installed; likewise below
    device, cuda_event = CUDA, 0

    def __init__(self, *args: Any, external: bool = False, **kwargs: Any) -> None:
        self._event, self._is_external = graphs.Event(), external

    def record(self, stream: "Stream | None" = None) -> None:
        on = self.queues.stream(stream.cuda_stream if stream else None)
        self.queues.record(self._event, on, is_external=self._is_external)

    def wait(self, stream: "Stream | None" = None) -> None:
        self.queues.wait(self.queues.stream(stream.cuda_stream if stream else None), self._event)

    def synchronize(self) -> None:
        self.queues.timeline.wait_on_host(self._event.clock)

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end: "Event") -> float:
        return Milliseconds()


class Stream:
    queues: Queues
    device, device_index, device_type, priority = CUDA, 0, 1, 0

    def __init__(self, *args: Any, stream_id: int | None = None, **kwargs: Any) -> None:
        self.cuda_stream = self.native_handle = self.stream_id = (
            self.queues.create() if stream_id is None else stream_id
        )
        self._outer: list[int] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.cuda_stream == self.cuda_stream

    def __hash__(self) -> int:
        return self.cuda_stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def __enter__(self) -> "Stream":
        self._outer.append(self.queues.current.handle)
        self.queues.current.handle = self.cuda_stream
        return self

    def __exit__(self, *_: object) -> None:
        self.queues.current.handle = self._outer.pop()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        _synchronize(self.queues, self.queues.stream(self.cuda_stream))

    def query(self) -> bool:
        self.synchronize()
        return True

    def is_capturing(self) -> bool:
        return self.queues.stream(self.cuda_stream) in self.queues.captures


class ExternalStream(Stream):
    def __init__(self, stream_ptr: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(stream_id=stream_ptr)


class Graph:
    queues: Queues

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._graph: graphs.Graph | None = None

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        self.queues.begin_capture(self.queues.stream())

    def capture_end(self) -> None:
        capture = self.queues.end_capture(self.queues.stream())
        if not capture.is_joined():
            raise RuntimeError("CUDA error: capturing stream has unjoined work")
        self._graph = capture.graph

    def replay(self) -> None:
        if self._graph is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        self.queues.launch_graph(self._graph, self.queues.stream())

    def reset(self) -> None:
        self._graph = None

    def pool(self, *_: object) -> None:
        """A captured tensor keeps its own memory, so pools and the like change nothing."""

    instantiate = register_generator_state = enable_debug_mode = pool


@contextmanager
def capturing(cuda_graph: Graph, pool: Any = None, stream: Stream | None = None, **_: Any) -> Iterator[None]:
    torch.cuda.synchronize()
    with stream or Stream():
        cuda_graph.capture_begin()
        try:
            yield
        finally:
            cuda_graph.capture_end()


class StreamContext:
    def __init__(self, stream: Stream | None) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        if self._stream:
            self._stream.__enter__()

    def __exit__(self, *_: object) -> None:
        if self._stream:
            self._stream.__exit__()


def _synchronize(queues: Queues, stream: clocks.Stream | None) -> None:
    if any(stream in (None, each) for each in queues.captures):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    queues.timeline.synchronize(stream)


def _set_stream(stream: Stream | None) -> None:
    if stream:
        stream.queues.current.handle = stream.cuda_stream


def for_any_device(original: type, ours: type) -> type:
    """`torch.Stream` and `torch.Event` are torch's own only if they name the CPU."""

    class Either(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            is_cpu = str(args[0] if args else kwargs.get("device")).startswith("cpu")
            return (
                ours(*args, **kwargs) if cls is either and not is_cpu else super().__call__(*args, **kwargs)
            )

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original) if cls is either else super().__instancecheck__(instance)

    either = Either(original.__name__, (original,), {"__module__": "torch"})
    return either


def members(queues: Queues) -> dict[str, Any]:
    """By their names in `torch.cuda`."""
    Event.queues = Stream.queues = Graph.queues = queues
    return {
        "Event": Event,
        "Stream": Stream,
        "ExternalStream": ExternalStream,
        "CUDAGraph": Graph,
        "StreamContext": StreamContext,
        "graph": capturing,
        "stream": lambda stream: StreamContext(stream),
        "current_stream": lambda device=None: Stream(stream_id=queues.current.handle),
        "default_stream": lambda device=None: Stream(stream_id=0),
        "set_stream": _set_stream,
        "synchronize": lambda device=None: _synchronize(queues, None),
        "is_current_stream_capturing": lambda: queues.stream() in queues.captures,
    }
