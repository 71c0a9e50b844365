"""CUDA graphs: the work is kept, and each launch of the graph does it anew."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from unrace.streams.clocks import Clock, Clocks, Stream

Work = Callable[[Stream], object]


@dataclass(eq=False)
class Event:
    """One that was last recorded in a capture belongs to that `graph`, where it has a `stand_in`."""

    clock: Clock = field(default_factory=dict)
    graph: "Graph | None" = None
    stand_in: "Event | None" = None


@dataclass(eq=False)
class Node:
    """It runs on `branch`, after the nodes that it `needs`. An edge only orders others."""

    branch: Stream
    needs: Sequence["Node"] = ()
    is_edge: bool = False


class Graph:
    """Its branches fork from the launch's stream, and join it again. Each captured stream becomes one."""

    def __init__(self) -> None:
        self.nodes: dict[Node, Work] = {}
        self._branches: dict[Stream, Stream] = {}

    def add(self, captured: Stream, work: Work, *, is_edge: bool = False) -> None:
        if captured not in self._branches:
            self._branches[captured] = Stream(f"{captured.name} of a graph")
        self.nodes[Node(self._branches[captured], is_edge=is_edge)] = work

    def add_after(self, needs: Sequence[Node], work: Work) -> Node:
        self.nodes[node := Node(Stream(f"node {len(self.nodes) + 1} of a graph"), needs)] = work
        return node

    def copy(self) -> "Graph":
        copied = Graph()
        copied.nodes = dict(self.nodes)
        return copied

    def launch(self, clocks: Clocks, stream: Stream) -> None:
        start, branches = clocks.record(stream), {node.branch for node in self.nodes}
        for branch in branches:
            clocks.wait(branch, start)
        for node, work in self.nodes.items():
            for needed in node.needs:
                clocks.wait(node.branch, clocks.record(needed.branch))
            work(node.branch)
        for branch in branches:
            clocks.wait(stream, clocks.record(branch))
