"""Scan shapes of k_grouped.cu for hangs and wrong tiles: `python examples/k_grouped.py [--filter]`."""

import struct
import sys
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import unrace
from unrace import Buffer, Launch, TensorMap

BLOCK_M, BLOCK_N, BLOCK_K = 64, 72, 32
SHAPES = {"m": [128, 192], "n": [1440, 3072], "ks": [(128, 128), (128, 256)]}


@cache
def compiled() -> Launch:
    return unrace.load_launch(Path(__file__).with_suffix(".json"))


def operand(name: str, rows: int, k: int, block_rows: int) -> TensorMap:
    buffer = Buffer(name, size_bytes=2 * rows * k)
    return TensorMap(16, (BLOCK_K, block_rows), 64, shape=(k, rows), strides_bytes=(2 * k,), buffer=buffer)


def make_launch(
    m: int, n: int, ks: tuple[int, ...], sm_count: int = 132, *, filtered: bool = False
) -> Launch:
    tiles_per_group = -(-m // BLOCK_M) * -(-n // BLOCK_N)
    # The fix: clusters only where none can straddle two groups.
    cluster = 1 if filtered and tiles_per_group % 2 else 2
    a, b = operand("a", m, sum(ks), BLOCK_M), operand("b", n, sum(ks), BLOCK_N)
    d = Buffer("d", size_bytes=4 * len(ks) * m * n)
    sizes = Buffer("ks", data=struct.pack(f"<{len(ks)}i", *ks))
    args = dict(enumerate([a, b, d, sizes, len(ks), m, n]))
    return replace(compiled(), grid=(sm_count, 1, 1), cluster=(cluster, 1, 1), args=args)


def scan(*, filtered: bool) -> unrace.Report:
    return unrace.scan_shapes(partial(make_launch, filtered=filtered), SHAPES, sm_counts=[114, 132])


if __name__ == "__main__":
    report = scan(filtered="--filter" in sys.argv)
    failing = [result for result in report if result.findings or result.gaps]
    for result in failing:
        shape = " ".join(f"{name}={value}" for name, value in result.config.items())
        print(
            f"{shape}: {', '.join(sorted({finding.code for finding in result.findings})) or result.verdict}"
        )
    print(f"{len(failing)} of {len(report)} launches fail")
    sys.exit(report.exit_code(strict=True))
