"""Nodes that launch graphs of their own: child graphs, and the bodies of conditional nodes.

A condition is four bytes of device memory, and its handle is their address.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from unrace.streams.clocks import Clocks, Stream
from unrace.streams.graphs import Graph
from unrace.virtual.cuda.tasks import Kind, Task

IF, WHILE, SWITCH = range(3)  # cudaGraphConditionalNodeType


@dataclass(frozen=True)
class Bodies:
    """`choose` yields the position of each graph to launch, once the one before has run."""

    clocks: Clocks
    graphs: tuple[Graph, ...]
    choose: Callable[[Stream], Iterator[int]] = lambda _: iter((0,))

    def __call__(self, on: Stream) -> None:
        for position in self.choose(on):
            if position < len(self.graphs):
                self.graphs[position].launch(self.clocks, on)


def chosen(kind: int, condition: Callable[[Stream], int]) -> Callable[[Stream], Iterator[int]]:
    def choose(on: Stream) -> Iterator[int]:
        if kind != WHILE:
            yield condition(on) if kind == SWITCH else int(not condition(on))
        while kind == WHILE and condition(on):
            yield 0

    return choose


def child(clocks: Clocks, graph: Graph) -> Task:
    return Task(Kind.GRAPH, Bodies(clocks, (deep_copy(graph),)))


def deep_copy(graph: Graph) -> Graph:
    copied = graph.copy()
    for node in copied.nodes:
        if isinstance(task := node.work, Task) and isinstance(task.run, Bodies):
            node.work = replace(task, run=replace(task.run, graphs=tuple(map(deep_copy, task.run.graphs))))
    return copied
