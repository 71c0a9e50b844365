"""Each row: a call of ours, the same call of its peer, and the work that any kernel must do."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch

from benchmarks.kernels import problems
from benchmarks.kernels.problems import FP8, Problem

Call = Callable[[], object]


@dataclass(frozen=True)
class Case:
    """`make_peer` imports the peer, and raises ImportError without it. `floor` is the least ratio wanted."""

    operation: str
    shape: str
    peer: str
    floor: float
    make: Callable[[], Problem]
    make_peer: Callable[[Problem], Call]
    moved_bytes: int
    flops: float  # as 16-bit ones: FP8 counts half, and TF32 double


def all_cases() -> list[Case]:
    return [*_matmul(), *_k_grouped(), *_blockscale(), *_recurrence(), *_prenorm()]


def _same_arguments(module: str, function: str) -> Callable[[Problem], Call]:
    return lambda problem: partial(getattr(import_module(module), function), *problem.arguments)


def _matmul() -> Iterator[Case]:
    m, n, k = 8192, 8192, 8200
    make, peer = partial(problems.matmul, m, n, k), _same_arguments("torch", "matmul")
    yield Case(
        "matmul", f"{m}x{n}x{k}", "cuBLAS", 0.95, make, peer, 2 * (m * k + n * k + m * n), 2 * m * n * k
    )


def _k_grouped() -> Iterator[Case]:
    ks = [8192] * 4
    kinds = [("bf16", "tn", torch.bfloat16, 0.95), ("fp8", "nt", FP8, 0.9)]
    for (name, layout, dtype, floor), (m, n) in itertools.product(kinds, [(4096, 7168), (7168, 2048)]):
        assert m % 512 == 0, "DeepGEMM can hang the GPU unless each group has an even number of tiles"
        make = partial(problems.k_grouped, m, n, ks, dtype, c="d")
        peer = _same_arguments("deep_gemm", f"k_grouped_{name}_gemm_{layout}_contiguous")
        moved = dtype.itemsize * (m + n) * sum(ks) + 8 * len(ks) * m * n
        flops = dtype.itemsize * m * n * sum(ks)
        yield Case(
            f"k-grouped {name.upper()}", f"4 of {m}x{n}x8192", "DeepGEMM", floor, make, peer, moved, flops
        )


def _blockscale() -> Iterator[Case]:
    def peer(m: int, n: int, k: int, _: Problem) -> Call:
        """With its own layouts, so that it too launches a single kernel."""
        x, w, x_scale, w_scale, dtype = problems.blockscale(m, n, k, shuffled=False).arguments
        operands = (x, x_scale.T.contiguous().T), (w, w_scale), x.new_empty((m, n), dtype=dtype)
        return partial(import_module("deep_gemm").fp8_gemm_nt, *operands, compiled_dims="nk")

    for m, n, k in [(8192, 512, 4096), (4096, 7168, 2048)]:
        make, moved = partial(problems.blockscale, m, n, k), (m + n) * k + 2 * m * n
        yield Case(
            "block-scale", f"{m}x{n}x{k}", "DeepGEMM", 0.9, make, partial(peer, m, n, k), moved, m * n * k
        )


def _recurrence() -> Iterator[Case]:
    def peer(problem: Problem) -> Call:
        """Its autotuner would keep the first size's choice for all, so it is made to choose again."""
        module = import_module("fla.ops.common.chunk_delta_h")
        tuner = module.chunk_gated_delta_rule_fwd_kernel_h_blockdim64.fn
        tuner.cache, tuner.cache_results = {}, False
        return partial(module.chunk_gated_delta_rule_fwd_h, *problem.arguments)

    for batch, length in [(4, 67856), (1, 16384)]:
        make, values = (
            partial(problems.recurrence, batch, length, 32, states=False),
            batch * length * 32 * 128,
        )
        yield Case(
            "recurrence", f"B={batch} T={length}", "fla-core", 1.1, make, peer, 12 * values, 4 * 128 * values
        )


def _prenorm() -> Iterator[Case]:
    n, peer = 24, _same_arguments("deep_gemm", "tf32_hc_prenorm_gemm")
    for m, k, splits in itertools.product([13, 137, 4096, 8192], [7168, 7680, 28672], [None, 16]):
        shape = f"m={m} k={k}" + (f", {splits} splits" if splits else "")
        moved = 2 * m * k + 4 * n * k + 4 * (splits or 1) * m * (n + 1)
        yield Case(
            "pre-norm",
            shape,
            "DeepGEMM",
            0.9,
            partial(problems.prenorm, m, n, k, splits),
            peer,
            moved,
            4 * m * n * k,
        )
