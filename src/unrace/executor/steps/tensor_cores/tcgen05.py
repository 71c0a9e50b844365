"""tcgen05.mma (PTX ISA 9.7.16.4 and 9.7.16.10). Instructions on one accumulator are joined into one
product.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from unrace.executor.simt.operands import Operands
from unrace.executor.simt.strand import Registers, Step, Strand
from unrace.executor.simt.wave import Wave
from unrace.executor.steps.tensor_cores.matrices import (
    ELEMENTS_AT_ONCE,
    Packing,
    SharedOperand,
    accumulated,
    fields,
    numbers,
    scaled,
)
from unrace.executor.steps.tensor_cores.tensor_memory import TensorMemory, columns_from, with_peers
from unrace.executor.stops import Fault, Stopped, Undefined
from unrace.hardware.tensor_memory import (
    CELL_BYTES,
    LANES,
    metadata_by_row,
    metadata_columns,
    mma_shape,
    scale_columns,
    scales_in_a_row,
)
from unrace.ir import ops
from unrace.ir.arithmetic.formats import FORMATS
from unrace.ir.arithmetic.lanes import BOOL, F32, S32, U8, U16, U32, U64, Lanes
from unrace.ir.operands import Address
from unrace.model.threads import WARP

_NARROW = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
_OPERAND_TYPES = {
    "f16": {0: "f16", 1: "bf16"},
    "tf32": {2: "tf32"},
    "i8": {0: "u8", 1: "s8"},
    "f8f6f4": _NARROW,
    "mxf8f6f4": _NARROW,
    "mxf4": {1: "e2m1"},
    "mxf4nvf4": {1: "e2m1"},
}
_SCALE_IDS, _SPARSITY_SELECTOR, _IS_SPARSE = 3 << 29 | 3 << 4, 3, 4


class _Link(NamedTuple):
    """One instruction's operands."""

    d: int
    descriptor: int
    a: int
    b: int
    scale_a: int
    scale_b: int
    accumulates: int
    metadata: int


def tensor_mma(op: ops.TensorMma, operands: Operands) -> Step:
    if "ashift" in op.modifiers:
        raise Undefined("the manual gives this form's layout only in a figure, so it cannot be executed")
    readers = [operands.reader(op.d, U32), operands.reader(op.descriptor, U32)]
    readers += [operands.reader(op.a, U32 if isinstance(op.a, Address) else U64), operands.reader(op.b, U64)]
    readers += [operands.reader(each, U32) for each in op.scales or (0, 0)]
    readers += [operands.reader(op.accumulates, BOOL), operands.reader(op.metadata or 0, U32)]
    readers += [operands.reader((*op.extras, 0)[0], U64)]
    readers += [operands.reader(word, U32) for word in op.disabled_lanes]
    form = (
        op.kind,
        op.weight_stationary,
        isinstance(op.a, Address),
        scales_in_a_row(0, op.kind, op.modifiers),
        bool(op.metadata),
    )
    varies = _SCALE_IDS * bool(op.scales) | _SPARSITY_SELECTOR

    def run(strand: Strand, registers: Registers) -> None:
        memory = strand.wave.unit(TensorMemory)
        for rows, values in strand.alike(*(read(registers) for read in readers)):
            link, (extra, *disabled) = _Link(*values[:8]), values[8:]
            if extra and op.weight_stationary:
                raise Undefined("a mask of zero columns cannot be executed")
            key, ctas = (form, link.d, link.descriptor & ~varies, disabled), rows.tobytes()
            earlier = memory.unfinished.get(ctas)
            if not (isinstance(earlier, _Product) and earlier.key == key and link.accumulates and not extra):
                memory.finish()
                earlier = memory.unfinished[ctas] = _Product(op, strand.wave, rows, key, extra, disabled)
            earlier.links.append(link)
        if strand.wave.grid.is_steered:  # The schedule says when operands are read.
            memory.finish()

    return run


