"""How long the check takes for every CTA of large launches, with the bounds of every buffer known.

    python -m benchmarks.whole_grid [NAME...]

Times are CPU seconds beyond start-up. Each check runs in a new process.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from math import prod
from pathlib import Path

from benchmarks.check_speed import check, heading, row
from unrace import Buffer, Launch
from unrace.sources.nvcc import compile_cuda


def from_triton(name: str, grid: tuple[int, int, int], elements: int, size: int, **constants: int) -> Launch:
    import triton
    from triton.backends.compiler import GPUTarget

    from benchmarks.whole_grid import triton_kernels

    function = getattr(triton_kernels, name)
    pointers = function.arg_names[: function.arg_names.index("size")]
    types = dict.fromkeys(pointers, "*fp16") | {"size": "i32"} | dict.fromkeys(constants, "constexpr")
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(len(pointers) + 1)}
    source = triton.compiler.ASTSource(function, types, constants, aligned)
    built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8, "num_stages": 3})
    args = dict(enumerate([*(Buffer(each, size_bytes=2 * elements) for each in pointers), size]))
    return Launch(built.asm["ptx"], grid=grid, smem=built.metadata.shared, args=args)


@cache
def cuda_kernels() -> str:
    return compile_cuda(Path(__file__).with_name("kernels.cu"), "sm_90a")


def from_cuda(name: str, ctas: int, threads: int, floats: list[int], *scalars: int) -> Launch:
    args = dict(enumerate([*(Buffer(size_bytes=4 * count) for count in floats), *scalars]))
    return Launch(cuda_kernels(), kernel=name, grid=(ctas, 1, 1), block=(threads, 1, 1), args=args)


LAUNCHES: dict[str, Callable[[], Launch]] = {
    "Matmul, 8192 cubed": partial(
        from_triton, "matmul", (4096, 1, 1), 8192**2, 8192, BLOCK=128, STEP=64, GROUP=8
    ),
    "Elementwise, 2^30 elements": partial(from_triton, "add", (2**20, 1, 1), 2**30, 2**30, BLOCK=1024),
    "Causal attention, 16,384 tokens, 32 heads": partial(
        from_triton,
        "causal_attention",
        (128, 32, 1),
        32 * 16384 * 128,
        16384,
        QUERIES=128,
        KEYS=64,
        WIDTH=128,
    ),
    "Convolution with a border test": partial(from_cuda, "convolution", 2364, 128, [303000, 64, 302592], 55),
    "Causal loop": partial(from_cuda, "causal_loop", 3200, 128, [409600, 409600]),
    "Reduction with i < n": partial(from_cuda, "reduction", 2**22, 256, [2**30 - 77, 2**22], 2**30 - 77),
    "Rotating shared index, 10,000 trips": partial(from_cuda, "rotating_index", 64, 128, [128, 8192], 10000),
}

if __name__ == "__main__":
    heading("Launch", "CTAs", "Check s", "Peak MB", "Verdict")
    for title, make in LAUNCHES.items():
        if any(word.lower() in title.lower() for word in sys.argv[1:] or [""]):
            launch = make()
            checked = check(launch)
            row(title, prod(launch.grid), checked.seconds, round(checked.peak_mb), checked.verdict)
