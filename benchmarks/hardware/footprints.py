"""The operand layouts whose wgmma footprints are measured."""

from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

from unrace import Buffer, Launch
from unrace.sources.nvcc import compile_cuda

CHUNKS = 1024
_SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}


@cache
def probes_ptx() -> str:
    return compile_cuda(Path(__file__).with_name("probes.cu"), "sm_90")


@dataclass(frozen=True)
class Layout:
    """`start` is in bytes, from an address that is a multiple of 1024."""

    operand: str
    major: str
    swizzle: int
    start: int
    base_offset: int = 0

    def __str__(self) -> str:
        place = f"start={self.start} base={self.base_offset}"
        return f"{self.operand} {self.major}-major swizzle={self.swizzle} {place}"

    @property
    def arguments(self) -> list[int]:
        # Strides with gaps, and unlike each other, so that mixing the two up shows.
        leading, stride = (256, 1280) if not self.swizzle else (3072, 1024)
        fields = self.start >> 4, leading << 12, stride << 28, self.base_offset << 49
        return [sum(fields) | _SWIZZLE_CODES[self.swizzle] << 62, self.operand == "B", self.major == "MN"]

    def racing(self, chunks: set[int]) -> Launch:
        """A launch in which unordered stores hit these chunks."""
        marks = Buffer("racing", data=bytes(chunk in chunks for chunk in range(CHUNKS)))
        args = dict(enumerate([*map(int, self.arguments), marks, Buffer("warps")]))
        return Launch(probes_ptx(), "wgmma_footprint", grid=(1, 1, 1), block=(256, 1, 1), smem=0, args=args)


LAYOUTS = [
    *(Layout(*each, 0) for each in product("AB", ("K", "MN"), _SWIZZLE_CODES)),
    *(Layout(operand, "K", swizzle, 32) for operand, swizzle in product("AB", (64, 128))),
    *(Layout("B", "MN", 128, start) for start in (64, 2048)),
    *(Layout("B", "K", swizzle, 384, base) for swizzle, base in product((64, 128), (0, 3))),
]
