"""CUDA graphs made by stream capture. All streams count as one."""

from collections.abc import Callable, Mapping

from unrace.programs.native.channel import Channel, Refusal, Status
from unrace.programs.native.memory import Block, Memory

Work = Callable[[], object]


class Graphs:
    """A graph's handle, and that of its instances, is its position counted from 1."""

    def __init__(self, program: Channel, memory: Memory) -> None:
        self._program, self._memory = program, memory
        self._graphs: list[list[Work]] = []
        self._before: dict[Block, bytes | None] = {}
        self._is_capturing = False

    def calls(self) -> Mapping[str, Callable[..., int | None]]:
        return {
            "cudaStreamBeginCapture": self._begin,
            "cudaStreamEndCapture": self._end,
            "cudaStreamIsCapturing": lambda _, result: self._program.store("i", result, self._is_capturing),
            **dict.fromkeys(("cudaGraphInstantiate", "cudaGraphInstantiateWithFlags"), self._instantiate),
            "cudaGraphLaunch": self._launch,
        }

    def run(self, work: Work) -> None:
        """Work that is being captured runs now as well, since its stream may not be the capturing one."""
        if self._is_capturing:
            self._graphs[-1].append(work)
        work()

    def _begin(self) -> None:
        self._graphs.append([])
        self._is_capturing = True
        self._before = self._memory.device_contents()

    def _end(self, _stream: int, result: int) -> None:
        """What the captured work changed is unknown until the graph is launched."""
        self._is_capturing = False
        after = self._memory.device_contents()
        self._memory.spoil((block for block in after if after[block] != self._before.get(block)), "a graph")
        self._program.store("Q", result, len(self._graphs))

    def _instantiate(self, result: int, graph: int) -> None:
        self._program.store("Q", result, graph)

    def _launch(self, graph: int) -> None:
        if not 0 < graph <= len(self._graphs):
            raise Refusal(Status.cudaErrorInvalidValue)
        for work in list(self._graphs[graph - 1]):
            self.run(work)
