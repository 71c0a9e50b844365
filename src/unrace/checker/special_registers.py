"""The registers that the hardware fills in."""

import re

import numpy as np

from unrace.checker.bounds.formulas import stated
from unrace.checker.bounds.spans import between
from unrace.checker.kernel import Kernel, coordinates
from unrace.checker.values import Known, Sameness, Source, Value
from unrace.model import cards, targets

_UNPREDICTABLE = re.compile(
    r"%(?:smid|gridid|clock|globaltimer|pm\d|envreg|current_graph_exec|reserved_smem|aggr)"
)
_SPECIAL = re.compile(
    r"%(?:n?tid|n?ctaid|n?clusterid|cluster_n?cta(?:id|rank)|is_explicit_cluster|nsmid|n?warpid|laneid"
    r"|lanemask_(?:eq|lt|le|gt|ge)|(?:dynamic|total)_smem_size)(?:\.[xyz])?$"
)
_WARP_SLOTS = 64
# A cooperative launch passes the two halves of the address of the grid's barrier.
_GRID_BARRIER = {"%envreg1": 1, "%envreg2": 0}


def special_register(kernel: Kernel, name: str, cluster: Known, rank: int) -> Value:
    """`cluster` is the cluster's number in the grid."""
    pool = kernel.pool
    stem, _, axis_name = name.partition(".")
    axis = "xyz".find(axis_name or "x")
    if name in _GRID_BARRIER:
        return _GRID_BARRIER[name]
    if _UNPREDICTABLE.match(name):
        return Source(f"the register {name}").unknown(Sameness.CTA if "id" in name else Sameness.NONE)
    if name == "%warpid":  # It says where the warp runs, which need not be its number in the CTA.
        return stated(Source(f"the register {name}").unknown(Sameness.WARP), between(0, _WARP_SLOTS - 1))
    inner = coordinates(rank, kernel.cluster)[axis]
    if stem in ("%clusterid", "%ctaid"):
        scale, offset = (kernel.cluster[axis], inner) if stem == "%ctaid" else (1, 0)
        return pool.apply(
            lambda number: coordinates(number, kernel.cluster_grid)[axis] * scale + offset, cluster
        )
    if stem == "%dynamic_smem_size" and kernel.launch.smem is None:
        missing = f"{kernel.program.name} reads its dynamic shared memory size: add --smem BYTES"
        return Source(name, missing=missing).unknown(Sameness.CTA)
    constants = {
        "%ntid": kernel.block[axis],
        "%nctaid": kernel.launch.grid[axis],
        "%nclusterid": kernel.cluster_grid[axis],
        "%cluster_ctaid": inner,
        "%cluster_nctaid": kernel.cluster[axis],
        "%cluster_ctarank": rank,
        "%cluster_nctarank": kernel.cluster_size,
        "%is_explicit_cluster": int(
            kernel.cluster_size > 1 or "reqnctapercluster" in kernel.program.directives
        ),
        "%nsmid": kernel.launch.sm_count or cards.nearest_card(kernel.arch).sm_count,
        "%nwarpid": _WARP_SLOTS,
        "%dynamic_smem_size": kernel.launch.smem or 0,
        "%total_smem_size": kernel.arguments.shared_end - targets.SHARED_START,
        "WARP_SZ": 32,
    }
    if stem in constants:
        return constants[stem]
    thread = np.arange(kernel.threads)[None, :]
    own = 1 << thread % 32
    by_thread = {
        "%tid": coordinates(thread, kernel.block)[axis],
        "%laneid": thread % 32,
        "%lanemask_eq": own,
        "%lanemask_lt": own - 1,
        "%lanemask_le": 2 * own - 1,
        "%lanemask_gt": (1 << 32) - 2 * own,
        "%lanemask_ge": (1 << 32) - own,
    }
    return pool.of(np.asarray(by_thread[stem]))


def is_special(name: str) -> bool:
    return name == "WARP_SZ" or bool(_UNPREDICTABLE.match(name) or _SPECIAL.match(name))
