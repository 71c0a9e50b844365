"""Times `matmul` beside cuBLAS at many random shapes that no tuning has seen, to find the worst."""

import random
import statistics
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from benchmarks.kernels import problems, shapes
from benchmarks.kernels.building import build_kernels
from benchmarks.kernels.table import FLOOR
from benchmarks.kernels.timing import medians_by_group

# What N and K are multiples of, and how many shapes are drawn.
CLASSES = {64: 300, 8: 300, 2: 50, 1: 50}
MOST_FLOPS = 1e12
SHAPES_AT_ONCE = 25

Shape = tuple[int, int, int, torch.dtype, str]


def drawn(multiple: int, count: int) -> Iterator[Shape]:
    draw = random.Random(shapes.HELD_OUT_SEED + 100 + multiple)
    while count:
        (m, n, k), layout = (
            shapes.random_gemm(draw, multiple, multiple),
            draw.choice(["nt", "nt", "nn", "nn", "tn", "tt"]),
        )
        if 2 * m * n * k < MOST_FLOPS:
            count -= 1
            yield m + -m % 8 if layout[0] == "t" else m, n, k, torch.bfloat16, layout


def ratios(batch: Sequence[Shape]) -> dict[Shape, float]:
    made = {shape: problems.matmul(*shape) for shape in batch}
    groups = {
        shape: {"ours": each, "peer": partial(torch.matmul, *each.arguments)} for shape, each in made.items()
    }
    times = medians_by_group(groups, rounds=8, repeats=1)
    return {shape: each["peer"] / each["ours"] for shape, each in times.items()}


def main() -> None:
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        raise SystemExit("this survey needs a Hopper GPU (H100 or H200)")
    sm_count = torch.cuda.get_device_properties().multi_processor_count
    print(
        f"| N and K multiples of | Shapes | Geometric mean | Under {FLOOR} | Worst |\n|--:|--:|--:|--:|---|"
    )
    for multiple, count in CLASSES.items():
        wanted, found = list(drawn(multiple, count)), {}
        build_kernels((problems.matmul(*shape, device="meta") for shape in wanted), sm_count)
        for first in range(0, count, SHAPES_AT_ONCE):
            found |= ratios(wanted[first : first + SHAPES_AT_ONCE])
        m, n, k, _, layout = worst = min(found, key=found.__getitem__)
        mean, short = statistics.geometric_mean(found.values()), sum(each < FLOOR for each in found.values())
        label = f"{found[worst]:.2f} at {m}x{n}x{k} {layout}"
        print(f"| {multiple} | {len(found)} | {mean:.2f} | {short} | {label} |")


if __name__ == "__main__":
    main()
