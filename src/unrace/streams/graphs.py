"""CUDA graphs: the work is kept, and each launch of the graph does it anew."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter

from unrace.streams.clocks import Clock, Clocks, Stream

Work = Callable[[Stream], object]


@dataclass(eq=False)
class Node:
    """It runs after the nodes that it `needs`. `captured_on` is the stream that its work was given to."""

    work: Work
    needs: list["Node"] = field(default_factory=list)
    captured_on: Stream | None = None
    is_enabled: bool = True


class Graph:
    """Its branches fork from the launch's stream, and join it again.

    Once it has been launched, only its nodes' work may change. A copy knows its nodes by their `originals`.
    `preludes` run before any node. `kept` is memory that its kernels know only by address.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.preludes: list[Work] = []
        self.kept: list[object] = []
        self.originals: dict[Node, Node] = {}
        self._branches: dict[Node, Stream] = {}
        self._last_launch: Clock = {}

    def add(self, work: Work, needs: Iterable[Node], captured_on: Stream | None = None) -> Node:
        self.nodes.append(node := Node(work, list(needs), captured_on))
        return node

    def copy(self) -> "Graph":
        copied = Graph()
        twins = copied.originals = {node: replace(node) for node in self.nodes}
        copied.nodes, copied.preludes = list(twins.values()), list(self.preludes)
        copied.kept = self.kept
        for node in copied.nodes:
            node.needs = [twins[each] for each in node.needs]
        return copied

    def in_order(self) -> list[Node]:
        """That of their making, if the edges allow it. Raises `CycleError` if they allow none."""
        position = {node: at for at, node in enumerate(self.nodes)}
        if all(position[needed] < position[node] for node in self.nodes for needed in node.needs):
            return self.nodes
        return list(TopologicalSorter({node: node.needs for node in self.nodes}).static_order())

    def launch(self, clocks: Clocks, stream: Stream) -> None:
        """It follows its own earlier launches, whatever streams those had."""
        self._branches = self._branches or self._cut_into_branches()
        clocks.wait(stream, self._last_launch)
        for work in self.preludes:
            work(stream)
        start, ends = clocks.record(stream), dict[Node, Clock]()
        for node, branch in self._branches.items():
            others = [ends[each] for each in node.needs if self._branches[each] is not branch]
            for clock in others if node.needs else [start]:
                clocks.wait(branch, clock)
            if node.is_enabled:
                node.work(branch)
            ends[node] = clocks.record(branch)
        for branch in set(self._branches.values()):
            clocks.wait(stream, clocks.record(branch))
        self._last_launch = clocks.record(stream)

    def _cut_into_branches(self) -> dict[Node, Stream]:
        """A branch is a chain of nodes from one stream, so a dependent launch overlaps as it would there."""
        branches, ends = dict[Node, Stream](), set[Node]()
        for node in self.in_order():
            continued = (each for each in node.needs if each in ends and each.captured_on is node.captured_on)
            if before := next(continued, None):
                ends.remove(before)
                branches[node] = branches[before]
            else:
                name = node.captured_on.name if node.captured_on else f"branch {len(ends) + 1}"
                branches[node] = Stream(f"{name} of a graph")
            ends.add(node)
        return branches


class Capture:
    """A graph in the making. `tails` holds the nodes that each stream's next one will need."""

    def __init__(self, origin: Stream, graph: Graph, needs: Iterable[Node]) -> None:
        self.origin, self.graph, self.tails = origin, graph, {origin: list(needs)}
        self.is_spoilt = False  # by a call that a capture forbids
        self._first = len(graph.nodes)

    def add(self, stream: Stream, work: Work) -> None:
        self.tails[stream] = [self.graph.add(work, self.tails[stream], stream)]

    def wait(self, stream: Stream, nodes: Iterable[Node]) -> None:
        self.tails[stream] = list(dict.fromkeys((*self.tails.get(stream, ()), *nodes)))

    def is_joined(self) -> bool:
        """Whether the stream that began it has waited for the work of all the others."""
        reached = set(self.tails[self.origin])
        for node in reversed(self.graph.nodes[self._first :]):
            if node in reached or node.captured_on is self.origin:
                reached.update((node, *node.needs))
        captured = set(self.graph.nodes[self._first :])
        return all(node in reached for tail in self.tails.values() for node in tail if node in captured)


@dataclass(eq=False)
class Event:
    """One that was last recorded in a `capture` stands for the `nodes` before it there."""

    clock: Clock = field(default_factory=dict)
    capture: Capture | None = None
    nodes: list[Node] = field(default_factory=list)
