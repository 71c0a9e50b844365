"""Which operations can pass data to which, judged from the code alone."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, cached_property

from unrace.checker.judging.dataflow.operands import operands_of
from unrace.checker.kernel import Kernel
from unrace.ir import ops
from unrace.ir.operands import Address, Operand, Scalar, names_in
from unrace.ir.ops import Op, StateSpace
from unrace.ir.pointers import LOCAL, SHARED
from unrace.model.cards import nearest_card

BY_CTA = ("%ctaid", "%clusterid", "%cluster_ctaid", "%cluster_ctarank")
_ON_CHIP = (StateSpace.SHARED, StateSpace.LOCAL)


class Dependences:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.program, self.flow = kernel, kernel.program, kernel.flow
        self._conditions: dict[int, list[str]] = {}
        self.is_in_loop = cache(self.flow.on_cycle)
        self.involves = cache(self._involves)
        self._fed: dict[str, set[str]] = {}

    def reads_chip(self, op: Op) -> bool:
        """Whether it takes data from shared, tensor or local memory."""
        match op:
            case ops.Load() | ops.Atomic() | ops.FragmentTransfer(writes=False):
                return self._is_on_chip(op.space, op.address)
            case ops.MatrixTransfer() | ops.TensorTransfer():
                return not op.writes
            case ops.BulkCopy():
                return op.from_space is StateSpace.SHARED
        return isinstance(op, ops.WarpgroupMma | ops.TensorMma | ops.TensorCopy)

    def writes_chip(self, op: Op) -> bool:
        match op:
            case ops.Store() | ops.Atomic() | ops.FragmentTransfer(writes=True):
                return self._is_on_chip(op.space, op.address)
            case ops.MatrixTransfer() | ops.TensorTransfer():
                return op.writes
            case ops.BulkCopy():
                return op.to_space is StateSpace.SHARED
        return isinstance(op, ops.AsyncCopy | ops.RemoteStore | ops.Fill | ops.TensorMma | ops.TensorCopy)

    def feeding(self, targets: Iterable[Op]) -> set[Op]:
        """These and all that they depend on, through registers, memory and branches."""
        found: set[Op] = set()
        stack, through_memory = list(targets), False
        while stack:
            if (op := stack.pop()) in found:
                continue
            found.add(op)
            names = *op.sources, op.guard, *self.conditions(self.block_of(op))
            stack += [writer for name in names for writer in self.program.written_by(name)]
            if not through_memory and self.reads_chip(op):
                stack, through_memory = [*stack, *filter(self.writes_chip, self.program.body)], True
        return found

    def computing(self, stores: Iterable[Op]) -> set[Op]:
        """These, and what computes their data in registers."""
        found, stack = set(stores), [name for op in stores for name in operands_of(op)[1:]]
        while stack:
            for op in set(self.program.written_by(str(stack.pop()).lstrip("!"))) - found:
                found.add(op)
                stack += op.sources
        return found

    def is_input(self, load: ops.Load) -> bool:
        """Whether it reads what no thread of the launch can change."""
        is_fixed = load.space in (StateSpace.PARAM, StateSpace.CONST) or not self.kernel.may_be_written(
            load.address
        )
        return is_fixed and not self.reads_chip(load)

    def fed_by(self, sources: Iterable[Op], until: Callable[[Op], bool] = lambda _: False) -> set[Op]:
        """These and all that takes data from them, through registers, memory and choices."""
        found: set[Op] = set()
        stack, through_memory = list(sources), False
        while stack:
            if (op := stack.pop()) in found:
                continue
            found.add(op)
            if until(op):
                continue
            stack += [reader for name in op.results for reader in self._readers[name]]
            stack += self._chosen.get(op, ())
            if not through_memory and self.writes_chip(op):
                stack, through_memory = [*stack, *filter(self.reads_chip, self.program.body)], True
        return found

    def conditions(self, block: int) -> list[str]:
        """What the branches that decide whether a block runs depend on."""
        if block not in self._conditions:
            found: set[int] = set()
            stack = list(self.flow.controllers[block])
            while stack:
                if (branch := stack.pop()) not in found:
                    found.add(branch)
                    stack += self.flow.controllers[branch]
            branches = [self.flow.last(each) for each in sorted(found)]
            self._conditions[block] = [
                name for op in branches for name in (op.guard, *op.sources) if name in self.program.writers
            ]
        return self._conditions[block]

    def only_chooses(self, op: Op) -> bool:
        """Whether it is a branch with nothing but computation on either side."""
        return op in self._chosen

    def choosers(self, op: Op) -> list[str]:
        """The predicates of such branches around it."""
        return self._choosers.get(op, [])

    def _involves(self, op: Op) -> tuple[frozenset[str], bool]:
        """The registers that matter to it, and whether it touches memory on the chip."""
        names = frozenset([*op.sources, *op.results, op.guard or "", *self.choosers(op)])
        return names, self.reads_chip(op) or self.writes_chip(op)

    @cached_property
    def _chosen(self) -> dict[Op, list[Op]]:
        flow, body = self.flow, self.program.body
        busy = {flow.block_of[at] for at, op in enumerate(body) if not self._only_computes(op)}
        branches = (
            block for block in range(flow.exit) if len(flow.successors[block]) > 1 and flow.last(block).guard
        )
        return {
            flow.last(block): [body[at] for each in sorted(flow.region(block)) for at in flow.positions(each)]
            for block in branches
            if busy.isdisjoint(flow.region(block))
        }

    @cached_property
    def _choosers(self) -> dict[Op, list[str]]:
        choosers = defaultdict(list)
        for branch, chosen in self._chosen.items():
            for op in chosen:
                choosers[op].append(str(branch.guard))
        return choosers

    def _only_computes(self, op: Op) -> bool:
        """A maths library also keeps a table in global memory, and an array on the stack."""
        if isinstance(op, ops.Load | ops.Store) and op.space is StateSpace.LOCAL:
            return True
        if isinstance(op, ops.Load):
            roots = self.kernel.pointers.roots(op.address.base)
            tables = [self.program.variables.get(name) for name, _ in roots]
            return op.space is StateSpace.PARAM or (
                bool(tables) and all(each and each.initial for each in tables)
            )
        return isinstance(op, ops.Compute | ops.Move | ops.Branch)

    def is_local(self, space: StateSpace, address: Address) -> bool:
        return space is StateSpace.LOCAL or (not space and self.kernel.pointers.may_be(address, LOCAL))

    def is_local_store(self, op: Op) -> bool:
        return isinstance(op, ops.Store | ops.Atomic) and self.is_local(op.space, op.address)

    def is_predicate(self, operand: Operand | None) -> bool:
        writers = self.program.written_by(str(operand).lstrip("!"))
        tests = (op.operation for op in writers if isinstance(op, ops.Compute))
        moves = (op.bits == 1 for op in writers if isinstance(op, ops.Move))
        return any(each.name == "setp" or each.types == ("pred",) for each in tests) or any(moves)

    def is_invariant(self, name: Scalar) -> bool:
        """Whether a thread has the same there whenever it looks."""
        return not self._is_fed("change", name, self._may_change)

    def depends_on_cta(self, name: Scalar) -> bool:
        return self._is_fed("cta", name, lambda op: any(each.startswith(BY_CTA) for each in op.sources))

    def mirrors(self, store: Op) -> int:
        """Among how many lanes a butterfly may have spread its data; 0 if none has."""
        follows = any(self._is_fed("butterfly", name, _is_butterfly) for name in operands_of(store)[1:])
        return nearest_card(self.kernel.arch).warp_size * follows

    def block_of(self, op: Op) -> int:
        return self.flow.block_of[self.program.position_of[op]]

    def _may_change(self, op: Op) -> bool:
        blocks = {self.flow.block_of[at] for name in op.results for at in self.program.writers[name]}
        if len(blocks) > 1 or any(name.startswith(("%clock", "%globaltimer")) for name in op.sources):
            return True
        if isinstance(op, ops.Load):
            return not self.is_input(op)
        return not isinstance(op, ops.Move | ops.Compute | ops.Exchange | ops.WarpMma)

    def _is_fed(self, question: str, name: Scalar, is_source: Callable[[Op], bool]) -> bool:
        """Whether a register takes anything from such an operation, through registers."""
        if question not in self._fed:
            found = self._fed[question] = set()
            stack = [name for op in self.program.body if op.results and is_source(op) for name in op.results]
            while stack:
                if (each := stack.pop()) not in found:
                    found.add(each)
                    stack += [result for op in self._readers[each] for result in op.results]
        return name in self._fed[question]

    @cached_property
    def _readers(self) -> dict[str, list[Op]]:
        readers = defaultdict(list)
        for op in self.program.body:
            for name in {*op.sources, *names_in(op.guard or 0)}:
                readers[name].append(op)
        return readers

    def _is_on_chip(self, space: StateSpace, address: Address) -> bool:
        pointers = self.kernel.pointers
        return space in _ON_CHIP or (not space and any(pointers.may_be(address, w) for w in (SHARED, LOCAL)))


def _is_butterfly(op: Op) -> bool:
    return isinstance(op, ops.LaneRead) or (isinstance(op, ops.Exchange) and op.mode == "bfly")
