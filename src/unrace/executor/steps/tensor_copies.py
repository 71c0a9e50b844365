"""Copies through a tensor map (PTX ISA 5.5 and 9.7.9.27), and edits of a map (9.7.9.28)."""

from collections import defaultdict

import numpy as np

from unrace.executor.memory import UNITS
from unrace.executor.simt.operands import Operands
from unrace.executor.simt.strand import Registers, Step, Strand
from unrace.executor.simt.wave import Wave
from unrace.executor.steps.addressing import (
    OFFSET_MASK,
    Accessor,
    Issuers,
    gather,
    in_shared,
    locate,
    only,
    scatter,
)
from unrace.executor.steps.atomics import Update
from unrace.executor.steps.copies import CHUNK, deliver, read_or_zero, write
from unrace.executor.stops import Fault, Undefined
from unrace.hardware import tensor_maps
from unrace.hardware.tiles import Tiling, tiling_of
from unrace.ir import ops
from unrace.ir.arithmetic.floats import OUT_OF_BOUNDS_NAN
from unrace.ir.arithmetic.formats import TF32
from unrace.ir.arithmetic.lanes import F32, F64, S32, U8, U16, U32, U64, UNSIGNED, Lanes
from unrace.ir.operands import Address
from unrace.ir.ops import StateSpace
from unrace.isa.ptx.declarations import type_bytes
from unrace.model.targets import RANK_SHIFT

_MAP_ALIGNMENT = 64
_TILE_ALIGNMENT = 128


def tensor_copy(op: ops.BulkCopy, operands: Operands) -> Step:
    if str(op.mode).startswith("im2col::w"):
        raise Undefined("the manual gives this form's layout only in a figure, so it cannot be executed")
    is_load = op.to_space is StateSpace.SHARED
    tensor, shared = (op.source, op.destination) if is_load else (op.destination, op.source)
    readers = [operands.reader(tensor, U64)]
    readers += [operands.reader(each or 0, U32) for each in (shared, op.barrier, op.multicast)]
    readers += [operands.reader(coordinate, S32) for coordinate in tensor.coordinates]
    readers += [operands.reader(offset, U16) for offset in op.im2col_offsets]

    def run(strand: Strand, registers: Registers) -> None:
        wave = strand.wave
        rows, maps, starts, barriers, masks, *corner = strand.active(*(read(registers) for read in readers))
        halves = maps[:, None] + np.array([0, _MAP_ALIGNMENT], U64)
        who = Issuers(wave, rows[:, None])
        contents = gather(locate(who, StateSpace.GENERIC, halves, _MAP_ALIGNMENT, peers=False, site=tensor))
        alike = defaultdict(list)
        for issuer, key in enumerate(
            zip(contents.view(UNITS[128])[:, 0].tolist(), (starts & OFFSET_MASK).tolist(), strict=True)
        ):
            alike[key].append(issuer)
        for (encoded, start), those in alike.items():
            corners = np.array(corner, np.int64).T[those]
            tiling = _checked(op, encoded, start, corners[:, : len(tensor.coordinates)])
            if is_load:
                ranks = (
                    starts[those, None] >> RANK_SHIFT << RANK_SHIFT if wave.grid.cluster_size > 1 else None
                )
                _load(
                    op,
                    wave,
                    rows[those],
                    tiling,
                    corners,
                    start,
                    ranks,
                    [barriers[those], masks[those] & 0xFFFF],
                )
            else:
                _store(op, wave, rows[those], tiling, corners, start)

    return run


def _checked(op: ops.BulkCopy, encoded: bytes, start: int, corners: Lanes) -> Tiling:
    coordinates = corners.shape[1]
    try:
        tiling = tiling_of(encoded, four_rows=str(op.mode).startswith("tile::"))
    except ValueError as error:
        raise Fault(str(error)) from None
    except NotImplementedError as error:
        raise Undefined(str(error)) from None
    if str(op.mode).startswith("im2col") != bool(tiling.walk):
        if not tiling.walk and len(tiling.shape) == 2:
            raise Undefined("the corners of this im2col map are not given")
        raise Fault(f"the tensor map is not one for {op.mode} copies")
    if not tiling.four_rows and len(tiling.shape) != coordinates:
        raise Fault(f"the tensor map has {len(tiling.shape)} dimensions, and the instruction {coordinates}")
    if start % _TILE_ALIGNMENT:
        raise Fault(f"the tile in shared memory is not aligned to {_TILE_ALIGNMENT} bytes", "stray")
    if tiling.walk and not tiling.walk.starts_inside(tiling.shape[1:], corners[:, 1:]):
        raise Undefined("the manual does not define an im2col copy that starts outside its bounding box")
    return tiling


