"""CUDA graphs made by stream capture: the work is kept, and each launch of the graph does it anew."""

from collections.abc import Callable
from dataclasses import dataclass, field

from unrace.streams.clocks import Clock, Clocks, Stream

Work = Callable[[Stream], object]


@dataclass(eq=False)
class Event:
    """One that was last recorded in a capture belongs to that `graph`, where it has a `stand_in`."""

    clock: Clock = field(default_factory=dict)
    graph: "Graph | None" = None
    stand_in: "Event | None" = None


class Graph:
    """Each captured stream becomes a branch, which forks from the launch's stream and joins it again."""

    def __init__(self) -> None:
        self.nodes: list[tuple[Stream, Work]] = []
        self._branches: dict[Stream, Stream] = {}

    def add(self, captured: Stream, work: Work) -> None:
        if captured not in self._branches:
            self._branches[captured] = Stream(f"{captured.name} of a graph")
        self.nodes.append((self._branches[captured], work))

    def launch(self, clocks: Clocks, stream: Stream) -> None:
        start = clocks.record(stream)
        for branch in self._branches.values():
            clocks.wait(branch, start)
        for branch, work in self.nodes:
            work(branch)
        for branch in self._branches.values():
            clocks.wait(stream, clocks.record(branch))
