"""How much of a launch a card can hold at once ("Hardware Multithreading" in the CUDA Programming Guide).

Each answer is an upper bound: registers count only if they are given, and a cluster must lie within one GPC,
whose number of SMs differs from chip to chip.
"""

from dataclasses import dataclass

from unrace.model.cards import Card
from unrace.model.targets import MAX_THREADS, REGISTER_FILE

_PARTITIONS = 4  # of an SM; each has a quarter of the registers, and holds whole warps
_REGISTER_GRANULE = 256  # for each warp
_SMEM_GRANULE_BYTES = 128


@dataclass(frozen=True)
class Occupancy:
    """`ctas` and `clusters` are for the whole card. `limit` names the resource that runs out first."""

    ctas_per_sm: int
    ctas: int
    clusters: int
    limit: str


def occupancy(
    card: Card,
    threads: int,
    smem_bytes: int = 0,
    *,
    registers: int | None = None,
    cluster_size: int = 1,
    sm_count: int | None = None,
) -> Occupancy:
    """`smem_bytes` is a CTA's static plus dynamic shared memory, and `registers` is for each thread."""
    warps = _round_up(max(threads, 1), card.warp_size) // card.warp_size
    smem = _round_up(smem_bytes + card.reserved_smem_bytes, _SMEM_GRANULE_BYTES)
    limits = {
        "threads": card.threads_per_sm // card.warp_size // warps if threads <= MAX_THREADS else 0,
        "shared memory": card.smem_per_sm_bytes // max(smem, 1),
        "CTA slots": card.ctas_per_sm,
    }
    if registers and not card.is_amd:
        per_warp = _round_up(registers * card.warp_size, _REGISTER_GRANULE)
        limits["registers"] = REGISTER_FILE // _PARTITIONS // per_warp * _PARTITIONS // warps
    limit = min(limits, key=limits.__getitem__)
    clusters = limits[limit] * (sm_count or card.sm_count) // cluster_size
    return Occupancy(limits[limit], clusters * cluster_size, clusters, limit)


def _round_up(number: int, granule: int) -> int:
    return -(-number // granule) * granule
