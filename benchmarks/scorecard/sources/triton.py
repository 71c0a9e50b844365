"""What the installed Triton makes of TMA and warp-specialised matmul and attention."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import triton
from triton.runtime.cache import triton_key
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.scorecard.corpus import Recipe, direct
from benchmarks.scorecard.sources import triton_programs as programs
from unrace import Launch, TensorSpec
from unrace.model.cards import card_for
from unrace.sources.triton.compile import launches

M, N, K = 8192, 8192, 4096
HEADS, LENGTH, WIDTH = 32, 4096, 128


def tiled(rows: int, columns: int, *box: int, dtype: str = "bfloat16") -> TensorDescriptor:
    return TensorDescriptor(TensorSpec((rows, columns), dtype), [rows, columns], [columns, 1], list(box))


def operands(block_n: int, dtype: str = "bfloat16") -> list[TensorDescriptor]:
    block_k = 64 if dtype == "bfloat16" else 128
    return [tiled(M, K, 128, block_k, dtype=dtype), tiled(N, K, block_n, block_k, dtype=dtype)]


def matmul(arch: str, block_n: int = 128, dtype: str = "bfloat16", **meta) -> list[Launch]:
    args = [*operands(block_n, dtype), tiled(M, N, 128, block_n), K]
    return launches(programs.tma_matmul, (M // 128, N // block_n), args, meta, arch)


def persistent(arch: str, **meta) -> list[Launch]:
    args = [*operands(128), tiled(M, N, 128, 128), M, N, K]
    return launches(programs.persistent_matmul, card_for(arch).sm_count, args, meta, arch)


def device_maps(arch: str, **meta) -> list[Launch]:
    args = [*(TensorSpec(shape, "bfloat16") for shape in ((M, K), (N, K), (M, N))), M, N, K, 128]
    return launches(programs.device_map_matmul, card_for(arch).sm_count, args, meta, arch)


def grouped(arch: str) -> list[Launch]:
    ends = np.cumsum([1000, 3072, 24, 4096], dtype=np.int32)
    tensors = (TensorSpec(shape, "bfloat16") for shape in ((M, K), (4 * 4096, K), (M, 4096)))
    return launches(
        programs.grouped_matmul, card_for(arch).sm_count, [*tensors, ends, 4, 4096, K, 128], {}, arch
    )


def split_k(arch: str) -> list[Launch]:
    args = [
        tiled(256, 32768, 128, 64),
        tiled(2048, 32768, 128, 64),
        tiled(256, 2048, 128, 128, dtype="float32"),
    ]
    return launches(programs.split_k_matmul, (2, 16, 4), [*args, 32768], {}, arch)


def attention(arch: str, **meta) -> list[Launch]:
    args = [tiled(HEADS * LENGTH, WIDTH, rows, WIDTH) for rows in (128, 64, 64, 128)]
    args += [TensorSpec(HEADS * LENGTH, "float32"), LENGTH]
    return launches(programs.attention, (LENGTH // 128, HEADS), args, meta, arch)


def device_map_attention(arch: str, **meta) -> list[Launch]:
    args = [TensorSpec((HEADS * LENGTH, WIDTH), "bfloat16") for _ in "qkvo"]
    args += [TensorSpec(HEADS * LENGTH, "float32"), LENGTH]
    return launches(programs.device_map_attention, (LENGTH // 128, HEADS), args, meta, arch)


def attention_backward(arch: str) -> list[Launch]:
    args = [tiled(HEADS * LENGTH, WIDTH, rows, WIDTH) for rows in (64, 128, 128, 64, 128, 128)]
    args += [TensorSpec(HEADS * LENGTH, "float32"), TensorSpec(HEADS * LENGTH, "float32"), LENGTH]
    meta = {"num_warps": 8, "num_stages": 2}
    return launches(programs.attention_backward, (LENGTH // 128, HEADS), args, meta, arch)


def recipes() -> Iterator[Recipe]:
    triton_key()  # Hashing Triton's own files is no part of a kernel's compile time.
    specialised_attention = {"SPECIALISE": True, "num_stages": 2}
    both = {
        "matmul": partial(matmul, block_n=256, SPECIALISE=False, num_warps=8),
        "matmul-fp8": partial(matmul, dtype="float8_e4m3fn", SPECIALISE=False, num_stages=4),
        "matmul-two-ctas": partial(matmul, block_n=256, SPECIALISE=False, num_ctas=2),
        "persistent": partial(persistent, SPECIALISE=False, FLATTEN=True, num_warps=8, num_stages=4),
        "device-maps": partial(device_maps, SPECIALISE=False, FLATTEN=True),
        "grouped": grouped,
        "split-k": split_k,
        "attention": partial(attention, CAUSAL=False, SPECIALISE=False, num_warps=8),
        "attention-causal": partial(attention, CAUSAL=True, SPECIALISE=False, num_warps=8),
        "attention-device-maps-ws": partial(device_map_attention, CAUSAL=False, **specialised_attention),
        "attention-backward": attention_backward,
    }
    # On Hopper, warp specialisation takes neither a flattened loop nor a store through a host's map.
    hopper = {"device-maps-ws": partial(device_maps, SPECIALISE=True, FLATTEN=False)}
    blackwell = {
        "matmul-ws": partial(matmul, SPECIALISE=True),
        "persistent-ws": partial(persistent, SPECIALISE=True, FLATTEN=True),
        "device-maps-ws": partial(device_maps, SPECIALISE=True, FLATTEN=True),
        "attention-ws": partial(attention, CAUSAL=False, **specialised_attention),
        "attention-causal-ws": partial(attention, CAUSAL=True, **specialised_attention),
    }
    for arch, builders in (("sm_90", both | hopper), ("sm_100", both | blackwell)):
        for name, build in builders.items():
            yield direct(f"{arch.replace('_', '')}-{name}-{triton.__version__}", partial(build, arch))
