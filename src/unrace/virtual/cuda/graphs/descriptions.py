"""From the structures in which a program describes a node, to the node's task."""

import struct
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from unrace.sources.cuda.shapes import Shape
from unrace.streams.clocks import Stream
from unrace.streams.graphs import Graph
from unrace.streams.uses import View
from unrace.virtual.cuda.calls import Int, answers, require
from unrace.virtual.cuda.graphs import nesting
from unrace.virtual.cuda.graphs.handles import Handles
from unrace.virtual.cuda.parts.allocations import Allocations
from unrace.virtual.cuda.parts.copies import Copies, Rows
from unrace.virtual.cuda.parts.launches import Launches
from unrace.virtual.cuda.parts.pools import Pools
from unrace.virtual.cuda.parts.streams import Streams
from unrace.virtual.cuda.state import Part, State
from unrace.virtual.cuda.tasks import Kind, Task

KERNEL_LAYOUT, FILL_LAYOUT = "Q7I4x2Q", "2Q2I2Q"
_HEADER_BYTES = 16  # before the parameters of a node of any kind; and before a copy's among those
_SIZE_OFFSET = 104  # in cudaMemAllocNodeParams, where the address follows
_ASSIGNS_DEFAULT = 1
_CONDITION = View(0, (4,))


class Descriptions(Part):
    """Each reader takes the words that end a call, and the task that the new one replaces."""

    def __init__(
        self, state: State, handles: Handles, parts: tuple[Allocations, Copies, Launches, Pools, Streams]
    ) -> None:
        super().__init__(state)
        self._handles, self._timeline = handles, state.queues.timeline
        self._allocations, self._copies, self._launches, self._pools, self._streams = parts

    def read(self, form: str, words: tuple[int, ...], old: Task | None = None) -> Task:
        """`form` is the part of a call's name that says what it describes."""
        first, copies = words[0], self._copies
        readers: dict[str, Callable[[], Task]] = {
            "Kernel": lambda: self._kernel(first, old),
            "Memcpy": lambda: copies.copying(*copies.described(first)),
            "Memcpy1D": lambda: copies.copying(Rows(first, words[2]), Rows(words[1], words[2])),
            "MemcpyToSymbol": lambda: copies.copying(copies.symbol(first, *words[2:4]), Rows(*words[1:3])),
            "MemcpyFromSymbol": lambda: copies.copying(Rows(first, words[2]), copies.symbol(*words[1:4])),
            "Memset": lambda: self._fill(first),
            "Host": lambda: self._streams.calling(*self._program.load("2Q", first)),
            "ChildGraph": lambda: nesting.child(self._timeline, self._handles.graph(first)),
            "Empty": lambda: Task(Kind.EMPTY, lambda _: None),
            "EventWait": lambda: self._streams.waiting(first),
            "EventRecord": lambda: self._streams.recording(first),
            "MemAlloc": lambda: self._allocation(first),
            "MemFree": lambda: self._pools.freeing(first),
            "": lambda: self._any(first, old),
        }
        return readers[form]()

    @answers("cudaGraphConditionalHandleCreate")
    def create_condition(self, result: int, graph: int, default: Int, flags: Int) -> None:
        block = self._allocations.new_block(4)

        def assign(_: Stream) -> None:
            block.contents()[:] = np.frombuffer(struct.pack("<i", default), np.uint8)
            block.was_written(None, is_whole=True)

        if flags & _ASSIGNS_DEFAULT:
            self._handles.graph(graph).preludes.append(assign)
        self._program.store("Q", result, block.address)

    @answers("cuGraphConditionalHandleCreate")
    def create_condition_in_context(
        self, result: int, graph: int, _context: int, default: Int, flags: Int
    ) -> None:
        self.create_condition(result, graph, default, flags)

    def _any(self, description: int, old: Task | None) -> Task:
        (kind,), rest = self._program.load("i", description), description + _HEADER_BYTES
        in_place = {Kind.KERNEL: "Kernel", Kind.FILL: "Memset", Kind.HOST: "Host", Kind.ALLOCATE: "MemAlloc"}
        in_word = {Kind.GRAPH: "ChildGraph", Kind.WAIT: "EventWait", Kind.RECORD: "EventRecord"}
        in_word |= {Kind.FREE: "MemFree", Kind.EMPTY: "Empty"}
        if kind in in_place:
            return self.read(in_place[kind], (rest,), old)
        if kind in in_word:
            return self.read(in_word[kind], self._program.load("Q", rest))
        if kind == Kind.COPY:
            return self.read("Memcpy", (rest + _HEADER_BYTES,))
        if kind == Kind.CONDITIONAL:
            return self._conditional(rest)
        raise NotImplementedError(f"nodes of type {kind} are not modelled")

    def _kernel(self, description: int, old: Task | None) -> Task:
        handle, *sizes, smem, values, extra = self._program.load(KERNEL_LAYOUT, description)
        handle = handle or self._program.load("Q", description + struct.calcsize(KERNEL_LAYOUT))[0]
        shapes = [new := Shape.configured(sizes[:3], sizes[3:], smem, {})]
        if old and old.kind == Kind.KERNEL:  # Its attributes stay.
            shapes = [replace(each, grid=new.grid, block=new.block, smem=smem) for each in old.detail.shapes]
        return self._launches.launching(handle, shapes, values, extra)

    def _fill(self, description: int) -> Task:
        target, pitch, value, size, width, rows = self._program.load(FILL_LAYOUT, description)
        require(size in (1, 2, 4))
        return self._copies.filling(Rows(target, width * size, rows, pitch), value, size)

    def _allocation(self, description: int) -> Task:
        require(size := self._program.load("Q", description + _SIZE_OFFSET)[0])
        task = self._pools.allocating(size)
        self._program.store("Q", description + _SIZE_OFFSET + 8, task.detail)
        return task

    def _conditional(self, description: int) -> Task:
        handle, kind, size = self._program.load("Q2I", description)
        require(0 < size <= {nesting.IF: 2, nesting.WHILE: 1, nesting.SWITCH: size}.get(kind, 0))
        block, operation = self._allocations.starting_at(handle), self._state.operation()

        def condition(on: Stream) -> int:
            self._state.touch(on, operation, [(block, _CONDITION, False)])
            if block.uncomputed:
                self._gpu.read(f"the condition of a graph's node, which is {block.uncomputed}")
            return int.from_bytes(block.contents().tobytes(), "little")

        graphs = tuple(Graph() for _ in range(size))
        self._program.store("Q", description + 16, self._handles.array(graphs))
        return Task(Kind.CONDITIONAL, nesting.Bodies(self._timeline, graphs, nesting.chosen(kind, condition)))
