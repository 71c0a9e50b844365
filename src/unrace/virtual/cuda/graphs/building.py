"""A graph's nodes and edges: adding, changing and listing them."""

import re
from dataclasses import replace

from unrace.sources.cuda.shapes import CLUSTER_DIMENSION, COOPERATIVE
from unrace.streams.graphs import Graph, Node
from unrace.virtual.cuda.calls import Int, Refusal, answers, require
from unrace.virtual.cuda.graphs.descriptions import FILL_LAYOUT, KERNEL_LAYOUT, Descriptions
from unrace.virtual.cuda.graphs.handles import Handles
from unrace.virtual.cuda.graphs.nesting import Bodies, deep_copy
from unrace.virtual.cuda.parts.launches import Launches
from unrace.virtual.cuda.state import Part, State
from unrace.virtual.cuda.tasks import Kind, Task, kind_of

_FORM = re.compile(r"cu(?:da)?Graph(?:Add|Exec)?(\w*?)Node(?:SetParams|SetEvent)?(\w*)")
_TUNING = {1, 3, 5, 8, 9, 10, 14}  # cudaLaunchAttributeID


class Building(Part):
    def __init__(
        self, state: State, handles: Handles, descriptions: Descriptions, launches: Launches
    ) -> None:
        super().__init__(state)
        self._handles, self._descriptions, self._launches = handles, descriptions, launches

    @answers("cudaGraphCreate cuGraphCreate")
    def create(self, result: int) -> None:
        self._handles.of(Graph(), result)

    @answers("cudaGraphClone cuGraphClone")
    def clone(self, result: int, graph: int) -> None:
        self._handles.of(deep_copy(self._handles.graph(graph)), result)

    @answers("cudaGraphDestroy cuGraphDestroy cudaGraphExecDestroy cuGraphExecDestroy")
    def destroy(self, graph: int) -> None:
        self._handles.forget(self._handles.graph(graph))

    @answers("cudaGraphAddKernelNode cuGraphAddKernelNode cudaGraphAddHostNode cuGraphAddHostNode")
    @answers("cudaGraphAddMemcpyNode cuGraphAddMemcpyNode cudaGraphAddMemsetNode cuGraphAddMemsetNode")
    @answers("cudaGraphAddMemcpyNode1D cudaGraphAddMemcpyNodeToSymbol cudaGraphAddMemcpyNodeFromSymbol")
    @answers("cudaGraphAddChildGraphNode cuGraphAddChildGraphNode cudaGraphAddEmptyNode cuGraphAddEmptyNode")
    @answers("cudaGraphAddEventRecordNode cuGraphAddEventRecordNode")
    @answers("cudaGraphAddEventWaitNode cuGraphAddEventWaitNode")
    @answers("cudaGraphAddMemAllocNode cuGraphAddMemAllocNode cudaGraphAddMemFreeNode cuGraphAddMemFreeNode")
    def add(self, result: int, graph: int, after: int, count: int, *words: int) -> None:
        self._add(result, graph, self._handles.nodes(after, count), words)

    @answers("cudaGraphAddNode cuGraphAddNode")
    def add_any(self, result: int, graph: int, after: int, *rest: int) -> None:
        edges, count, description = rest[:3] if self._state.is_revised() else (0, *rest[:2])
        self._add(result, graph, self._handles.nodes(after, count, edges), (description,))

    @answers("cudaGraphKernelNodeSetParams cuGraphKernelNodeSetParams cudaGraphNodeSetParams")
    @answers("cudaGraphMemcpyNodeSetParams cuGraphMemcpyNodeSetParams cudaGraphMemcpyNodeSetParams1D")
    @answers("cudaGraphMemcpyNodeSetParamsToSymbol cudaGraphMemcpyNodeSetParamsFromSymbol")
    @answers("cudaGraphMemsetNodeSetParams cuGraphMemsetNodeSetParams cuGraphNodeSetParams")
    @answers("cudaGraphHostNodeSetParams cuGraphHostNodeSetParams")
    @answers("cudaGraphEventRecordNodeSetEvent cuGraphEventRecordNodeSetEvent")
    @answers("cudaGraphEventWaitNodeSetEvent cuGraphEventWaitNodeSetEvent")
    def change(self, node: int, *words: int) -> None:
        self._change(self._handles.node(node), words)

    @answers("cudaGraphExecKernelNodeSetParams cuGraphExecKernelNodeSetParams cudaGraphExecNodeSetParams")
    @answers("cudaGraphExecMemcpyNodeSetParams cuGraphExecMemcpyNodeSetParams cuGraphExecNodeSetParams")
    @answers("cudaGraphExecMemcpyNodeSetParams1D cudaGraphExecMemcpyNodeSetParamsToSymbol")
    @answers("cudaGraphExecMemcpyNodeSetParamsFromSymbol")
    @answers("cudaGraphExecMemsetNodeSetParams cuGraphExecMemsetNodeSetParams")
    @answers("cudaGraphExecHostNodeSetParams cuGraphExecHostNodeSetParams")
    @answers("cudaGraphExecChildGraphNodeSetParams cuGraphExecChildGraphNodeSetParams")
    @answers("cudaGraphExecEventRecordNodeSetEvent cuGraphExecEventRecordNodeSetEvent")
    @answers("cudaGraphExecEventWaitNodeSetEvent cuGraphExecEventWaitNodeSetEvent")
    def change_in_instance(self, instance: int, node: int, *words: int) -> None:
        self._change(self._twin(instance, node), words)

    @answers("cudaGraphNodeSetEnabled cuGraphNodeSetEnabled")
    def enable(self, instance: int, node: int, is_enabled: Int) -> None:
        self._twin(instance, node).is_enabled = bool(is_enabled)

    @answers("cudaGraphNodeGetEnabled cuGraphNodeGetEnabled")
    def is_enabled(self, instance: int, node: int, result: int) -> None:
        self._program.store("I", result, self._twin(instance, node).is_enabled)

    @answers("cudaGraphNodeFindInClone cuGraphNodeFindInClone")
    def find_in_clone(self, result: int, node: int, clone: int) -> None:
        self._handles.of(self._twin(clone, node), result)

    @answers("cudaGraphKernelNodeSetAttribute cuGraphKernelNodeSetAttribute")
    def set_attribute(self, node: int, attribute: Int, value: int) -> None:
        if attribute in _TUNING:
            return
        if attribute not in (COOPERATIVE, CLUSTER_DIMENSION):
            raise NotImplementedError(f"launch attribute {attribute} is not modelled")
        call, words = self._task(node, Kind.KERNEL).detail, self._program.load("3I", value)
        shapes = [
            replace(each, cooperative=bool(words[0]))
            if attribute == COOPERATIVE
            else replace(each, cluster=words)
            for each in call.shapes
        ]
        self._handles.node(node).work = self._launches.task(call._replace(shapes=shapes))

    @answers("cudaGraphDestroyNode cuGraphDestroyNode")
    def remove(self, handle: int) -> None:
        nodes = self._handles.owner(node := self._handles.node(handle)).nodes
        nodes.remove(node)
        for each in nodes:
            each.needs = [needed for needed in each.needs if needed is not node]
        self._handles.forget(node)

    @answers("cudaGraphAddDependencies cuGraphAddDependencies", adds=True)
    @answers("cudaGraphRemoveDependencies cuGraphRemoveDependencies", adds=False)
    def change_edges(self, _graph: int, sources: int, targets: int, *rest: int, adds: bool) -> None:
        edges, count = rest[:2] if self._state.is_revised() else (0, rest[0])
        pairs = zip(*(self._handles.nodes(each, count, edges) for each in (sources, targets)), strict=True)
        for source, target in pairs:
            require((source in target.needs) != adds and source is not target)
            (target.needs.append if adds else target.needs.remove)(source)

    @answers("cudaGraphGetNodes cuGraphGetNodes", only_roots=False)
    @answers("cudaGraphGetRootNodes cuGraphGetRootNodes", only_roots=True)
    def list_nodes(self, graph: int, result: int, count: int, *, only_roots: bool) -> None:
        nodes = [each for each in self._handles.graph(graph).nodes if not (only_roots and each.needs)]
        self._handles.store_lists([(result, nodes)], 0, count)

    @answers("cudaGraphGetEdges cuGraphGetEdges")
    def list_edges(self, graph: int, sources: int, targets: int, *rest: int) -> None:
        pairs = [(needed, node) for node in self._handles.graph(graph).nodes for needed in node.needs]
        lists = [(sources, [each for each, _ in pairs]), (targets, [each for _, each in pairs])]
        self._handles.store_lists(lists, *self._edges_and_count(rest))

    @answers("cudaGraphNodeGetDependencies cuGraphNodeGetDependencies")
    def list_needs(self, node: int, result: int, *rest: int) -> None:
        self._handles.store_lists([(result, self._handles.node(node).needs)], *self._edges_and_count(rest))

    @answers("cudaGraphNodeGetDependentNodes cuGraphNodeGetDependentNodes")
    def list_dependents(self, handle: int, result: int, *rest: int) -> None:
        node = self._handles.node(handle)
        dependents = [each for each in self._handles.owner(node).nodes if node in each.needs]
        self._handles.store_lists([(result, dependents)], *self._edges_and_count(rest))

    @answers("cudaGraphNodeGetType cuGraphNodeGetType")
    def kind(self, node: int, result: int) -> None:
        self._program.store("i", result, kind_of(self._handles.node(node).work))

    @answers("cudaGraphKernelNodeGetParams cuGraphKernelNodeGetParams")
    def describe_kernel(self, node: int, result: int) -> None:
        handle, (shape, *_), parameters, _ = self._task(node, Kind.KERNEL).detail
        room = max(map(len, parameters), default=0) // 64 * 64 + 64
        values = self._program.map((room + 8) * len(parameters) + 8)
        table = values + room * len(parameters)
        for at, data in enumerate(parameters):
            self._program.write(values + room * at, data)
            self._program.store("Q", table + 8 * at, values + room * at)
        self._program.store(KERNEL_LAYOUT, result, handle, *shape.grid, *shape.block, shape.smem, table, 0)

    @answers("cudaGraphMemsetNodeGetParams cuGraphMemsetNodeGetParams")
    def describe_fill(self, node: int, result: int) -> None:
        rows, value, size = self._task(node, Kind.FILL).detail
        fields = rows.address, rows.pitch, value, size, rows.width // size, rows.height
        self._program.store(FILL_LAYOUT, result, *fields)

    @answers("cudaGraphHostNodeGetParams cuGraphHostNodeGetParams")
    def describe_host_function(self, node: int, result: int) -> None:
        self._program.store("2Q", result, *self._task(node, Kind.HOST).detail)

    @answers("cudaGraphEventRecordNodeGetEvent cuGraphEventRecordNodeGetEvent", kind=Kind.RECORD)
    @answers("cudaGraphEventWaitNodeGetEvent cuGraphEventWaitNodeGetEvent", kind=Kind.WAIT)
    @answers("cudaGraphMemFreeNodeGetParams cuGraphMemFreeNodeGetParams", kind=Kind.FREE)
    def describe_in_a_word(self, node: int, result: int, *, kind: Kind) -> None:
        self._program.store("Q", result, self._task(node, kind).detail)

    @answers("cudaGraphChildGraphNodeGetGraph cuGraphChildGraphNodeGetGraph")
    def child(self, node: int, result: int) -> None:
        bodies = self._task(node, Kind.GRAPH).run
        assert isinstance(bodies, Bodies)
        self._handles.of(bodies.graphs[0], result)

    def _read(self, words: tuple[int, ...], old: Task | None = None) -> Task:
        form = _FORM.fullmatch(self._state.call)
        assert form
        return self._descriptions.read(form[1] + form[2], words, old)

    def _add(self, result: int, graph: int, needs: list[Node], words: tuple[int, ...]) -> None:
        self._handles.of(self._handles.graph(graph).add(self._read(words), needs), result)

    def _change(self, node: Node, words: tuple[int, ...]) -> None:
        task = self._read(words, node.work if isinstance(node.work, Task) else None)
        require(task.kind == kind_of(node.work))
        node.work = task

    def _twin(self, copy: int, node: int) -> Node:
        if (twin := self._handles.graph(copy).originals.get(self._handles.node(node))) is None:
            raise Refusal
        return twin

    def _task(self, node: int, kind: Kind) -> Task:
        require(kind_of(work := self._handles.node(node).work) == kind)
        if not isinstance(work, Task):
            raise NotImplementedError("the node was made by torch or Triton, not by a call of CUDA's")
        return work

    def _edges_and_count(self, words: tuple[int, ...]) -> tuple[int, int]:
        return (words[0], words[1]) if self._state.is_revised() else (0, words[0])
