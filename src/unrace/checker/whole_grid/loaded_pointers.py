"""Where the pointers that a kernel loads have led. The code alone cannot tell, but a whole exploration can.

Triton passes tensors of pointers through shared memory. Until they are told apart, a write through one counts
as a write to every table that another reads.
"""

from collections import defaultdict

from unrace.checker.kernel import Kernel
from unrace.checker.whole_grid.exploration import Exploration
from unrace.ir.pointers import LOADED


def targets_of_loaded_pointers(kernel: Kernel, explored: Exploration) -> dict[str, set[int]]:
    """For each register all of whose accesses were placed in the launch's buffers, where those start."""
    if not explored.is_whole:
        return {}
    addresses = kernel.global_addresses
    lost = {op for run in explored.runs for op in run.unplaced} | (addresses.keys() - kernel.followed)
    targets: dict[str, set[int]] = defaultdict(set)
    for placement in (each for run in explored.runs for each in run.placements):
        address, allocation = addresses[placement.op], kernel.arguments.allocation_at(placement.low)
        if not allocation or address.coordinates:
            lost.add(placement.op)
        elif address.base and LOADED in kernel.buffers(address):
            targets[address.base].add(allocation.address)
    open_bases = {addresses[op].base for op in lost}
    return {base: starts for base, starts in targets.items() if base not in open_bases}
