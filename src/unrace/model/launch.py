"""One launch of one kernel: everything that finds kernels yields these."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Literal

Dim3 = tuple[int, int, int]
# "auto" and "full" mean the same: every CTA is checked.
GlobalMemory = Literal["auto", "full", "off"]


class _NoGrid(tuple[int, int, int]):
    """One CTA, because nobody said how many."""

    def __repr__(self) -> str:
        return "NO_GRID"


NO_GRID: Dim3 = _NoGrid((1, 1, 1))


@dataclass(frozen=True)
class Buffer:
    """A pointer into global memory.

    Buffers with the same non-empty `name` are one allocation; one with no name aliases nothing.
    `offset` is where the pointer stands in the allocation. `data` is the allocation's contents from its
    first byte on, or None if they are unknown.

    Where the pointer is a tensor's, `shape` and `strides` (in elements, outermost first) describe the view
    that starts at `offset`, so that a report can name an index. Only `size_bytes` bounds an access.
    """

    name: str = ""
    offset: int = 0
    size_bytes: int | None = None
    data: bytes | None = None
    shape: tuple[int, ...] = field(default=(), compare=False)
    strides: tuple[int, ...] = field(default=(), compare=False)
    element_bytes: int = field(default=0, compare=False)


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor. Dimensions run innermost first, as in `cuTensorMapEncodeTiled`.

    `strides_bytes` has no entry for the innermost dimension. `shape`, `strides_bytes` and `buffer` serve
    only the global-memory checks. `padded` is for 4- and 6-bit elements that take a byte each in shared
    memory. `element_type` is PTX's name for it (`bf16`, `s32`), if known. With `nan_fill`, what lies outside
    the tensor reads as NaN instead of zero. An im2col map has the corners of its bounding box, W first, and
    its `box` is the channels of a pixel and the pixels of a column.
    """

    element_bits: int
    box: tuple[int, ...]
    swizzle_bytes: int = 0
    shape: tuple[int, ...] = ()
    strides_bytes: tuple[int, ...] = ()
    element_strides: tuple[int, ...] = ()
    is_float: bool = True
    padded: bool = False
    buffer: Buffer = Buffer()
    element_type: str = field(default="", compare=False)
    nan_fill: bool = False
    swizzle_atomicity: int = 0  # as tensormap.replace numbers it: 16 bytes, 32, 32 with a flip, or 64
    lower_corner: tuple[int, ...] = ()
    upper_corner: tuple[int, ...] = ()
    interleave_bytes: int = 0

    @property
    def rank(self) -> int:
        return len(self.lower_corner) + 2 if self.lower_corner else len(self.box)


@dataclass(frozen=True)
class Struct:
    """A parameter passed by value: its bytes, overlaid with pointers and tensor maps at byte offsets."""

    data: bytes = b""
    fields: Mapping[int, Buffer | TensorMap] = field(default_factory=dict)


# A TensorMap given for a 64-bit parameter is a pointer to that map in global memory.
Argument = int | float | Buffer | TensorMap | Struct


@dataclass(frozen=True)
class Launch:
    """A kernel's PTX and how it is launched. What is None is taken from the PTX.

    `grid` counts CTAs. `smem` is dynamic shared memory in bytes. `args` is keyed by parameter position
    or name. `arg_names` gives the source's names for the parameters, by position. `config` holds the
    tuning parameters that tell this launch from its siblings. `ptx_name` is how reports call the PTX.
    A `cooperative` launch has all its CTAs resident at once, or is refused by the driver.
    """

    ptx: str = field(repr=False)
    kernel: str | None = None
    arch: str | None = None
    grid: Dim3 = NO_GRID
    block: Dim3 | None = None
    cluster: Dim3 | None = None
    smem: int | None = None
    args: Mapping[int | str, Argument] = field(default_factory=dict)
    arg_names: tuple[str, ...] = ()
    sm_count: int | None = None
    dependent_launch: bool = False
    config: Mapping[str, int | float | str | bool | None] = field(default_factory=dict)
    ptx_name: str = "<ptx>"
    cooperative: bool = False
    comment: str = ""

    def as_it_would_run(self) -> "Launch":
        """With one CTA, if no grid was given."""
        return self if self.has_grid else replace(self, grid=(1, 1, 1))

    @property
    def has_grid(self) -> bool:
        """False if the grid is one CTA only because none was given."""
        return not isinstance(self.grid, _NoGrid)

    def identity(self) -> str:
        """Equal, in any process, for launches that differ at most in their `config` and `comment`."""
        total = hashlib.sha256()
        for part in _spelt_out(replace(self, config={}, comment="")):
            total.update(len(part).to_bytes(8, "little"))
            total.update(part)
        return total.hexdigest()


def _spelt_out(value: object) -> Iterator[bytes]:
    if is_dataclass(value):
        yield type(value).__name__.encode()
        for each in fields(value):
            yield from _spelt_out(getattr(value, each.name))
    elif isinstance(value, Mapping):
        yield b"%d entries" % len(value)
        for key in sorted(value, key=repr):
            yield repr(key).encode()
            yield from _spelt_out(value[key])
    elif isinstance(value, str | bytes):
        yield type(value).__name__.encode()
        yield value if isinstance(value, bytes) else value.encode(errors="surrogatepass")
    else:
        yield repr(value).encode()
