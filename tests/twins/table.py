"""The twins: kernels whose broken and fixed forms differ by one step, and what each must yield."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from unrace import Buffer, Launch, TensorMap
from unrace.sources.nvcc import compile_cuda

KERNELS = Path(__file__).parent / "kernels"
BUFFER_FLOATS = 16384
IN, OUT = (Buffer(name, size_bytes=4 * BUFFER_FLOATS) for name in ("in", "out"))
ROWS_OF_IN = TensorMap(32, box=(4, 16), shape=(4, 1024), strides_bytes=(16,), buffer=IN)


@dataclass(frozen=True)
class Twin:
    """`answer` gives the start of the fixed form's `out` from `in`. Without one, the twin is never run.

    `may_stall` says that the broken form can hang or fault a GPU, so it is only ever checked.
    """

    name: str
    code: str
    answer: Callable[[np.ndarray], np.ndarray] | None = None
    threads: int = 128
    ctas: int = 1
    smem: int = 0
    may_stall: bool = False
    dependent_launch: bool = False

    @property
    def source(self) -> Path:
        return _definitions()[self.name][0]

    @property
    def reported_lines(self) -> set[int]:
        return _definitions()[self.name][1]

    def launch(self, *, fixed: bool) -> Launch:
        ptx = compile_twins(self.source, fixed=fixed)
        takes_map = f"{self.name}_param_2" in ptx
        return Launch(
            ptx,
            kernel=self.name,
            grid=(self.ctas, 1, 1),
            block=(self.threads, 1, 1),
            smem=self.smem,
            args=dict(enumerate([IN, OUT, ROWS_OF_IN][: 2 + takes_map])),
            dependent_launch=self.dependent_launch,
            ptx_name=self.source.with_suffix(".ptx").name,
        )


@cache
def _definitions() -> dict[str, tuple[Path, set[int]]]:
    """Each kernel's file and marked lines."""
    found = {}
    for source in sorted(KERNELS.glob("*.cu")):
        marked: set[int] = set()
        for number, line in enumerate(source.read_text().splitlines(), 1):
            if header := re.match(r"TWIN .*?(\w+)\(const", line):
                marked = set()
                found[header[1]] = source, marked
            elif line.endswith("// reported"):
                marked.add(number)
    return found


def defined_kernels() -> set[str]:
    return set(_definitions())


@cache
def compile_twins(source: Path, *, fixed: bool) -> str:
    arch = "sm_100a" if source.stem == "blackwell" else "sm_90a"
    return compile_cuda(source, arch, define=[f"FIXED={int(fixed)}"])


def rows(x, count, width=128):
    return x[: count * width].reshape(count, width)


def reversed_rows(count=1, width=128):
    return lambda x: rows(x, count, width)[:, ::-1]


def first(count):
    return lambda x: x[:count]


def swapped_pair(x):
    return rows(x, 2)[::-1]


def operand(floats):
    """The matrix that the `OPERAND` descriptor sees in these floats."""
    return floats.reshape(-1, 2, 8, 4).transpose(0, 2, 1, 3).reshape(-1, 8)


def product(x, steps):
    """The sum of A B^T over the given steps, in the order of the accumulator's registers."""
    d = sum(operand(x[:512]) @ operand(x[512 + 64 * step :][:64]).T for step in steps)
    return d.reshape(4, 2, 8, 4, 2).transpose(0, 2, 3, 1, 4)


