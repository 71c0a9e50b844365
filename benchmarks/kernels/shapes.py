"""The shapes that are timed: layers of real models, and a random draw that no tuning sees."""

import itertools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

HELD_OUT_SEED = 3141
BATCHES = (1, 16, 64, 128, 256, 512, 2048, 16384)

# Each layer's (n, k).
LLAMA_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
LLAMA_70B_IN_EIGHTHS = [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584)]
QWEN_7B = [(4608, 3584), (37888, 3584), (3584, 18944)]
DEEPSEEK_V3 = [
    (2112, 7168),
    (24576, 1536),
    (32768, 512),
    (7168, 16384),
    (4096, 7168),
    (7168, 2048),
    (576, 7168),
]
DEEPSEEK_ROUTER, LLAMA_VOCABULARY = (256, 7168), (128256, 4096)


class Shape(NamedTuple):
    """The arguments of the function in `problems`."""

    sizes: tuple[Any, ...]
    options: dict[str, Any]
    is_held_out: bool = False


def _shape(*sizes: Any, **options: Any) -> Shape:
    return Shape(sizes, options)


def _held_out(*sizes: Any, **options: Any) -> Shape:
    return Shape(sizes, options, True)


def log_uniform(draw: random.Random, low: int, high: int, multiple: int = 1) -> int:
    return max(1, round(low * (high / low) ** draw.random() / multiple)) * multiple


def random_gemm(draw: random.Random, n_multiple: int, k_multiple: int) -> tuple[int, int, int]:
    return (
        log_uniform(draw, 1, 16384),
        log_uniform(draw, 512, 32768, n_multiple),
        log_uniform(draw, 512, 16384, k_multiple),
    )


def _layers(layers: list[tuple[int, int]], step: int) -> Iterator[tuple[int, int, int]]:
    """Each layer takes every `step`th batch size, from a different start."""
    return ((m, n, k) for index, (n, k) in enumerate(layers) for m in BATCHES[index % step :: step])


def matmul() -> Iterator[Shape]:
    for sizes in _layers([*LLAMA_8B, *LLAMA_70B_IN_EIGHTHS, *QWEN_7B, DEEPSEEK_ROUTER], 3):
        yield _shape(*sizes, layout="nt")
    yield _shape(8, *LLAMA_VOCABULARY, layout="nt")
    small = [(1, 7168, 4096), (16, 4096, 14336), (128, 4096, 4096), (512, 512, 16384), (1024, 1024, 1024)]
    for sizes, layout in itertools.product(small, ["nn", "nt"]):
        yield _shape(*sizes, layout=layout)
    for sizes, layout in itertools.product(
        [(4096,) * 3, (64, 8192, 3584), (1000, 3000, 5000)], ["nn", "nt", "tn", "tt"]
    ):
        yield _shape(*sizes, layout=layout)
    yield from (
        _shape(*sizes, layout="tn") for sizes in [(4096, 14336, 8192), (1280, 8192, 16384)]
    )  # gradients
    yield from (_shape(*sizes, layout="nt") for sizes in [(333, 50257, 768), (777, 1001, 1003)])
    yield _shape(8192, 8192, 8200, layout="nn")
    draw = random.Random(HELD_OUT_SEED + 5)
    for layout in ["nn", "nt", "nt", "tn", "tt"] * 4:
        m, n, k = random_gemm(draw, 8, 8)
        yield _held_out(m + -m % 8 if layout[0] == "t" else m, n, k, layout=layout)


def blockscale() -> Iterator[Shape]:
    reported = [(1, 7168, 2048), (64, 2112, 7168), (128, 24576, 1536), (8192, 512, 4096), (4096, 7168, 2048)]
    for index, sizes in enumerate(
        dict.fromkeys([*reported, *_layers([*DEEPSEEK_V3, *LLAMA_8B[2:], QWEN_7B[0]], 3)])
    ):
        yield _shape(*sizes, shuffled=index < len(reported) or index % 2 == 0)
    draw = random.Random(HELD_OUT_SEED + 1)
    for index in range(12):
        yield _held_out(*random_gemm(draw, 64, 128), shuffled=index % 2 == 0)


def k_grouped() -> Iterator[Shape]:
    """m is a multiple of 512: DeepGEMM can hang the GPU unless each group has an even number of tiles."""
    yield from (_shape(m, n, [8192] * 4) for m, n in [(4096, 7168), (7168, 2048)])
    yield _shape(4096, 7168, [128, 5120, 0, 1024, 2944, 256, 0, 768])
    yield _shape(1536, 2048, [128 * (index * 7 % 11) for index in range(32)])  # Qwen3-30B's experts
    yield _shape(2048, 768, [256] * 16)
    yield _shape(512, 1024, [4096, 1024, 0, 2048, 384, 8192])
    draw = random.Random(HELD_OUT_SEED + 2)
    for _ in range(3):
        ks = [log_uniform(draw, 128, 4096, 128) * (draw.random() > 0.15) for _ in range(draw.randint(5, 24))]
        yield _held_out(log_uniform(draw, 512, 4096, 512), log_uniform(draw, 512, 8192, 128), ks)


def recurrence() -> Iterator[Shape]:
    ragged = [3000, 17, 512, 1, 1900, 64, 700, 1998]
    yield from (_shape(*sizes, 32, states=False) for sizes in [(4, 67856), (1, 16384)])
    yield from (_shape(*sizes, 16, size, size) for size in (64, 256) for sizes in [(1, 8192), (8, 2048)])
    yield _shape(4, 4096, 8, 192, 384)
    yield _shape(4, 4096, 16, 96, 192)
    yield from (_shape(*sizes, 32, key_heads=16) for sizes in [(1, 512), (64, 256)])  # Qwen3-Next
    yield _shape(1, ragged, 32, key_heads=16, v_first=True)
    yield from (_shape(*sizes, 32, gates=("gk",)) for sizes in [(1, 8192), (8, 2048)])  # Kimi Linear
    yield _shape(1, ragged, 16, 256, 256, gates=("gk",), v_first=True)
    yield from (_shape(2, 4096, 32, chunk_size=size) for size in (16, 32))
    draw = random.Random(HELD_OUT_SEED + 3)
    for _ in range(4):
        lengths, size = (
            [log_uniform(draw, 16, 8192) for _ in range(draw.randint(1, 12))],
            draw.choice([64, 128, 256]),
        )
        options = {"gates": draw.choice([("g",), ("gk",)]), "v_first": draw.random() < 0.5}
        yield _held_out(1, lengths, draw.choice([4, 8, 16, 32]), size, size, **options)


def prenorm() -> Iterator[Shape]:
    for m, k, splits in itertools.product([13, 137, 512, 4096, 8192], [7168, 7680, 28672], [None, 16]):
        yield _shape(m, 24, k, splits)
    yield from (
        _shape(m, 24, 16384, splits)
        for m, splits in [(1, 64), (256, 32), (1024, 8), (2048, 4), (16384, None)]
    )
    draw = random.Random(HELD_OUT_SEED + 4)
    for _ in range(8):
        yield _held_out(
            log_uniform(draw, 1, 16384), 24, log_uniform(draw, 4096, 32768, 64), draw.choice([None, 4, 16])
        )
