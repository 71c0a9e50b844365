"""Everything about a launch that is known before it runs."""

from collections.abc import Callable
from functools import cached_property
from math import prod
from typing import Any

from unrace.checker.arguments import Allocation, Arguments
from unrace.checker.values import Pool
from unrace.footprints.patterns import Patterns
from unrace.ir import ops
from unrace.ir.flow import Flow
from unrace.ir.operands import Address
from unrace.ir.pointers import LOADED, PARAM, Pointers, Root
from unrace.isa.kernels import program_of
from unrace.model.launch import Launch


class Kernel:
    """`launch` must have been resolved."""

    # Given the lowering once its effects are in, to add events by which data can be followed.
    watcher: Callable[[Any], None] | None = None

    def __init__(self, launch: Launch) -> None:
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
        self.patterns = Patterns()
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
        return {buffer for address in stores for buffer in self._buffers(address)}

    def may_be_written(self, address: Address) -> bool:
        in_global_map = address.coordinates and (address.base or "") in self.global_map_bases
        return bool(self.written) and bool(in_global_map or self.written & self._buffers(address))

    @cached_property
    def global_map_bases(self) -> set[str]:
        """The registers that name a tensor map which may lie in global memory."""
        copies = (copy for _, copy in self.program.find(ops.BulkCopy) if copy.mode)
        maps = (copy.source if copy.barrier else copy.destination for copy in copies)
        return {str(found.base) for found in maps if PARAM not in self.pointers.roots(found.base)}

    def _buffers(self, address: Address) -> set[Allocation | Root]:
        roots, targets = self.pointers.roots(address.base), self.arguments.targets
        if address.coordinates and (place := self.pointers.parameter_place(address)) in targets:
            return {targets[place]}
        if address.coordinates:  # a map anywhere in a struct, or a copy of one that the kernel keeps
            names = {name for name, _ in roots}
            maps = {root for root in self.arguments.map_roots if root[0] in names}
            return {targets[root] for root in maps | roots & targets.keys()} or {LOADED}
        return {targets.get(root, root) for root in roots if root == LOADED or root[0][0] != "<"} or (
            set() if roots else {LOADED}
        )


def coordinates(number: Any, sizes: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """Takes a number or an array of them."""
    return number % sizes[0], number // sizes[0] % sizes[1], number // (sizes[0] * sizes[1])
