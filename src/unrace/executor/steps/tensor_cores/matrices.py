"""From the bytes of a matrix to its numbers."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from unrace.executor.simt.wave import Wave
from unrace.executor.stops import Fault, Undefined
from unrace.hardware import matrix_descriptors
from unrace.hardware.matrix_descriptors import CHUNK_BYTES
from unrace.ir.arithmetic.formats import FORMATS
from unrace.ir.arithmetic.lanes import F32, F64, S8, S32, S64, U8, U16, U32, Lanes
from unrace.model.targets import SHARED_START

# Operands, product and accumulator of this many elements stay in the cache together.
ELEMENTS_AT_ONCE = 1 << 16
# How elements of under 8 bits lie: end to end, 16 at the start of each 16 bytes, or one in each byte.
Packing = Literal["dense", "padded", "bytes"]


def fields(data: Lanes, bits: int, packing: Packing = "dense") -> Lanes:
    """Each element of 1, 4 or 6 bits along the last axis of some bytes, in a byte of its own."""
    if packing == "bytes":
        return data >> 2 & 0xF if bits == 4 else data & 0x3F
    outer = data.shape[:-1]
    if packing == "padded":
        data = data.reshape(*outer, -1, CHUNK_BYTES)[..., : 2 * bits]
    if bits == 4:
        return np.stack([data & 0xF, data >> 4], axis=-1).reshape(*outer, -1)
    single = np.unpackbits(data, axis=-1, bitorder="little").reshape(*outer, -1, bits)
    return np.packbits(single, axis=-1, bitorder="little")[..., 0]


def numbers(data: Lanes, type_name: str, packing: Packing = "dense") -> Lanes:
    """The elements along the last axis of `data`, which must be contiguous."""
    if type_name == "tf32":
        return (data.view(U32) & np.uint32(0xFFFFE000)).view(F32)
    if type_name in ("f32", "f64", "s32"):
        return data.view({"f32": F32, "f64": F64, "s32": S32}[type_name])
    if number := FORMATS.get(type_name):
        codes = data.view(number.codes)
        return number.decode(fields(codes, number.bits, packing) if number.bits < 7 else codes)
    if type_name in ("s8", "u8"):
        return data.view(S8 if type_name == "s8" else U8).astype(F64)
    values = fields(data.view(U8), int(type_name[1:])).astype(F64)
    return np.where(values < 8, values, values - 16) if type_name == "s4" else values


def accumulated(product: Lanes, old: Lanes | None, type_name: str, *, saturates: bool = False) -> Lanes:
    """Adds the old values to a product that it may change, and gives the accumulator's type; f16 as its
    codes.
    """
    if type_name == "s32":
        total = product.astype(S64) + (0 if old is None else old)
        return (np.clip(total, -1 << 31, (1 << 31) - 1) if saturates else total).astype(U32)
    total = product if old is None else np.add(product, old, out=product)
    return FORMATS["f16"].encode(total) if type_name == "f16" else total


def expanded(data: Lanes, indices: Lanes, type_name: str) -> Lanes:
    """A sparse matrix's rows with their zeros put back. Each 4 bits of `indices` place two units
    among four.
    """
    units = data.view(U16 if type_name in ("f16", "bf16", "tf32") else U8)
    pairs = units.reshape(*units.shape[:-1], -1, 2)
    dense = np.zeros((*pairs.shape[:-1], 4), units.dtype)
    np.put_along_axis(dense, np.stack([indices & 3, indices >> 2], axis=-1), pairs, axis=-1)
    return dense.reshape(*units.shape[:-1], -1)


def scaled(values: Lanes, scales: Lanes) -> Lanes:
    """Each row is cut into as many blocks as it has scales."""
    return (values.reshape(*scales.shape, -1) * scales[..., None]).reshape(values.shape)


class SharedOperand(NamedTuple):
    """An operand in shared memory: `rows` along M or N, and `k_bytes` of each for one instruction."""

    rows: int
    k_bytes: int
    element_bytes: int
    mn_major: bool
    tcgen05: bool

    def read(self, wave: Wave, ctas: Lanes, descriptors: Sequence[int]) -> Lanes:
        """The operands of several instructions, joined along K. Bytes by CTA, row and K; or CTA, K
        and row.
        """
        chunks = _chunks(self, tuple(descriptors), wave.shared.size)
        cells = wave.shared.cells(CHUNK_BYTES).reshape(wave.size, -1)
        if ctas[-1] - ctas[0] + 1 == len(ctas) and (len(ctas) < 3 or (np.diff(ctas) == 1).all()):
            return cells[ctas[0] : ctas[-1] + 1].take(chunks, axis=1).view(U8)
        return cells.take(ctas[:, None, None] * cells.shape[1] + chunks).view(U8)

    def numbers(self, data: Lanes, type_name: str, packing: Packing = "dense") -> Lanes:
        """By CTA, row and K."""
        values = numbers(data, type_name, packing)
        return values.swapaxes(1, 2) if self.mn_major else values


@lru_cache(maxsize=1024)
def _chunks(operand: SharedOperand, descriptors: tuple[int, ...], shared_bytes: int) -> Lanes:
    pieces = []
    for bits in descriptors:
        try:
            descriptor = matrix_descriptors.decode(bits, tcgen05=operand.tcgen05)
            addresses = matrix_descriptors.operand_chunks(descriptor, range(operand.rows), *operand[1:4])
        except matrix_descriptors.Unsupported as error:
            raise Undefined(str(error)) from None
        k = operand.k_bytes // operand.element_bytes
        pieces.append(addresses.reshape(-1, k).T if operand.mn_major else addresses.reshape(operand.rows, -1))
    addresses = np.concatenate(pieces, axis=0 if operand.mn_major else 1)
    if addresses.min() < SHARED_START or addresses.max() + CHUNK_BYTES > shared_bytes:
        raise Fault(
            f"the matrix descriptor {descriptors[0]:#x} reaches outside the CTA's shared memory", "stray"
        )
    return np.ascontiguousarray(addresses // CHUNK_BYTES)