def _pieces(tiling: Tiling, corners: Lanes) -> tuple[int, Lanes, Lanes]:
    if np.count_nonzero(corners[:, 0] * tiling.element_bits % 128):
        raise Fault(
            "the tile does not start at a multiple of 16 bytes along the innermost dimension", "stray"
        )
    size = tiling.piece_bytes(corners)
    return size, *tiling.global_pieces(corners, size)


def _load(
    op: ops.BulkCopy,
    wave: Wave,
    rows: Lanes,
    tiling: Tiling,
    corners: Lanes,
    start: int,
    ranks: Lanes,
    signals: list[Lanes],
) -> None:
    size, addresses, inside = _pieces(tiling, corners)
    data = read_or_zero(Issuers(wave, rows[:, None]), addresses, size, inside, op)
    if tiling.type_name == "tf32":
        data = TF32.round(data.view(F32).astype(F64), "rn").astype(F32).view(data.dtype)
    if tiling.fills_nan:
        data[~np.broadcast_to(inside, data.shape)] = np.full(size // 2, OUT_OF_BOUNDS_NAN, U16).view(
            data.dtype
        )[0]
    to = tiling.shared_pieces(start, size)[None, :]
    if ranks is not None and op.multicast is None and op.reaches_peers:
        to = to | ranks
    deliver(op, wave, rows, to, data, [*signals, data[0].nbytes], None)


def _store(op: ops.BulkCopy, wave: Wave, rows: Lanes, tiling: Tiling, corners: Lanes, start: int) -> None:
    if tiling.element_bits == 6:
        raise Undefined("a tensor copy that packs 6-bit elements cannot be executed")
    if np.count_nonzero(corners < 0):
        raise Fault("a tensor copy to global memory cannot start at a negative coordinate", "stray")
    size, addresses, inside = _pieces(tiling, corners)
    if size < CHUNK and (region := wave.grid.memory.region_at(tiling.address)):
        # An H200 writes the whole of a row's last 16 bytes. Past a buffer's end they fall in its padding.
        inside = inside | tiling.in_whole_chunks().global_pieces(corners, size)[1] & (addresses < region.end)
    who = Issuers(wave, rows[:, None])
    data = gather([in_shared(who, tiling.shared_pieces(start, size), size, peers=False)])
    type_name = tiling.type_name.replace("tf32", "f32")
    update = (
        Update(op.reduction, type_name, type_bytes(type_name), flushes=tiling.flushes)
        if op.reduction
        else None
    )
    writers = who if np.count_nonzero(inside) == inside.size else only(who, inside)
    write(wave, locate(writers, StateSpace.GLOBAL, addresses, size, peers=False, site=op), data, update)


def edit_map(op: ops.TensorMapEdit, operands: Operands) -> Step:
    offset, size = tensor_maps.field_place(op.field, op.dimension)
    accessor = Accessor(
        operands, op.space, Address(op.address.base, op.address.offset + offset), size, peers=False
    )
    value = operands.reader(op.value, UNSIGNED[size])
    return lambda strand, registers: scatter(
        strand.wave, accessor.places(strand, registers), value(registers)
    )


def publish_map(op: ops.TensorMapPublish, operands: Operands) -> Step:
    to, source = operands.reader(op.destination, U64), operands.reader(op.source, U32)
    offsets = np.arange(0, tensor_maps.MAP_BYTES, _MAP_ALIGNMENT, dtype=U8)

    def run(strand: Strand, registers: Registers) -> None:
        rows, destinations, sources = (
            each[:, None] for each in strand.active(to(registers), source(registers))
        )
        who = Issuers(strand.wave, rows)
        data = gather([in_shared(who, sources + offsets, _MAP_ALIGNMENT, peers=False)])
        scatter(
            strand.wave,
            locate(who, StateSpace.GLOBAL, destinations + offsets, _MAP_ALIGNMENT, peers=False),
            data,
        )

    return run
