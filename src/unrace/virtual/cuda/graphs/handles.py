"""The handles of graphs and of their nodes. A captured node gets one only when the program asks for it."""

from collections.abc import Sequence

from unrace.streams.graphs import Graph, Node
from unrace.virtual.cuda.calls import Refusal
from unrace.virtual.cuda.state import Object, State

_EDGE_BYTES = 8


class Handles:
    def __init__(self, state: State) -> None:
        self._state, self._program = state, state.program
        self._handles: dict[Graph | Node, int] = {}

    def of(self, thing: Graph | Node, result: int = 0) -> int:
        if thing not in self._handles:
            self._handles[thing] = self._state.handle(thing)
        self._program.store("Q", result, self._handles[thing])
        return self._handles[thing]

    def forget(self, thing: Graph | Node) -> None:
        for each in (thing, *getattr(thing, "nodes", ())):
            self._state.objects.pop(self._handles.pop(each, 0), None)

    def graph(self, handle: int) -> Graph:
        return self._find(handle, Graph)

    def node(self, handle: int) -> Node:
        return self._find(handle, Node)

    def owner(self, node: Node) -> Graph:
        return next(each for each in self._handles if isinstance(each, Graph) and node in each.nodes)

    def nodes(self, address: int, count: int, edges: int = 0) -> list[Node]:
        """From an array of handles, with one of `cudaGraphEdgeData` beside it."""
        if edges and any(self._program.read(edges, _EDGE_BYTES * count)):
            raise NotImplementedError("programmatic edges are only modelled where a capture makes them")
        return [self.node(each) for each in self._program.load(f"{count}Q", address)] if count else []

    def store_lists(self, lists: Sequence[tuple[int, Sequence[Node]]], edges: int, count: int) -> None:
        """Each list goes to its address, if it has one. `count` holds the room, and gets their length."""
        length = len(lists[0][1])
        if lists[0][0]:
            (room,) = self._program.load("Q", count)
            for address, nodes in lists:
                handles = [*map(self.of, nodes[:room]), *[0] * (room - length)]
                self._program.store(f"{room}Q", address, *handles)
            self._program.store(f"{_EDGE_BYTES * room}x", edges)
            length = min(length, room)
        self._program.store("Q", count, length)

    def array(self, things: Sequence[Graph | Node]) -> int:
        """The address of their handles, in memory that lasts."""
        address = self._program.map(8 * len(things) + 8)
        self._program.store(f"{len(things)}Q", address, *map(self.of, things))
        return address

    def _find(self, handle: int, kind: type[Object]) -> Object:
        if not isinstance(found := self._state.objects.get(handle), kind):
            raise Refusal
        return found