THREAD = np.arange(128)
TWINS = (
    Twin("read_after_write", "read-write-race", reversed_rows()),
    Twin("write_after_read", "read-write-race", reversed_rows(4)),
    Twin("one_late_iteration", "read-write-race", lambda x: 1061 * (x[127::-1] + 530)),
    Twin("one_cta_of_many", "read-write-race", lambda x: np.tile(x[127::-1], 120), ctas=120),
    Twin("lanes_exchange", "read-write-race", lambda x: x[THREAD ^ 1]),
    Twin("arrival_does_not_wait", "read-write-race", first(64)),
    Twin("clear_then_fill", "write-write-race", lambda x: np.ones(128)),
    Twin("warps_take_turns", "possible-write-write-race", lambda x: np.tile(x[31::-1], 4)),
    Twin("half_filled", "uninitialized-read", reversed_rows()),
    Twin("past_the_end", "out-of-bounds", lambda x: np.roll(x[:128], -1), smem=512, may_stall=True),
    Twin(
        "misaligned_vector",
        "misaligned-access",
        lambda x: x[THREAD | 3] + x[(THREAD | 3) - 1],
        may_stall=True,
    ),
    Twin("barrier_counts_too_many", "hang", reversed_rows(1, 64), may_stall=True),
    Twin("pairs_share_a_barrier", "mixed-barrier-rounds", lambda x: x[THREAD ^ 32]),
    Twin("counts_disagree", "barrier-misuse", first(64), may_stall=True),
    Twin("registers_never_freed", "hang", first(256), threads=384, may_stall=True),
    Twin("copy_not_awaited", "unfinished-write", reversed_rows()),
    Twin("copy_awaited_after_barrier", "unfinished-write", reversed_rows()),
    Twin("copy_wait_count", "wrong-wait-count", lambda x: rows(x, 5)[::4, ::-1]),
    Twin("bulk_load_not_awaited", "unfinished-write", reversed_rows()),
    Twin("bulk_store_unfenced", "missing-proxy-fence", reversed_rows()),
    Twin("fence_off_the_path", "missing-proxy-fence", reversed_rows()),
    Twin("store_source_reused", "operand-overwritten", reversed_rows(4)),
    Twin("store_awaited_by_another_lane", "operand-overwritten", reversed_rows(4)),
    Twin("store_wait_count", "wrong-wait-count", reversed_rows(4)),
    Twin("refill_after_read", "missing-proxy-fence-after-read", reversed_rows(4)),
    Twin("exit_under_store", "exit-with-pending-store", reversed_rows()),
    Twin("bytes_never_come", "hang", reversed_rows(), may_stall=True),
    Twin("arrival_never_comes", "hang", first(64), may_stall=True),
    Twin("wrong_parity", "phase-overrun", first(64), may_stall=True),
    Twin("producer_laps_consumer", "phase-overrun", first(256), may_stall=True),
    Twin("count_too_small", "early-phase", reversed_rows(1, 64), may_stall=True),
    Twin("too_few_bytes_expected", "early-phase", reversed_rows(), may_stall=True),
    Twin("used_before_init", "mbarrier-misuse", reversed_rows(), may_stall=True),
    Twin("invalidated_under_a_waiter", "mbarrier-misuse", reversed_rows(), may_stall=True),
    Twin("wgmma_unfenced", "missing-proxy-fence", lambda x: product(x, [0])),
    Twin("wgmma_after_copy", "missing-proxy-fence-after-copy", lambda x: product(x, [0])),
    Twin("wgmma_shared_operand", "operand-overwritten", lambda x: [product(x, range(4))] * 2, threads=256),
    Twin("wgmma_wait_count", "wrong-wait-count", lambda x: product(x, range(4))),
    Twin("stage_released_early", "operand-overwritten", lambda x: product(x, range(4)), threads=160),
    Twin("peer_read_unsynchronised", "read-write-race", swapped_pair, ctas=2),
    Twin("relaxed_arrival_carries_no_data", "read-write-race", swapped_pair, ctas=2),
    Twin("exit_under_peer_read", "exit-while-in-use", swapped_pair, ctas=2, may_stall=True),
    Twin("exit_under_peer_arrival", "exit-while-in-use", first(256), ctas=2, may_stall=True),
    Twin("write_before_peer_starts", "peer-not-started", swapped_pair, ctas=2, may_stall=True),
    Twin("multicast_skips_peer", "hang", lambda x: [x[:128]] * 2, ctas=2, may_stall=True),
    Twin("multicast_over_peer_read", "read-write-race", lambda x: [x[:256]] * 2, ctas=2),
    Twin("tile_load_not_awaited", "unfinished-write", lambda x: [x[:64]] * 2),
    Twin("map_changed_in_flight", "tensor-map-race", first(128), may_stall=True),
    Twin("map_not_acquired", "missing-tensor-map-fence", lambda x: [x[64:128]] * 2),
    Twin("another_map_acquired", "missing-tensor-map-fence"),
    Twin(
        "multicast_of_the_wrong_operand",
        "duplicate-tile",
        lambda x: [product(x, [0]), product(x, [1])],
        ctas=2,
    ),
    Twin("exchange_through_global", "global-race", reversed_rows()),
    Twin("tiles_overlap", "global-race", first(512), ctas=4),
    Twin("flag_not_acquired", "global-race", reversed_rows(), ctas=2),
    Twin("flag_before_store_lands", "release-before-store-completes", reversed_rows(), ctas=2),
    Twin("read_before_grid_wait", "access-before-grid-wait", first(128), dependent_launch=True),
    Twin("ctas_add_in_any_order", "unordered-float-reduction", lambda x: rows(x, 4).sum(0), ctas=4),
    Twin("bulk_reductions_in_any_order", "unordered-float-reduction", lambda x: rows(x, 4).sum(0), ctas=4),
    Twin("mma_unfenced", "missing-proxy-fence"),
    Twin("accumulator_read_early", "unfinished-write"),
    Twin("mma_operand_refilled", "operand-overwritten"),
    Twin("accumulator_reused_under_load", "read-write-race"),
    Twin("tensor_store_not_awaited", "unfinished-write"),
    Twin("another_warps_lanes", "tensor-memory-misuse"),
    Twin("freed_under_load", "tensor-memory-misuse"),
    Twin("never_freed", "tensor-memory-misuse"),
    Twin("allocation_address_unpublished", "read-write-race"),
    Twin("no_columns_left", "hang"),
    Twin("pair_operands_not_awaited", "operand-overwritten", ctas=2),
    Twin("pair_accumulator_read_early", "unfinished-write", ctas=2),
    Twin("work_stealing_answer_reused", "read-write-race", ctas=8),
)
