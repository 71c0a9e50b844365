"""Each peer's call on one of our problems. Making one raises ImportError if the peer is not installed."""

from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch

from benchmarks.kernels import problems
from benchmarks.kernels.problems import Problem

Call = Callable[[], object]
Peer = Callable[[Problem], Call]


def same_arguments(module: str, function: str) -> Peer:
    return lambda problem: partial(getattr(import_module(module), function), *problem.arguments)


def _plain_blockscale(problem: Problem) -> tuple[torch.Tensor, ...]:
    """With the layouts that both peers read in place, so that they too launch a single kernel."""
    (m, k), n = problem.arguments[0].shape, len(problem.arguments[1])
    x, w, x_scale, w_scale, dtype = problems.blockscale(m, n, k, shuffled=False).arguments
    padded = x_scale.new_ones((x_scale.shape[1], m + -m % 4))
    return x, w, padded.T[:m].copy_(x_scale), w_scale, x.new_empty((m, n), dtype=dtype)


def deep_gemm_blockscale(problem: Problem) -> Call:
    gemm = import_module("deep_gemm").fp8_gemm_nt
    x, w, x_scale, w_scale, d = _plain_blockscale(problem)
    return partial(gemm, (x, x_scale), (w, w_scale), d, compiled_dims="nk")


def flashinfer_blockscale(problem: Problem) -> Call:
    return partial(import_module("flashinfer.gemm").fp8_blockscale_gemm_sm90, *_plain_blockscale(problem))


def fla_recurrence(problem: Problem) -> Call:
    """Its autotuner would keep the first size's choice for all, so it is made to choose again."""
    module, testing = import_module("fla.ops.common.chunk_delta_h"), import_module("triton.testing")
    tuner = module.chunk_gated_delta_rule_fwd_kernel_h_blockdim64.fn
    tuner.cache, tuner.cache_results = {}, False
    tuner.do_bench = partial(testing.do_bench, warmup=1, rep=6)
    return partial(module.chunk_gated_delta_rule_fwd_h, *problem.arguments)
