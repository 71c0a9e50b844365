"""The shared-memory bytes that wgmma and tcgen05 read through a matrix descriptor.

The formulas follow from the canonical layouts of PTX ISA 9.7.15.5.1.2 and 9.7.16.3. The effect of a base
offset is not in the manual; it was measured on an H200.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

CHUNK_BYTES = 16
# Every swizzle repeats within this many bytes, so moving an operand by a multiple just moves its chunks.
REPEAT_BYTES = 1024

_WGMMA_SPANS = (0, 128, 64, 32)
_TCGEN05_SPANS = {0: 0, 1: 128, 2: 128, 4: 64, 6: 32}


class Unsupported(Exception):
    """A layout for which the manual gives no address formula."""


class Descriptor(NamedTuple):
    """`span` is the swizzle's width in bytes, or 0. `atom` is the size of the pieces that it permutes.

    If `continues`, a row that runs past the swizzle's width goes on at `leading` bytes from `start`.
    """

    start: int
    leading: int
    stride: int
    span: int
    atom: int = 16
    base_offset: int = 0
    continues: bool = False


def decode(bits: int, *, tcgen05: bool) -> Descriptor:
    start, leading, stride = ((bits >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    if not tcgen05:
        span, atom = _WGMMA_SPANS[bits >> 62 & 3], 16
    elif bits >> 52 & 1 and bits >> 61 == 2:
        if bits >> 49 & 7:
            raise Unsupported("the manual allows an absolute leading address only with no base offset")
        return Descriptor(start, leading - start, stride, 128, continues=True)
    elif bits >> 61 in _TCGEN05_SPANS and not bits >> 52 & 1:
        span, atom = _TCGEN05_SPANS[bits >> 61], 32 if bits >> 61 == 1 else 16
    else:
        raise Unsupported("the matrix descriptor has a swizzle that the manual does not define for it")
    return Descriptor(start, leading, stride, span, atom, bits >> 49 & 7)


@lru_cache(maxsize=1024)
def operand_chunks(
    descriptor: Descriptor, rows: range, k_bytes: int, element_bytes: int, mn_major: bool
) -> NDArray[np.int64]:
    """The address of each 16-byte chunk in `rows` (along M or N), each `k_bytes` long."""
    start, leading, stride, span, atom, base_offset, continues = descriptor
    if mn_major:
        if continues:
            raise Unsupported("the manual allows an absolute leading address only in a K-major matrix")
        across = np.arange(rows.start * element_bytes // 16 * 16, rows.stop * element_bytes, 16)[:, None]
        k, k_rows = np.arange(k_bytes // element_bytes), 4 if atom == 32 else 8
        if span:
            offsets = across % span + across // span * leading + k % k_rows * span + k // k_rows * stride
        else:
            offsets = across // 16 * stride + k % 8 * 16 + k // 8 * leading
    else:
        row, along = np.arange(rows.start, rows.stop)[:, None], np.arange(0, k_bytes, 16)
        if continues:
            beyond = along - (span - start % span)
            offsets = row % 8 * span + row // 8 * stride + np.where(beyond < 0, along, leading + beyond)
        elif span:
            offsets = row % 8 * span + row // 8 * stride + along % span + along // span * leading
        else:
            offsets = row % 8 * 16 + row // 8 * stride + along // 16 * leading
    return swizzle((start + offsets).ravel(), span, atom, base_offset)


def first_rows(rows: range, k_bytes: int, element_bytes: int, mn_major: bool) -> NDArray[np.int64]:
    """For each of `operand_chunks`, the first row that it holds a part of."""
    if mn_major:
        return np.repeat(
            np.arange(rows.start, rows.stop, CHUNK_BYTES // element_bytes), k_bytes // element_bytes
        )
    return np.repeat(np.arange(rows.start, rows.stop), k_bytes // CHUNK_BYTES)


def swizzle(
    addresses: NDArray[np.int64], span: int, atom: int = 16, base_offset: int = 0
) -> NDArray[np.int64]:
    return addresses ^ ((addresses >> 7) - base_offset & span // atom - 1) * atom if span else addresses
