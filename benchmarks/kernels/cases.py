"""Each row: a call of ours, the same call of its peers, and the work that any kernel must do."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.kernels import peers, problems, shapes
from benchmarks.kernels.peers import Peer
from benchmarks.kernels.problems import FP8, Problem
from unrace.kernels.arguments import ceil_div

SWAPPED_BELOW = 32  # rows, under which FlashInfer swaps its operands


@dataclass(frozen=True)
class Case:
    operation: str
    shape: str
    is_held_out: bool
    make: Callable[..., Problem]
    peers: Mapping[str, Peer]
    moved_bytes: int
    flops: float  # as 16-bit ones: FP8 counts half, and TF32 double


def all_cases() -> list[Case]:
    return [*_matmul(), *_blockscale(), *_k_grouped(), *_recurrence(), *_prenorm()]


def _matmul() -> Iterator[Case]:
    for (m, n, k), options, is_held_out in shapes.matmul():
        make = partial(problems.matmul, m, n, k, torch.float16 if k == 8200 else torch.bfloat16, **options)
        label, rivals = (
            f"{m}x{n}x{k} {options['layout']}",
            {"cuBLAS": peers.same_arguments("torch", "matmul")},
        )
        yield Case("matmul", label, is_held_out, make, rivals, 2 * (m * k + n * k + m * n), 2 * m * n * k)


def _blockscale() -> Iterator[Case]:
    for (m, n, k), options, is_held_out in shapes.blockscale():
        rivals = {"DeepGEMM": peers.deep_gemm_blockscale}
        if m < SWAPPED_BELOW:
            rivals["FlashInfer"] = peers.flashinfer_blockscale
        label, make = (
            f"{m}x{n}x{k}" + " shuffled" * options["shuffled"],
            partial(problems.blockscale, m, n, k, **options),
        )
        yield Case("block-scale", label, is_held_out, make, rivals, (m + n) * k + 2 * m * n, m * n * k)


def _k_grouped() -> Iterator[Case]:
    for name, layout, dtype in [("bf16", "tn", torch.bfloat16), ("fp8", "nt", FP8)]:
        rivals = {"DeepGEMM": peers.same_arguments("deep_gemm", f"k_grouped_{name}_gemm_{layout}_contiguous")}
        for (m, n, ks), _, is_held_out in shapes.k_grouped():
            assert m % 512 == 0, "DeepGEMM can hang the GPU unless each group has an even number of tiles"
            depths = f"{ks[0]}" if len(set(ks)) == 1 else f"({min(ks)} to {max(ks)})"
            make = partial(problems.k_grouped, m, n, ks, dtype, c="d")
            moved = dtype.itemsize * (m + n) * sum(ks) + 8 * sum(map(bool, ks)) * m * n
            label, flops = f"{len(ks)} of {m}x{n}x{depths}", dtype.itemsize * m * n * sum(ks)
            yield Case(f"k-grouped {name.upper()}", label, is_held_out, make, rivals, moved, flops)


def _recurrence() -> Iterator[Case]:
    for sizes, options, is_held_out in shapes.recurrence():
        batch, length, heads, key_dim, value_dim = (*sizes, 128, 128)[:5]
        lengths = [length] * batch if isinstance(length, int) else length
        chunks = sum(ceil_div(each, options.get("chunk_size", 64)) for each in lengths)
        tokens, cells = sum(lengths), heads * key_dim * value_dim
        moved = 2 * tokens * ((options.get("key_heads", heads) + heads) * key_dim + 2 * heads * value_dim)
        moved += 2 * chunks * cells + 8 * len(lengths) * cells * options.get("states", True)
        words = [
            f"B={batch} T={length}" if isinstance(length, int) else f"{len(lengths)} joined T={tokens}",
            f"{heads} of {key_dim}x{value_dim}",
            *options.get("gates", ()),
            *["v first"] * options.get("v_first", False),
            *[f"chunk {options.get('chunk_size')}"] * ("chunk_size" in options),
        ]
        make, rivals = partial(problems.recurrence, *sizes, **options), {"fla-core": peers.fla_recurrence}
        yield Case("recurrence", ", ".join(words), is_held_out, make, rivals, moved, 4 * tokens * cells)


def _prenorm() -> Iterator[Case]:
    rivals = {"DeepGEMM": peers.same_arguments("deep_gemm", "tf32_hc_prenorm_gemm")}
    for (m, n, k, splits), _, is_held_out in shapes.prenorm():
        label = f"m={m} k={k}" + (f", {splits} splits" if splits else "")
        moved = 2 * m * k + 4 * n * k + 4 * (splits or 1) * m * (n + 1)
        make = partial(problems.prenorm, m, n, k, splits)
        yield Case("pre-norm", label, is_held_out, make, rivals, moved, 4 * m * n * k)
