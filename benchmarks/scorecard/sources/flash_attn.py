"""flash-attn-4, forward and backward, through the CuTe DSL adapter."""

from collections.abc import Iterator
from functools import partial

from benchmarks.scorecard.corpus import Recipe
from benchmarks.scorecard.recording import backward, offsets, recorded, tensor

BATCH, TOKENS, HEADS = 2, 4096, 16


def dense(width: int = 128, *, queries: int = TOKENS, key_heads: int = HEADS, grad: bool = True, **options):
    from flash_attn.cute import flash_attn_func

    q = tensor(BATCH, queries, HEADS, width, grad=grad)
    k, v = (tensor(BATCH, TOKENS, key_heads, width, grad=grad) for _ in "kv")
    result = flash_attn_func(q, k, v, **options)
    if grad:
        backward(result)


def packed():
    from flash_attn.cute import flash_attn_varlen_func

    starts = offsets(0, 15, 1300, 4372, 8192)
    q, k, v = (tensor(8192, HEADS, 128, grad=True) for _ in "qkv")
    lengths = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": 3820, "max_seqlen_k": 3820}
    backward(flash_attn_varlen_func(q, k, v, causal=True, **lengths))


def recipes() -> Iterator[Recipe]:
    everywhere = {"full": dense, "causal-64": partial(dense, 64, causal=True)}
    recent = {
        "causal-grouped": partial(dense, key_heads=4, causal=True),
        "window": partial(dense, window_size=(512, 0), grad=False),
        "packed": packed,
        "deterministic": partial(dense, causal=True, deterministic=True),
    }
    split = {"decode-split": partial(dense, queries=1, key_heads=2, grad=False, num_splits=4)}
    programs = {
        "sm_80": {name: partial(program, grad=False) for name, program in everywhere.items()},
        "sm_90": everywhere | recent,
        "sm_100": everywhere | recent | split,
        "sm_103": {"causal": partial(dense, causal=True, grad=False)},
    }
    for arch, named in programs.items():
        yield from (recorded(name, arch, program, "flash_attn.cute") for name, program in named.items())
