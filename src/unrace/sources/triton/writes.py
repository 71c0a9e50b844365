"""Which of its tensors a Triton kernel may write, found by tracing each store's address back in its IR.

The answer errs towards too many: a helper that is called with two pointers mixes them.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

_STORES = re.compile(r"store|atomic|scatter|local_to_global|(tma|descriptor)_reduce")
_OPAQUE = re.compile(r"inline_asm|extern_elementwise")
_LOADS = re.compile(r"load|atomic|gather")
_PARTITIONS = "ttg.warp_specialize.partitions"
_FROM_MEMORY = -1


@dataclass(frozen=True)
class Writes:
    """`tensors` counts the kernel's pointers and descriptors in order.

    `indirect` is set if it also writes through an address that is none of them, such as one that it loads.
    """

    tensors: tuple[int, ...] = ()
    indirect: bool = False


def find_writes(module: Any) -> Writes:
    flow = _Flow()
    module.walk(flow.visit)
    flow.link_calls()
    arguments = flow.functions[module.get_entry_func_name()].arguments
    stored = flow.origins(flow.stored)
    reached = stored | flow.origins(flow.handed_out)
    pointers = [value for value in arguments if value in flow.pointers]
    indirect = _FROM_MEMORY in stored or any(value in stored for value in set(arguments) - flow.pointers)
    return Writes(tuple(index for index, value in enumerate(pointers) if value in reached), indirect)


@dataclass
class _Block:
    arguments: list[int]
    last_operands: Sequence[int] = ()


@dataclass
class _Function:
    arguments: list[int]
    returns: list[Sequence[int]]


class _Flow:
    """For each value, the values that it is made from. An operation is visited after those inside it."""

    def __init__(self) -> None:
        self.sources: defaultdict[int, set[int]] = defaultdict(set)
        self.pointers: set[int] = set()
        self.stored: set[int] = set()
        self.handed_out: set[int] = set()
        self.functions: dict[str, _Function] = {}
        self._calls: list[tuple[str, list[int], list[int]]] = []
        self._regions: defaultdict[int, dict[int, _Block]] = defaultdict(dict)
        self._partitions: list[_Block] = []

    def visit(self, operation: Any) -> None:
        name = operation.get_name()
        if name == "builtin.module":
            return
        operands = [operation.get_operand(i).id() for i in range(operation.get_num_operands())]
        results = self._define(operation.get_result(i) for i in range(operation.get_num_results()))
        self._block_of(operation).last_operands = operands
        regions = (operation.get_region(i).id() for i in range(operation.get_num_regions()))
        inner = [block for region in regions for block in self._regions[region].values()]
        if name == "tt.func":
            returns = [block.last_operands for block in inner]
            self.functions[operation.get_str_attr("sym_name")] = _Function(inner[0].arguments, returns)
        elif name == "tt.call":
            self._calls.append((operation.get_flat_symbol_ref_attr("callee"), operands, results))
        elif inner:
            self._visit_nest(name, operands, results, inner)
        else:
            self._visit_plain(name, operands, results)

    def link_calls(self) -> None:
        for callee, operands, results in self._calls:
            self._link(self.functions[callee].arguments, operands)
            for returned in self.functions[callee].returns:
                self._link(results, returned)

    def origins(self, values: set[int]) -> set[int]:
        seen, waiting = set(values), list(values)
        while waiting:
            fresh = self.sources[waiting.pop()] - seen
            seen |= fresh
            waiting += fresh
        return seen

    def _visit_plain(self, name: str, operands: list[int], results: list[int]) -> None:
        if _STORES.search(name):
            self.stored |= self.pointers.intersection(operands)
        elif _OPAQUE.search(name):
            self.handed_out.update(operands)
        for result in results:
            if _LOADS.search(name):
                self.sources[result].add(_FROM_MEMORY)
            else:
                self.sources[result] |= self.pointers.intersection(operands) or set(operands)

    def _visit_nest(self, name: str, operands: list[int], results: list[int], inner: list[_Block]) -> None:
        if name == _PARTITIONS:
            self._partitions = inner
        elif name == "ttg.warp_specialize":
            for block in self._partitions:
                self._link(block.arguments, operands)
        for carried in (operands, *(block.last_operands for block in inner)):
            self._link(results, carried)
            for block in inner:
                self._link(block.arguments, carried)

    def _link(self, targets: Sequence[int], sources: Sequence[int]) -> None:
        """Carried values line up at the end: bounds, conditions and induction variables come first."""
        for target, source in zip(reversed(targets), reversed(sources), strict=False):
            if (target in self.pointers) == (source in self.pointers):
                self.sources[target].add(source)

    def _block_of(self, operation: Any) -> _Block:
        block = operation.get_block()
        blocks = self._regions[block.get_parent().id()]
        if block.id() not in blocks:
            arguments = (block.get_argument(i) for i in range(block.get_num_arguments()))
            blocks[block.id()] = _Block(self._define(arguments))
        return blocks[block.id()]

    def _define(self, values: Iterable[Any]) -> list[int]:
        defined = []
        for value in values:
            defined.append(value.id())
            if re.search(r"tt\.ptr|tensordesc", str(value.get_type())):
                self.pointers.add(value.id())
        return defined
