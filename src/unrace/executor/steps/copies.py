"""Asynchronous copies with no tensor map (PTX ISA 9.7.9.12 and 9.7.9.25), and requests for work
(9.7.13.17).
"""

import numpy as np

from unrace.executor.memory import UNITS
from unrace.executor.simt.operands import Operands
from unrace.executor.simt.strand import Registers, Step, Strand
from unrace.executor.simt.wave import Wave
from unrace.executor.steps import mbarriers
from unrace.executor.steps.addressing import (
    Accessor,
    Issuers,
    Place,
    Who,
    gather,
    in_shared,
    locate,
    only,
    scatter,
)
from unrace.executor.steps.atomics import Update
from unrace.executor.steps.memory import elements_of, packer
from unrace.executor.stops import Fault
from unrace.ir import ops
from unrace.ir.arithmetic.lanes import BOOL, U8, U32, U64, Lanes, read_as, split
from unrace.ir.ops import StateSpace
from unrace.isa.ptx.declarations import type_bytes
from unrace.model.targets import RANK_SHIFT

CHUNK = 16


def read_or_zero(who: Who, address: Lanes, size: int, flags: Lanes, site: object) -> Lanes:
    """Global memory where `flags` is set, and zeros elsewhere."""
    if np.count_nonzero(flags) == flags.size:
        return gather(locate(who, StateSpace.GLOBAL, address, size, peers=False, site=site))
    readers = only(who, flags)
    if not np.count_nonzero(readers.mask):
        return np.zeros(np.broadcast(address, flags).shape, UNITS[size])
    data = np.asarray(gather(locate(readers, StateSpace.GLOBAL, address, size, peers=False, site=site)))
    data[~np.broadcast_to(flags, data.shape)] = np.zeros((), data.dtype)
    return data


def async_copy(op: ops.AsyncCopy, operands: Operands) -> Step:
    size, source = op.size_bytes, operands.reader(op.source, U64)
    destination = Accessor(operands, StateSpace.SHARED, op.destination, size, peers=False)
    limit = operands.as_held(size if op.limit is None else op.limit, U32)

    def run(strand: Strand, registers: Registers) -> None:
        address, count = source(registers), limit(registers)
        count = ~count * np.uint32(size) if count.dtype is BOOL else read_as(count, U32)
        data = read_or_zero(strand, address, size, count >= size, op)
        if np.count_nonzero(is_partial := strand.among((count > 0) & (count < size))):
            data = strand.full(np.asarray(data)).copy()
            for byte, column in enumerate(elements_of(data, U8, size)):
                column |= read_or_zero(strand, address + np.uint64(byte), 1, is_partial & (count > byte), op)
        scatter(strand.wave, destination.places(strand, registers), data)

    return run


def deliver(
    op: ops.BulkCopy,
    wave: Wave,
    rows: Lanes,
    addresses: Lanes,
    data: Lanes,
    signals: list[Lanes],
    update: Update | None,
) -> None:
    """Writes each row of `data` to shared memory. `signals` has each issuer's barrier, multicast mask and
    bytes.
    """
    barrier, multicast, size = signals
    if op.multicast is None:
        targets: list[tuple[Lanes, Lanes, Lanes]] = [(np.s_[:], addresses, barrier)]
    else:
        if np.count_nonzero(multicast >> wave.grid.cluster_size):
            raise Fault(
                f"the multicast mask names a CTA outside the cluster of {wave.grid.cluster_size}", "stray"
            )
        targets = []
        for rank in range(wave.grid.cluster_size):
            if (those := np.flatnonzero(multicast >> rank & 1)).size:
                owner = rank & ~1 | barrier[those] >> RANK_SHIFT & 1 if op.paired else rank
                own = addresses[those] if len(addresses) > 1 else addresses
                targets.append(
                    (those, mbarriers.in_rank(own, rank), mbarriers.in_rank(barrier[those], owner))
                )
    for some, to, signalled in targets:
        place = in_shared(Issuers(wave, rows[some, None]), to, data.itemsize, peers=op.reaches_peers)
        write(wave, [place], data[some], update)
        mbarriers.signal(wave, rows[some], signalled, lands=size)


