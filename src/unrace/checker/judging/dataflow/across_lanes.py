"""How data moves within and between a warp's registers, for any domain.

The layouts of matrices are those of `hardware/fragments.py`: lane 4g + t has a part of row g of each block of
8.
"""

from functools import reduce

import numpy as np

from unrace.checker.judging.dataflow.domain import Array, Bytes, Domain, as_bytes, as_words
from unrace.checker.rules.waves import from_lanes
from unrace.hardware import fragments
from unrace.hardware.warp import source_lanes
from unrace.ir import ops
from unrace.ir.integers import mask_of
from unrace.model.threads import WARP


class Lanewise:
    """`width` is the number of threads, rounded up to whole warps or waves."""

    def __init__(self, domain: Domain, width: int) -> None:
        self.domain, self.width = domain, width
        self.thread = np.arange(width, dtype=np.uint64)[None, :]
        self.warp, self.lane = np.divmod(np.arange(width), WARP)

    def results(self, op: ops.Op, inputs: list[Array], known: list[Array | None]) -> list[Array] | None:
        """From the operands that `operands_of` lists. None if the operation reads anything but registers."""
        domain = self.domain
        match op:
            case ops.Move():
                return _moved(op, inputs)
            case ops.Compute(operation):
                if operation.name == "selp" and known[2] is not None:
                    return [np.where(known[2] & 1, inputs[0], inputs[1])]
                return domain.compute(operation, inputs, known)
            case ops.Exchange(kind="shuffle") if known[1] is not None and known[2] is not None:
                lanes = source_lanes(op.mode, self.thread % WARP, known[1], known[2])
                taken = inputs[0][:, self.warp * WARP + lanes[0] % WARP]
                return [taken, domain.constant((lanes < WARP).astype(np.uint64))]
            case ops.Exchange(kind="vote" | "reduce") if _is_whole_warp(op):
                return [self.over(WARP, inputs[0], salt=_salt(op.kind, op.mode, op.operation))]
            case ops.Exchange(kind="shuffle" | "vote" | "reduce" | "match"):
                whole = domain.loosen(self.over(WARP, domain.combine(*inputs), salt=_salt(op.kind, op.mode)))
                return [domain.combine(whole, *inputs[1:], salt=self.thread % WARP + at) for at in (0, WARP)]
            case ops.WarpMma():
                return self._product(op, inputs)
            case ops.Transpose():
                halves = as_bytes([self.full(inputs[0])], 4).view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2)
                return [halves.copy().view(np.uint32).reshape(-1, self.width).astype(np.uint64)]
            case ops.LaneRead() if known[1] is not None:
                return [np.vstack([from_lanes(row[None], known[1], self.thread) for row in inputs[0]])]
            case ops.Ballot():
                return [self.over(ops.WAVE, inputs[0])]
            case ops.WaveTranspose():
                return self._columns(op, inputs)
            case ops.WaveMma() if op.side:
                return self._wave_product(op, inputs)
            case ops.WaveMma() | ops.LaneRead():
                whole = domain.loosen(self.over(ops.WAVE, domain.combine(*inputs)))
                place = self.thread % ops.WAVE
                return [domain.combine(whole, salt=place + ops.WAVE * at) for at in range(len(op.results))]
        return None

    def full(self, array: Array) -> Array:
        return np.broadcast_to(array, (self.domain.rows, *array.shape[1:]))

    def over(self, lanes: int, array: Array, salt: int = 0) -> Array:
        """For each thread, what its group of lanes holds."""
        folded = self.domain.fold(array.reshape(len(array), -1, lanes))
        return self.domain.combine(np.repeat(folded, lanes, axis=1), salt=salt)

    def rows_of(self, registers: list[Array], rows: int) -> Array:
        """Of A, or the columns of B: by warp and row."""
        words = np.stack([self.full(each) for each in registers]).reshape(len(registers), -1, WARP)
        return self.domain.fold(fragments.operand_rows(words, rows)).reshape(self.domain.rows, -1, rows)

    def accumulate(self, rows: Array, columns: Array, old: list[Array], count: int) -> list[Array]:
        """D, in `count` registers. `rows` and `columns` are by warp, and `old` is C, if it is added."""
        each = rows.shape[2] * columns.shape[2] // WARP // count  # elements in a register
        element, blocks = np.arange(count * each)[:, None], rows.shape[2] // 8
        row = element // 2 % blocks * 8 + self.lane // 4
        column = element // 2 // blocks * 8 + self.lane % 4 * 2 + element % 2
        terms = [rows[:, self.warp, row], columns[:, self.warp, column]]
        if old:
            words = np.stack([self.full(word) for word in old], axis=1)
            halves = np.stack([words & 0xFFFF, words >> 16 & 0xFFFF], axis=2)
            terms.append(words if len(old) == len(element) else halves.reshape(terms[0].shape))
        elements = self.domain.combine(*terms)
        if each == 2:
            elements = elements[:, ::2] & 0xFFFF | (elements[:, 1::2] & 0xFFFF) << 16
        return [elements[:, index] for index in range(count)]

    def loaded_matrices(self, op: ops.MatrixTransfer, rows: Bytes) -> list[Array]:
        """ldmatrix, from the 16 bytes at each thread's address."""
        given = np.ascontiguousarray(rows.reshape(-1, WARP, 16)[:, : op.rows])
        words = fragments.loaded_words(given, op.shape, op.transposed)
        return [each.reshape(-1, self.width).astype(np.uint64) for each in words]

    def stored_matrices(self, op: ops.MatrixTransfer, registers: list[Array]) -> Bytes:
        """stmatrix: the 16 bytes for each thread's address."""
        words = np.stack([self.full(each) for each in registers]).astype(np.uint32)
        rows = fragments.stored_rows(words.reshape(len(registers), -1, WARP), op.shape, op.transposed)
        return rows[:, np.arange(WARP) % rows.shape[1]].reshape(-1, self.width, 16)

    def words(self, op: ops.MemoryOp, data: Bytes) -> list[Array]:
        words = as_words(data, op.element_bytes)
        if op.type[0] != "s" or op.element_bytes >= 4:
            return words
        widening = ops.Operation("cvt", ("s32", op.type), arity=1)
        return [self.domain.compute(widening, [word], [None])[0] for word in words]

    def _product(self, op: ops.WarpMma, inputs: list[Array]) -> list[Array]:
        a, b = inputs[: len(op.a)], inputs[len(op.a) :][: len(op.b)]
        c, extras = inputs[len(a) + len(b) :][: len(op.c)], inputs[len(a) + len(b) + len(op.c) :]
        if op.is_wmma or op.shape == (8, 8, 4) or extras:
            whole = self.domain.loosen(self.over(WARP, self.domain.combine(*a, *b, *extras)))
            kept = c if len(c) == len(op.d) else [self.domain.combine(*c)] * len(op.d)
            place = self.thread % WARP
            return [self.domain.combine(whole, old, salt=place + WARP * at) for at, old in enumerate(kept)]
        return self.accumulate(self.rows_of(a, op.shape[0]), self.rows_of(b, op.shape[1]), c, len(op.d))

    def _wave_product(self, op: ops.WaveMma, inputs: list[Array]) -> list[Array]:
        """Lane l has a part of row l % side of A and of that column of B, and D's rows by fours."""
        side, (a, b), count = op.side, op.split, len(op.destinations)
        parts = (self.full(self.domain.combine(*each)) for each in (inputs[:a], inputs[a : a + b]))
        shape = (self.domain.rows, -1, ops.WAVE // side, side)
        rows, columns = (self.domain.fold(each.reshape(shape).swapaxes(2, 3)) for each in parts)
        (wave, lane), register = np.divmod(np.arange(self.width), ops.WAVE), np.arange(count)[:, None]
        row = register // 4 * 8 + lane // side * 4 + register % 4
        old = np.stack([self.full(each) for each in inputs[a + b :]], axis=1)
        elements = self.domain.combine(rows[:, wave, row], columns[:, wave, lane % side][:, None], old)
        return [elements[:, index] for index in range(count)]

    def _columns(self, op: ops.WaveTranspose, inputs: list[Array]) -> list[Array]:
        elements = as_bytes([self.full(each) for each in inputs], 4).view(f"u{op.element_bytes}")
        turned = elements.reshape(len(elements), -1, elements.shape[2], 16).swapaxes(2, 3)
        return as_words(np.ascontiguousarray(turned).reshape(elements.shape).view(np.uint8), 4)


def _moved(op: ops.Move, arrays: list[Array]) -> list[Array]:
    count = len(op.destinations)
    if len(arrays) == count:
        return [array & mask_of(op.bits) if op.bits > 1 else array for array in arrays]
    width = op.bits // max(count, len(arrays))
    if count == 1:
        return [
            reduce(np.bitwise_or, ((array & mask_of(width)) << at * width for at, array in enumerate(arrays)))
        ]
    return [arrays[0] >> index * width & mask_of(width) for index in range(count)]


def _is_whole_warp(op: ops.Exchange) -> bool:
    return op.members in (None, -1, mask_of(WARP))


def _salt(*traits: object) -> int:
    return int.from_bytes(repr(traits).encode(), "little") % 0xFFFF_FFFB
