"""Executable graphs."""

from graphlib import CycleError

from unrace.streams.graphs import Graph
from unrace.virtual.cuda.calls import Refusal, Status, answers, require
from unrace.virtual.cuda.graphs.handles import Handles
from unrace.virtual.cuda.graphs.nesting import deep_copy
from unrace.virtual.cuda.state import Part, State
from unrace.virtual.cuda.tasks import Kind, Task, kind_of

_TOPOLOGY_CHANGED, _TYPE_CHANGED = 2, 3  # cudaGraphExecUpdateResult


class Instances(Part):
    def __init__(self, state: State, handles: Handles) -> None:
        super().__init__(state)
        self._handles = handles

    @answers("cudaGraphInstantiate cudaGraphInstantiateWithFlags cuGraphInstantiate")
    @answers("cuGraphInstantiateWithFlags")
    def instantiate(self, result: int, handle: int) -> None:
        try:
            (instance := deep_copy(self._handles.graph(handle))).in_order()
        except CycleError:
            raise Refusal from None
        self._handles.of(instance, result)

    @answers("cudaGraphInstantiateWithParams cuGraphInstantiateWithParams")
    def instantiate_with_outcome(self, result: int, graph: int, parameters: int) -> None:
        self.instantiate(result, graph)
        self._program.store("Qi", parameters + 16, 0, 0)

    @answers("cudaGraphExecUpdate cuGraphExecUpdate")
    def update(self, handle: int, graph: int, outcome: int) -> None:
        """Nodes are paired in the order of their making."""
        instance, new = self._handles.graph(handle), deep_copy(self._handles.graph(graph))
        change = _TOPOLOGY_CHANGED * (_edges(instance) != _edges(new))
        change = change or _TYPE_CHANGED * (_kinds(instance) != _kinds(new))
        self._program.store("i4x2Q", outcome, change, 0, 0)
        require(not change, Status.GRAPH_EXEC_UPDATE_FAILURE)
        instance.preludes = new.preludes
        for node, twin in zip(instance.nodes, new.nodes, strict=True):
            node.work = twin.work

    @answers("cudaGraphLaunch cuGraphLaunch")
    def launch(self, handle: int, stream: int) -> None:
        require(not self._state.failure, self._state.failure)
        instance, timeline = self._handles.graph(handle), self._gpu.queues.timeline
        self._state.submit(
            self._state.stream(stream), Task(Kind.GRAPH, lambda on: instance.launch(timeline, on))
        )

    @answers("cudaGraphUpload cuGraphUpload")
    def change_nothing(self) -> None:
        """This only tunes."""


def _edges(graph: Graph) -> list[list[int]]:
    position = {node: at for at, node in enumerate(graph.nodes)}
    return [sorted(position[each] for each in node.needs) for node in graph.nodes]


def _kinds(graph: Graph) -> list[Kind]:
    return [kind_of(node.work) for node in graph.nodes]
