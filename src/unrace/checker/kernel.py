"""Everything about a launch that is known before it runs."""

from collections.abc import Callable, Mapping
from functools import cached_property
from math import prod
from typing import Any

from unrace.checker.arguments import Allocation, Arguments
from unrace.checker.values import Pool
from unrace.footprints.patterns import Patterns
from unrace.ir import ops
from unrace.ir.flow import Flow
from unrace.ir.integers import to_signed
from unrace.ir.operands import Address
from unrace.ir.ops import Op
from unrace.ir.pointers import LOADED, PARAM, Pointers, Root
from unrace.isa.kernels import program_of
from unrace.model.launch import Launch


class Kernel:
    """`launch` must have been resolved."""

    # Given the lowering once its effects are in, to add events by which data can be followed.
    watcher: Callable[[Any], None] | None = None

    def __init__(self, launch: Launch, leads_to: Mapping[str, set[int]] | None = None) -> None:
        """`leads_to` gives, for a register that holds a loaded pointer, addresses in all its buffers."""
        self._leads_to = leads_to or {}
        assert launch.block and launch.cluster and launch.arch
        self.launch, self.block, self.cluster, self.arch = launch, launch.block, launch.cluster, launch.arch
        self.threads, self.cluster_size = prod(self.block), prod(self.cluster)
        self.clusters = prod(launch.grid) // self.cluster_size
        self.cluster_grid = tuple(size // part for size, part in zip(launch.grid, self.cluster, strict=True))
        self.program = program_of(launch)
        self.is_dependent = launch.dependent_launch or ops.GridWait in self.program.by_type
        self.flow = Flow(self.program)
        self.pointers = Pointers(self.program)
        self.pool = Pool()
        self.pool.follows_bits = any(
            op.results and op.order is not ops.Order.WEAK and self.flow.on_cycle(self.flow.block_of[at])
            for at, op in self.program.find(ops.MemoryOp)
        )
        self.patterns = Patterns()
        self.rewritten: set[Op] = set()  # the loads that a class was seen to make after writing their buffer
        self._buffers: dict[object, set[Allocation | Root]] = {}
        self.arguments = Arguments(launch, self.program, self.pointers, self.pool)

    def cta_number(self, cluster: Any, rank: int) -> Any:
        """x + grid_x * (y + grid_y * z)."""
        at = zip(
            coordinates(cluster, self.cluster_grid),
            self.cluster,
            coordinates(rank, self.cluster),
            strict=True,
        )
        x, y, z = (outer * size + inner for outer, size, inner in at)
        return x + self.launch.grid[0] * (y + self.launch.grid[1] * z)

    @cached_property
    def written(self) -> set[Allocation | Root]:
        """The buffers that the kernel may write. LOADED stands for those reached through a stored pointer."""
        stores = [address for _, address, writes in self.pointers.global_accesses if writes]
        if any(address.coordinates for address in stores):
            edits = self.program.find(ops.TensorMapEdit)
            stores += [Address(str(edit.value)) for _, edit in edits if edit.field == "global_address"]
        return {buffer for address in stores for buffer in self.buffers(address)}

    def may_be_written(self, address: Address) -> bool:
        in_global_map = address.coordinates and (address.base or "") in self.global_map_bases
        return bool(self.written) and bool(in_global_map or self.written & self.buffers(address))

    @cached_property
    def global_map_bases(self) -> set[str]:
        """The registers that name a tensor map which may lie in global memory."""
        copies = (copy for _, copy in self.program.find(ops.BulkCopy) if copy.mode)
        maps = (copy.source if copy.barrier else copy.destination for copy in copies)
        return {str(found.base) for found in maps if PARAM not in self.pointers.roots(found.base)}

    @cached_property
    def global_addresses(self) -> dict[Op, Address]:
        """Each operation that may touch data in global memory, with its address there."""
        body = self.program.body
        return {
            body[at]: address
            for at, address, _ in self.pointers.global_accesses
            if self.flow.block_of[at] not in self.flow.trapping
            and not isinstance(body[at], ops.TensorMapFence)
            and self.buffers(address)
        }

    @cached_property
    def global_writers(self) -> set[Op]:
        writers = {self.program.body[each.position] for each in self.pointers.global_accesses if each.writes}
        return writers & self.global_addresses.keys()

    @cached_property
    def followed(self) -> frozenset[Op]:
        """Those that can race, stray or signal. A stored pointer may lead to any buffer."""

        def matters(op: Op, address: Address) -> bool:
            is_strong = isinstance(op, ops.MemoryOp) and op.order is not ops.Order.WEAK
            may_race = self.may_be_written(address) or (
                self.written and LOADED in self.written | self.buffers(address)
            )
            may_stray = self.has_size(address) or self.is_null(address)
            return bool(op in self.global_writers or is_strong or may_race or may_stray)

        return frozenset(op for op, address in self.global_addresses.items() if matters(op, address))

    @cached_property
    def signals(self) -> set[Op]:
        """The writes that could tell another kernel that a bulk store has landed."""
        if not any(isinstance(op, ops.BulkCopy) for op in self.global_writers):
            return set()
        fenced = any(
            op.scope > ops.Scope.CTA and not op.only_inits for _, op in self.program.find(ops.MemoryFence)
        )
        strong = (
            op
            for op in self.global_writers
            if isinstance(op, ops.MemoryOp) and op.order is not ops.Order.WEAK
        )
        return {op for op in strong if (op.order.releases or fenced) and "f" not in op.type}

    @cached_property
    def may_precede_grid_wait(self) -> set[Op]:
        """In a dependent launch, the global accesses to which some path leads with no wait on it."""
        if not self.is_dependent:
            return set()
        flow, waits = self.flow, [at for at, op in self.program.find(ops.GridWait) if not op.guard]
        first_wait = {flow.block_of[at]: at for at in reversed(waits)}
        passed = flow.reach([0], lambda block: block not in first_wait)
        entered = {0, *passed, *(after for block in passed for after in flow.successors[block])}
        changeable = (op for op in self.global_addresses if getattr(op, "space", None) != "const")
        positions = ((op, self.program.position_of[op]) for op in changeable)
        return {
            op
            for op, at in positions
            if flow.block_of[at] in entered and at < first_wait.get(flow.block_of[at], at + 1)
        }

    def writers_of(self, address: Address) -> list[Op]:
        return [
            op
            for op in self.global_writers
            if self.buffers(address) & self.buffers(self.global_addresses[op])
        ]

    def has_size(self, address: Address) -> bool:
        return any(
            isinstance(each, Allocation) and each.size_bytes is not None for each in self.buffers(address)
        )

    def is_null(self, address: Address) -> bool:
        """Whether it is made only from parameters that are 0."""
        return all(self._number_in(each) == 0 for each in self.buffers(address))

    def stays_in_known_buffers(self, address: Address) -> bool:
        """Whether it can only be made from the launch's buffers, and numbers too small to be pointers."""
        origins = self.buffers(address)
        numbers = [self._number_in(each) for each in origins if not isinstance(each, Allocation)]
        is_small = (each is not None and abs(to_signed(each, 64)) >> 32 == 0 for each in numbers)
        return len(numbers) < len(origins) and all(is_small)

    def _number_in(self, origin: Allocation | Root) -> int | None:
        """What a 64-bit parameter holds, unless that is a buffer."""
        if isinstance(origin, Allocation) or origin[0] not in self.arguments.labels:
            return None
        value = self.arguments.params.read(self.arguments.offsets[origin[0]] + origin[1], 8)
        return value if isinstance(value, int) else None

    def has_contents(self, address: Address) -> bool:
        """A variable of the module starts as zeros unless it has an initialiser."""
        is_variable = any(
            self.program.variables.get(name, None) and self.program.variables[name].space == "global"
            for name, _ in self.pointers.roots(address.base)
        )
        return is_variable or any(
            isinstance(each, Allocation) and each.data for each in self.buffers(address)
        )

    def buffers(self, address: Address) -> set[Allocation | Root]:
        key = address.base, address.coordinates and address.offset, bool(address.coordinates)
        if key not in self._buffers:
            self._buffers[key] = self._find_buffers(address)
        return self._buffers[key]

    def _find_buffers(self, address: Address) -> set[Allocation | Root]:
        roots, targets = self.pointers.roots(address.base), self.arguments.targets
        if address.coordinates and (place := self.pointers.parameter_place(address)) in targets:
            return {targets[place]}
        if address.coordinates:  # a map anywhere in a struct, or a copy of one that the kernel keeps
            names = {name for name, _ in roots}
            maps = {root for root in self.arguments.map_roots if root[0] in names}
            return {targets[root] for root in maps | roots & targets.keys()} or {LOADED}
        if address.base and address.base in self._leads_to:
            return set(filter(None, map(self.arguments.allocation_at, self._leads_to[address.base])))
        variables = self.program.variables
        elsewhere = {
            root for root in roots if root[0] in variables and variables[root[0]].space in ("shared", "local")
        }
        found = {targets.get(root, root) for root in roots - elsewhere if root == LOADED or root[0][0] != "<"}
        return found or (set() if roots else {LOADED})


def coordinates(number: Any, sizes: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """Takes a number or an array of them."""
    return number % sizes[0], number // sizes[0] % sizes[1], number // (sizes[0] * sizes[1])