def write(wave: Wave, places: list[Place], data: Lanes, update: Update | None) -> None:
    if update is None:
        scatter(wave, places, data)
        return
    for place in places:
        update.apply(wave, place, data)


def bulk_copy(op: ops.BulkCopy, operands: Operands) -> Step:
    to, source = (
        operands.reader(address, U32 if space is StateSpace.SHARED else U64)
        for address, space in ((op.destination, op.to_space), (op.source, op.from_space))
    )
    numbers = [operands.reader(each or 0, U32) for each in (op.size, op.barrier, op.multicast, op.byte_mask)]
    update = (
        Update(op.reduction, op.type, type_bytes(op.type), flushes=True) if op.reduction and op.type else None
    )

    def run(strand: Strand, registers: Registers) -> None:
        wave = strand.wave
        issued = strand.active(to(registers), source(registers), *(read(registers) for read in numbers))
        for size in np.unique(issued[3][issued[3] != 0]).tolist():
            if size % CHUNK or size > wave.shared.size:
                raise Fault(f"a bulk copy cannot move {size} bytes")
            rows, starts, sources, _, barrier, multicast, bytes_kept = (
                each[issued[3] == size] for each in issued
            )
            who, offsets = Issuers(wave, rows[:, None]), np.arange(0, size, CHUNK, dtype=U32)
            data = gather(locate(who, op.from_space, sources[:, None] + offsets, CHUNK, peers=False, site=op))
            if op.barrier:
                signals = [barrier, multicast & 0xFFFF, size]
                deliver(op, wave, rows, starts[:, None] + offsets, data, signals, update)
                continue
            if op.byte_mask is not None:
                data, offsets = data.view(U8), np.arange(size, dtype=U32)
                who = only(who, bytes_kept[:, None] >> offsets % CHUNK & 1 != 0)
            places = locate(who, op.to_space, starts[:, None] + offsets, data.itemsize, peers=False, site=op)
            write(wave, places, data, update)

    return run


def remote_store(op: ops.RemoteStore, operands: Operands) -> Step:
    accessor = Accessor(operands, StateSpace.SHARED, op.address, op.size_bytes, peers=True)
    element_bytes, barrier = op.size_bytes // len(op.values), operands.reader(op.barrier, U32)
    pack = packer(operands, op.values, element_bytes)
    update = Update(op.reduction, op.type, element_bytes, flushes=False) if op.reduction else None

    def run(strand: Strand, registers: Registers) -> None:
        write(
            strand.wave, accessor.places(strand, registers), strand.full(np.asarray(pack(registers))), update
        )
        mbarriers.signal(strand.wave, *strand.active(barrier(registers)), lands=op.size_bytes)

    return run


def try_cancel(op: ops.TryCancel, operands: Operands) -> Step:
    """The answer is the first CTA's index, and then whether there is one, in 32 bits each."""
    address, barrier = operands.reader(op.address, U32), operands.reader(op.barrier, U32)

    def run(strand: Strand, registers: Registers) -> None:
        wave, grid = strand.wave, strand.wave.grid
        rows, to, signalled = strand.active(address(registers), barrier(registers))
        clusters, answers = grid.start_clusters(len(rows)), np.zeros((len(rows), 4), U32)
        answers[: len(clusters)] = np.stack([*grid.cta_index(clusters, 0), clusters >= 0], axis=1)
        for rank in range(grid.cluster_size) if op.multicasts else [wave.rank[rows]]:
            place = in_shared(Issuers(wave, rows), mbarriers.in_rank(to, rank), CHUNK, peers=True)
            scatter(wave, [place], answers.view(UNITS[CHUNK])[:, 0])
            mbarriers.signal(wave, rows, mbarriers.in_rank(signalled, rank), lands=CHUNK)

    return run


def query_cancel(op: ops.QueryCancel, operands: Operands) -> Step:
    halves = [operands.reader(half, U64) for half in op.answer]
    targets = [operands.target(destination) for destination in op.destinations]

    def run(strand: Strand, registers: Registers) -> None:
        *index, found = (word for half in halves for word in split(half(registers), 2))
        for target, value in zip(targets, [index[axis] for axis in op.axes] or [found != 0], strict=False):
            registers[target] = value

    return run
