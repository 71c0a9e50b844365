"""Memory that is allocated and freed in a stream's order, or by a graph's nodes."""

from dataclasses import dataclass, field

from unrace.streams.clocks import Stream
from unrace.streams.uses import ALLOCATION, Operation, View
from unrace.virtual.cuda.calls import Int, answers, require
from unrace.virtual.cuda.parts.allocations import Allocations
from unrace.virtual.cuda.state import Part, State
from unrace.virtual.cuda.tasks import Kind, Task
from unrace.virtual.memory import Block

_THRESHOLD, _RESERVED, _RESERVED_PEAK, _USED, _USED_PEAK = range(4, 9)  # cudaMemPoolAttr; the rest are ints
_READ_WRITE, _ON_DEVICE = 3, 1  # cudaMemAccessFlags and cudaMemLocationType


@dataclass(eq=False)
class Pool:
    """It reserves no more than is in use."""

    settings: dict[int, int] = field(default_factory=lambda: {1: 1, 2: 1, 3: 1, _THRESHOLD: 0})
    used_bytes: int = 0
    peak_bytes: int = 0


class Pools(Part):
    def __init__(self, state: State, allocations: Allocations) -> None:
        super().__init__(state)
        self._allocations, self._of_graphs = allocations, Pool()
        self._handles: dict[str, int] = {}
        self._live: dict[Block, Pool] = {}
        allocations.on_release = self._released

    @answers("cudaMallocAsync cuMemAllocAsync")
    def allocate(self, result: int, size: int, stream: int) -> None:
        self.allocate_from(result, size, self._named("current"), stream)

    @answers("cudaMallocFromPoolAsync cuMemAllocFromPoolAsync")
    def allocate_from(self, result: int, size: int, pool: int, stream: int) -> None:
        on, address = self._state.stream(stream), 0
        if size:
            task = self.allocating(
                size, None if on in self._gpu.queues.captures else self._state.find(pool, Pool)
            )
            self._state.submit(on, task)
            address = task.detail
        self._program.store("Q", result, address)

    @answers("cudaFreeAsync cuMemFreeAsync")
    def free(self, address: int, stream: int) -> None:
        if address:
            self._state.submit(self._state.stream(stream), self.freeing(address))

    def allocating(self, size: int, pool: Pool | None = None) -> Task:
        """It counts as a write, since until then the memory may be another allocation's.

        The address, which is its detail, is known at once and is the same in every launch of a graph.
        """
        block, owner = self._allocations.new_block(size), pool or self._of_graphs
        operation = Operation(ALLOCATION, self._state.site())
        if not pool:
            self._state.of_graphs.add(block)

        def allocate(on: Stream) -> None:
            self._allocations.revive(block)
            if block not in self._live:
                self._live[block] = owner
                owner.used_bytes += size
                owner.peak_bytes = max(owner.peak_bytes, owner.used_bytes)
            self._state.touch(on, operation, [(block, View(0, (size,)), True)])

        return Task(Kind.ALLOCATE, allocate, block.address)

    def freeing(self, address: int) -> Task:
        """It counts as a write, since the memory may be handed out again at once."""
        block, operation = self._allocations.starting_at(address), self._state.operation()

        def free(on: Stream) -> None:
            self._state.touch(on, operation, [(block, View(0, (block.size_bytes,)), True)])
            self._allocations.release(block)

        return Task(Kind.FREE, free, address)

    @answers("cudaDeviceGetDefaultMemPool cuDeviceGetDefaultMemPool", name="default")
    @answers("cudaDeviceGetMemPool cuDeviceGetMemPool", name="current")
    def device_pool(self, result: int, *, name: str) -> None:
        self._program.store("Q", result, self._named(name))

    @answers("cudaDeviceSetMemPool cuDeviceSetMemPool")
    def choose(self, _device: int, pool: int) -> None:
        self._state.find(pool, Pool)
        self._handles["current"] = pool

    @answers("cudaMemPoolCreate cuMemPoolCreate")
    def create(self, result: int, properties: int) -> None:
        if self._program.load("3i", properties)[2] != _ON_DEVICE:
            raise NotImplementedError("only pools of device memory are modelled")
        self._state.handle(Pool(), result)

    @answers("cudaMemPoolDestroy cuMemPoolDestroy")
    def destroy(self, pool: int) -> None:
        require(pool != self._named("default") and self._state.find(pool, Pool))
        del self._state.objects[pool]
        self._handles = {name: each for name, each in self._handles.items() if each != pool}

    @answers("cudaMemPoolSetAttribute cuMemPoolSetAttribute")
    def set_attribute(self, handle: int, attribute: Int, value: int) -> None:
        pool = self._state.find(handle, Pool)
        if attribute in (_RESERVED_PEAK, _USED_PEAK):
            pool.peak_bytes = pool.used_bytes
        else:
            require(attribute in pool.settings)
            (pool.settings[attribute],) = self._program.load(_layout(attribute), value)

    @answers("cudaMemPoolGetAttribute cuMemPoolGetAttribute")
    def attribute(self, handle: int, attribute: Int, result: int) -> None:
        pool = self._state.find(handle, Pool)
        known = pool.settings | dict.fromkeys((_RESERVED, _USED), pool.used_bytes)
        known |= dict.fromkeys((_RESERVED_PEAK, _USED_PEAK), pool.peak_bytes)
        require(attribute in known)
        self._program.store(_layout(attribute), result, known[attribute])

    @answers("cudaMemPoolGetAccess cuMemPoolGetAccess")
    def access(self, result: int) -> None:
        self._program.store("i", result, _READ_WRITE)

    @answers("cudaDeviceGetGraphMemAttribute cuDeviceGetGraphMemAttribute")
    def graph_memory(self, _device: int, attribute: Int, result: int) -> None:
        """The odd attributes are peaks."""
        pool = self._of_graphs
        self._program.store("Q", result, pool.peak_bytes if attribute % 2 else pool.used_bytes)

    @answers("cudaDeviceSetGraphMemAttribute cuDeviceSetGraphMemAttribute")
    def reset_graph_peak(self) -> None:
        self._of_graphs.peak_bytes = self._of_graphs.used_bytes

    @answers("cudaMemPoolTrimTo cuMemPoolTrimTo cudaMemPoolSetAccess cuMemPoolSetAccess")
    @answers("cudaDeviceGraphMemTrim cuDeviceGraphMemTrim")
    def change_nothing(self) -> None:
        """Nothing is held back, and there is no other device."""

    def _named(self, name: str) -> int:
        if "default" not in self._handles:
            self._handles["default"] = self._state.handle(Pool())
        return self._handles.get(name, self._handles["default"])

    def _released(self, block: Block) -> None:
        if pool := self._live.pop(block, None):
            pool.used_bytes -= block.size_bytes


def _layout(attribute: int) -> str:
    return "Q" if attribute >= _THRESHOLD else "i"