@dataclass
class _Product:
    """The accumulator's old values are divided by 2 to the `shift`. `disabled` has a bit for each lane."""

    op: ops.TensorMma
    wave: Wave
    issuers: Lanes
    key: object
    shift: int
    disabled: list[int]
    links: list[_Link] = field(default_factory=list)

    def __call__(self) -> None:
        op, bits = self.op, self.links[0].descriptor
        self.shape = shape = mma_shape(bits, op.kind, 1 + op.paired)
        self.cells = self.wave.unit(TensorMemory).finish()
        # With under 128 rows, a product takes either half of each warp's lanes, or all lanes and fewer
        # columns.
        self.folds = LANES // shape.rows if shape.rows and (op.paired or op.weight_stationary) else 1
        try:
            self._check(bits)
            step = max(1, ELEMENTS_AT_ONCE // (shape.rows * shape.columns))
            for start in range(0, len(self.issuers), step):
                self._multiply(with_peers(self.wave, self.issuers[start : start + step], op.paired), bits)
        except Stopped as stopped:
            raise stopped.at(op) from None

    def _check(self, bits: int) -> None:
        op, shape, types = self.op, self.shape, _OPERAND_TYPES[self.op.kind]
        rows_fit = shape.rows in (64, 128) or (shape.rows == 32 and op.weight_stationary)
        if not (
            rows_fit and 8 <= shape.columns <= 256 and bits >> 7 & 7 in types and bits >> 10 & 7 in types
        ):
            raise Fault(f"the instruction descriptor {bits:#x} has no valid shape and types")
        if bool(bits & _IS_SPARSE) != bool(op.metadata):
            raise Fault(f"the instruction and its descriptor {bits:#x} disagree on whether A is sparse")
        if op.metadata and (shape.rows < LANES or shape.a_bytes != 32):
            raise Undefined("the manual gives this form's layout only in a figure, so it cannot be executed")

    def _lanes(self, address: int) -> Lanes:
        """The lane of each row."""
        rows = np.arange(self.shape.rows)
        return (
            rows
            if self.folds > 1 or len(rows) == LANES
            else rows // 16 * WARP + rows % 16 + (address >> 16 & 16)
        )

    def _multiply(self, ctas: Lanes, bits: int) -> None:
        op, shape, types = self.op, self.shape, _OPERAND_TYPES[self.op.kind]
        packing: Packing = "padded" if op.kind.endswith("f8f6f4") else "dense"
        a, b_type = self._a(ctas, packing), types[bits >> 10 & 7]
        of_b = SharedOperand(shape.b_rows, shape.b_bytes, shape.element_bytes, shape.b_mn_major, tcgen05=True)
        b = of_b.numbers(of_b.read(self.wave, ctas, [link.b for link in self.links]), b_type, packing)
        b = b[:, : shape.b_rows]
        if op.paired:
            b = b.reshape(len(ctas) // 2, shape.columns, -1).repeat(2, axis=0)
        if op.metadata:
            a = self._with_zeros(ctas, a)
        if op.scales:
            a, b = scaled(a, self._scales(ctas, is_a=True)), scaled(b, self._scales(ctas, is_a=False))
        product = b @ (-a if bits >> 13 & 1 != bits >> 14 & 1 else a).swapaxes(1, 2)
        if self.folds > 1:
            product = (
                product.reshape(len(ctas), self.folds, -1, shape.rows)
                .swapaxes(1, 2)
                .reshape(len(ctas), -1, LANES)
            )
        self._accumulate(
            ctas, product, "f32" if op.scales else ("f16", "f32", "s32", "f32")[bits >> 4 & 3], bits
        )

    def _a(self, ctas: Lanes, packing: Packing) -> Lanes:
        shape, type_name = self.shape, _OPERAND_TYPES[self.op.kind][self.links[0].descriptor >> 7 & 7]
        if not isinstance(self.op.a, Address):
            of_a = SharedOperand(
                shape.rows, shape.a_bytes, shape.element_bytes, shape.a_mn_major, tcgen05=True
            )
            return of_a.numbers(
                of_a.read(self.wave, ctas, [link.a for link in self.links]), type_name, packing
            )
        places = (columns_from(link.a, shape.a_bytes // CELL_BYTES) for link in self.links)
        words = np.concatenate([self.cells[ctas, columns] for columns in places], axis=1)
        rows = words.swapaxes(1, 2)[:, self._lanes(self.links[0].a)].copy()
        return numbers(rows, type_name, "bytes" if packing == "padded" else packing)

    def _with_zeros(self, ctas: Lanes, a: Lanes) -> Lanes:
        """Each 4 bits of metadata place two units among four. A tf32 is two units, and two fp4 are one."""
        kind, pieces = self.op.kind, []
        for link in self.links:
            columns = metadata_columns(link.descriptor, kind)
            words = self.cells[ctas, columns_from(link.metadata + columns.start, len(columns))]
            pieces.append(metadata_by_row(words))
        indices = fields(np.concatenate(pieces, axis=2), 4)
        places = (
            (indices & 3)[..., None] >> 1 if kind == "tf32" else np.stack([indices & 3, indices >> 2], -1)
        )
        units = a.reshape(*places.shape, -1)
        dense = np.zeros((*indices.shape, 2 * places.shape[-1], units.shape[-1]), a.dtype)
        np.put_along_axis(dense, places[..., None], units, axis=-2)
        return dense.reshape(*a.shape[:2], -1)

    def _scales(self, ctas: Lanes, *, is_a: bool) -> Lanes:
        """Row r has its scales in lane r % 32 of every quarter, and column r // 32."""
        rows = np.arange(self.shape.rows if is_a else self.shape.columns)
        fold, rows = np.divmod(rows, len(rows) // (1 if is_a else self.folds))
        kind, modifiers, lanes = self.op.kind, self.op.modifiers, rows % WARP + fold * (LANES // self.folds)
        codes, count = [], scales_in_a_row(self.links[0].descriptor, kind, modifiers)
        for link in self.links:
            address, first = (
                (link.scale_a, link.descriptor >> 29 & 3)
                if is_a
                else (link.scale_b, link.descriptor >> 4 & 3)
            )
            spans = scale_columns(link.descriptor, kind, modifiers, rows[-1] + 1, of_a=is_a)
            starts = [columns_from(address + each.start, len(each)).start for each in spans]
            words = self.cells[ctas[:, None, None], rows[:, None] // WARP + starts, lanes[:, None]]
            codes.append(np.ascontiguousarray(words).view(U8)[..., first : first + count])
        return FORMATS["ue8m0" if self.links[0].descriptor >> 23 & 1 else "ue4m3"].decode(
            np.concatenate(codes, axis=2)
        )

    def _accumulate(self, ctas: Lanes, product: Lanes, type_name: str, bits: int) -> None:
        first = self.links[0]
        is_run = ctas[-1] - ctas[0] + 1 == len(ctas) and (np.diff(ctas) == 1).all()
        place = np.s_[ctas[0] : ctas[-1] + 1] if is_run else ctas, columns_from(first.d, product.shape[1])
        lanes = np.s_[:] if product.shape[2] == LANES else self._lanes(first.d)
        block = self.cells[place]
        held = block[..., lanes]
        old = (
            FORMATS["f16"].decode(held.astype(U16))
            if type_name == "f16"
            else held.view(S32 if type_name == "s32" else F32)
        )
        old = old * np.float32(2.0**-self.shift) if self.shift else old
        new = accumulated(product, old if first.accumulates else None, type_name, saturates=bool(bits & 8))
        new = new.view(U32) if new.dtype is F32 else new
        if any(self.disabled):
            masks = np.unpackbits(np.array(self.disabled, U32).view(U8), bitorder="little").reshape(
                -1, 1, LANES
            )
            new = np.where(masks[ctas % len(masks)][..., lanes], held, new)
        block[..., lanes] = new
        if not is_run:
            self.cells[place] = block
