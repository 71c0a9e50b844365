"""A twin is a kernel whose broken and fixed forms differ by one step. Helpers here compute its answer."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from unrace import Buffer, Launch, TensorMap
from unrace.sources.nvcc import compile_cuda

KERNELS = Path(__file__).parent / "kernels"
BUFFER_FLOATS = 16384
IN, OUT = (Buffer(name, size_bytes=4 * BUFFER_FLOATS) for name in ("in", "out"))
ROWS_OF_IN = TensorMap(32, box=(4, 16), shape=(4, 1024), strides_bytes=(16,), buffer=IN)


@dataclass(frozen=True)
class Twin:
    """`answer` gives the start of the fixed form's `out` from `in`. Without one, the twin is never run.

    `may_stall` says that the broken form can hang or fault a GPU, so it is only ever checked.
    A file whose name starts with `blackwell` is compiled for sm_100a, and any other for sm_90a.
    """

    name: str
    code: str
    answer: Callable[[np.ndarray], np.ndarray] | None = None
    threads: int = 128
    ctas: int = 1
    smem: int = 0
    may_stall: bool = False
    dependent_launch: bool = False

    @property
    def source(self) -> Path:
        return _definitions()[self.name][0]

    @property
    def reported_lines(self) -> set[int]:
        return _definitions()[self.name][1]

    def launch(self, *, fixed: bool) -> Launch:
        ptx = compile_twins(self.source, fixed=fixed)
        takes_map = f"{self.name}_param_2" in ptx
        return Launch(
            ptx,
            kernel=self.name,
            grid=(self.ctas, 1, 1),
            block=(self.threads, 1, 1),
            smem=self.smem,
            args=dict(enumerate([IN, OUT, ROWS_OF_IN][: 2 + takes_map])),
            dependent_launch=self.dependent_launch,
            ptx_name=self.source.with_suffix(".ptx").name,
        )


@cache
def _definitions() -> dict[str, tuple[Path, set[int]]]:
    """Each kernel's file and marked lines."""
    found = {}
    for source in sorted(KERNELS.glob("*.cu")):
        marked: set[int] = set()
        for number, line in enumerate(source.read_text().splitlines(), 1):
            if header := re.match(r"TWIN .*?(\w+)\(const", line):
                marked = set()
                found[header[1]] = source, marked
            elif line.endswith("// reported"):
                marked.add(number)
    return found


def defined_kernels() -> set[str]:
    return set(_definitions())


@cache
def compile_twins(source: Path, *, fixed: bool) -> str:
    arch = "sm_100a" if source.stem.startswith("blackwell") else "sm_90a"
    return compile_cuda(source, arch, define=[f"FIXED={int(fixed)}"])


def rows(x, count, width=128):
    return x[: count * width].reshape(count, width)


def reversed_rows(count=1, width=128):
    return lambda x: rows(x, count, width)[:, ::-1]


def first(count):
    return lambda x: x[:count]


def swapped_pair(x):
    return rows(x, 2)[::-1]


def operand(floats):
    """The matrix that the `OPERAND` descriptor sees in these floats."""
    return floats.reshape(-1, 2, 8, 4).transpose(0, 2, 1, 3).reshape(-1, 8)


def product(x, steps):
    """The sum of A B^T over the given steps, in the order of the accumulator's registers."""
    d = sum(operand(x[:512]) @ operand(x[512 + 64 * step :][:64]).T for step in steps)
    return d.reshape(4, 2, 8, 4, 2).transpose(0, 2, 3, 1, 4)
