"""Record real Triton launches for gfx942 and gfx950, as input for `benchmarks.scan.amd_check`.

python -m benchmarks.scan.amd_corpus FOLDER [SOURCE...]
"""

import argparse
import os
import runpy
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

from benchmarks.scorecard import corpus
from benchmarks.scorecard.recording import recorded, tensor

TARGETS = ("gfx942", "gfx950")


def portable_kernels(arch: str) -> Iterator[corpus.Recipe]:
    from benchmarks.kernels import problems

    makers = {
        "matmul": partial(problems.matmul, 4096, 4096, 4096),
        "matmul-odd": partial(problems.matmul, 1000, 131, 333),
        "k-grouped": partial(problems.k_grouped, 1408, 1408, [384, 256]),
        "prenorm": partial(problems.prenorm, 4096, 24, 7168),
        "recurrence": partial(problems.recurrence, 1, [2000, 700], 8),
    }
    if arch == "gfx950":
        makers["blockscale"] = partial(problems.blockscale, 8192, 512, 4096)
        makers["k-grouped-fp8"] = partial(problems.k_grouped, 1024, 1024, [640, 256], problems.FP8)
    for name, make in makers.items():
        yield recorded(name, arch, lambda make=make: make(device="cuda")())


def liger(arch: str) -> Iterator[corpus.Recipe]:
    program = partial(runpy.run_module, "benchmarks.programs.liger_operations", run_name="__main__")
    yield recorded("operations", arch, program)


def fla(arch: str) -> Iterator[corpus.Recipe]:
    from benchmarks.scorecard.sources.fla import gated_delta_rule, softmax_attention, step

    if arch == "gfx950":
        yield recorded("gated-delta-rule-packed", arch, partial(gated_delta_rule, packed=True))
        yield recorded("attention", arch, softmax_attention)
    else:
        yield recorded("gla", arch, partial(step, "gla", "chunk_gla", "key"))


def pipelines(arch: str) -> Iterator[corpus.Recipe]:
    """Ping-pong schedules and, on gfx950, loads into LDS: both leave traffic in flight at barriers."""

    def program() -> None:
        os.environ["TRITON_HIP_USE_ASYNC_COPY"] = str(int(arch == "gfx950"))
        from benchmarks.scan.triton_corpus import LARGE_TILES, attention, matmul

        a, b, c = (tensor(2048, 2048, dtype=dtype) for dtype in ("float16", "float16", "float32"))
        for *tile, warps, stages in LARGE_TILES[: 5 if arch == "gfx950" else 3]:
            grid = (2048 // tile[0], 2048 // tile[1])
            with suppress(RuntimeError):  # Triton 3.6.0 cannot compile one of them
                matmul[grid](a, b, c, 2048, 2048, *tile, num_warps=warps, num_stages=stages)
        for stages in (2, 4)[: 1 + (arch == "gfx950")]:
            attention[(16,)](a, a, a, b, 2048, 128, 64, 128, num_warps=8, num_stages=stages)

    yield recorded(f"triton-{version('triton')}", arch, program)


SOURCES = {"pipelines": pipelines, "unrace": portable_kernels, "liger": liger, "fla": fla}


def record(folder: Path, source: str, recipes: Iterator[corpus.Recipe]) -> None:
    """Each in a process of its own, since a library looks at the GPU once."""
    for recipe in recipes:
        if not os.fork():
            with tempfile.TemporaryDirectory() as cache:
                os.environ.update(TRITON_CACHE_DIR=cache, XDG_CACHE_HOME=cache, UNRACE_CACHE_DIR=cache)
                print(source, recipe.name, len(corpus.build(folder, source, recipe)), "launches", flush=True)
            sys.exit()
        os.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("sources", nargs="*", default=SOURCES)
    options = parser.parse_args()
    for source in options.sources:
        for arch in TARGETS:
            record(options.folder, source, SOURCES[source](arch))


if __name__ == "__main__":
    main()
