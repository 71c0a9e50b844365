"""Which thread holds which element of a matrix (PTX ISA 9.7.14.5, 9.7.14.6, 9.7.15.5 and 9.7.16.2.3).

Every layout is made of blocks of 8 rows. Lane 4g + t holds a part of row g: of an operand its word t of four,
and of an accumulator its elements 2t and 2t + 1 of eight. Registers go down the blocks first, and then
across. Arrays of registers are by register, warp and lane; arrays of matrices by warp, row and column.
"""

from typing import Any

import numpy as np

from unrace.hardware.tensor_memory import LANES
from unrace.model.threads import WARP, WARPGROUP

Array = Any


def operand_rows(words: Array, rows: int) -> Array:
    """The words of A's rows, or of B's columns."""
    quads = words.view(f"V{4 * words.itemsize}").reshape(-1, rows // 8, words.shape[1], 8)
    return (
        np.ascontiguousarray(quads.transpose(2, 1, 3, 0)).view(words.dtype).reshape(words.shape[1], rows, -1)
    )


def operand_words(matrix: Array) -> Array:
    warps, rows, _ = matrix.shape
    return matrix.reshape(warps, rows // 8, 8, -1, 4).transpose(3, 1, 0, 2, 4).reshape(-1, warps, WARP)


def accumulator_elements(matrix: Array) -> Array:
    warps, rows, _ = matrix.shape
    return matrix.reshape(warps, rows // 8, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(-1, warps, WARP)


def accumulator_rows(elements: Array, rows: int) -> Array:
    warps = elements.shape[1]
    return (
        elements.reshape(-1, rows // 8, 2, warps, 8, 4).transpose(3, 1, 4, 0, 5, 2).reshape(warps, rows, -1)
    )


def warpgroup_elements(matrix: Array) -> Array:
    """From 64 rows to the registers of a warpgroup, whose warps have 16 rows each: by CTA, register and
    thread.
    """
    ctas = len(matrix)
    return matrix.reshape(ctas, 4, 2, 8, -1, 4, 2).transpose(0, 4, 2, 6, 1, 3, 5).reshape(ctas, -1, WARPGROUP)


def loaded_words(rows: Array, shape: str, transposed: bool) -> Array:
    """ldmatrix, from the 16 bytes of each row that a warp addresses."""
    warps = len(rows)
    if shape == "m16n16":
        rows = rows.reshape(warps, -1, 16, 16).swapaxes(2, 3)
    elif transposed:
        rows = rows.view(np.uint16).reshape(warps, -1, 8, 8).swapaxes(2, 3)
    blocks = rows.reshape(warps, -1, 8, rows.shape[-1]) if shape == "m16n16" or not transposed else rows
    return np.ascontiguousarray(blocks.swapaxes(0, 1)).view(np.uint32).reshape(-1, warps, WARP)


def stored_rows(words: Array, shape: str, transposed: bool) -> Array:
    """stmatrix: the 16 bytes for each row that a warp addresses."""
    matrices, warps, _ = words.shape
    if shape == "m16n8":  # a lane's bytes are placed like the four elements of an accumulator
        rows = words.view(np.uint8).reshape(matrices, warps, 8, 4, 2, 2).transpose(1, 0, 3, 5, 4, 2)
    else:
        rows = words.view(np.uint16).reshape(matrices, warps, 8, 8).swapaxes(0, 1)
        rows = rows.swapaxes(2, 3) if transposed else rows
    return np.ascontiguousarray(rows).view(np.uint8).reshape(warps, -1, 16)


def sparse_indices(metadata: Array, selector: int, registers_of_a: int, *, is_wide: bool) -> Array:
    """The 4 bits for each chunk of each of 16 rows. `is_wide` is for elements of 16 bits or more."""
    holders = registers_of_a // 2 if is_wide else registers_of_a
    words = np.ascontiguousarray(metadata.reshape(-1, 8, 4)[:, :, selector * holders :][:, :, :holders])
    # A holder has a half word for each of two rows, or a whole word for one.
    parts = (words.view(np.uint16) if is_wide else words).reshape(len(words), 8, -1, 2).transpose(0, 3, 1, 2)
    pairs = np.ascontiguousarray(parts).view(np.uint8).reshape(len(words), 16, -1)
    return np.stack([pairs & 0xF, pairs >> 4], axis=-1).reshape(len(words), 16, -1)


def scale_lanes(thread_id: Array, *, is_a: bool) -> Array:
    """The lane that holds the block scales of each row of A, or each column of B."""
    rows = np.arange(16 if is_a else 8)
    return rows % 8 * 4 + rows // 8 + thread_id * (2 if is_a else 1)


def tensor_memory_cells(
    shape: str, registers: int, second_half: int, packed: bool
) -> tuple[Array, Array, list[int]]:
    """tcgen05.ld and st: each thread's first lane and column, and how many cells further each register is."""
    thread, index = np.arange(WARP), np.arange(registers)
    lane, column, down, across = {
        "32x32b": (thread, 0 * thread, 0, index),
        "16x32bx2": (thread % 16, 0 * thread, 0, index),
        "16x64b": (thread // 4 + thread % 2 * 8, thread // 2 % 2, 0, 2 * index),
        "16x128b": (thread // 4, thread % 4, index % 2 * 8, index // 2 * 4),
        "16x256b": (thread // 4, thread % 4 * 2, index // 2 % 2 * 8, index // 4 * 8 + index % 2),
    }[shape]
    return lane, (column << packed) + thread // 16 * second_half, ((across << packed) * LANES + down).tolist()
