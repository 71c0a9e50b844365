"""Shuffles, votes and the like (PTX ISA 9.7.9.6 and 9.7.13.9 to 9.7.13.14), and the wait for those who take
part.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from unrace.executor.simt.operands import Operands
from unrace.executor.simt.strand import Registers, Signal, Step, Strand
from unrace.hardware.warp import elected_lane, source_lanes
from unrace.ir import ops
from unrace.ir.arithmetic import lane_function
from unrace.ir.arithmetic.lanes import BOOL, U32, U64, Lanes, read_as, select
from unrace.model.threads import WARP, WARP_MASK

Results = tuple[Lanes, ...]


def by_thread(strand: Strand, value: Lanes) -> Lanes:
    """With a column for every thread, and one row or all."""
    if value.ndim and value.shape[1] > 1:
        return value
    return value.reshape(-1, 1).repeat(strand.shape[1], axis=1)


def ballot(flags: Lanes) -> Lanes:
    """For each thread, a bit for each lane of its warp."""
    return np.packbits(flags, axis=1, bitorder="little").view(U32).repeat(WARP, axis=1)


def absent_lanes(strand: Strand) -> Lanes | None:
    """The ballot of the live threads that are elsewhere, or None if there are none."""
    if strand.mask is None or strand.whole_at or len(strand.wave.strands) == 1:
        return None
    absent = ballot(strand.window(strand.wave.live) > strand.mask)
    if np.count_nonzero(strand.among(absent != 0)):
        return absent
    strand.whole_at = WARP
    return None


def assemble(width: int) -> Step:
    """Blocks until each group of this many threads has come whole."""

    def run(strand: Strand, registers: Registers) -> Signal | None:
        wave = strand.wave
        if strand.whole_at >= width or len(wave.strands) == 1:
            return None
        absent = np.logical_or.reduceat(
            wave.live > strand.in_wave(), np.arange(0, wave.grid.width, width), axis=1
        )
        ready = ~absent[strand.column, strand.threads // width]
        signal = strand.wait_for(
            ready, lambda: f"for the rest of its {width} threads to reach this instruction"
        )
        strand.whole_at = 0 if signal else width
        return signal

    return run


def exchange(op: ops.Exchange, operands: Operands) -> Step:
    members = operands.reader(WARP_MASK if op.members is None else op.members, U32)
    results = _MAKERS[op.kind](op, operands)
    targets = [operands.target(destination) for destination in op.destinations]

    def run(strand: Strand, registers: Registers) -> Signal | None:
        named = members(registers)
        absent = None if op.members is None else absent_lanes(strand)
        if absent is not None and strand.wait_for(
            absent & named == 0, lambda: "for the rest of its member mask"
        ):
            return Signal.BLOCKED
        for target, value in zip(targets, results(strand, registers, named), strict=False):
            registers[target] = value
        return None

    return run


Compute = Callable[[Strand, Registers, Lanes], Results]


def _shuffle(op: ops.Exchange, operands: Operands) -> Compute:
    read = operands.as_held(op.arguments[0], U32)
    lane, clamp = (operands.reader(argument, U32) for argument in op.arguments[1:3])

    def shuffle(strand: Strand, registers: Registers, _: Lanes) -> Results:
        value, operand, bounds = read(registers), lane(registers), clamp(registers)
        if operand.ndim or bounds.ndim:
            source, in_range = _sources(op.mode, strand.shape[1], operand, bounds)
        else:
            source, in_range = _fixed_sources(op.mode, strand.shape[1], int(operand), int(bounds))
        if not value.ndim or value.shape[1] == 1:
            return value, in_range
        if len(source) == 1:
            return value.take(source[0], axis=1), in_range
        return np.take_along_axis(value, source, axis=1), in_range

    return shuffle


def _sources(mode: str, width: int, operand: Lanes, bounds: Lanes) -> Results:
    threads = np.arange(width)[None, :]
    lanes = source_lanes(mode, threads, operand, bounds)
    return threads - threads % WARP + lanes % WARP, lanes < WARP


_fixed_sources = lru_cache(maxsize=1024)(_sources)


def _voters(strand: Strand, members: Lanes) -> Lanes:
    return members if strand.mask is None else members & ballot(by_thread(strand, strand.mask))


def _vote(op: ops.Exchange, operands: Operands) -> Compute:
    read = operands.reader(op.arguments[0], BOOL)

    def vote(strand: Strand, registers: Registers, members: Lanes) -> Results:
        voters = _voters(strand, members)
        yes = ballot(by_thread(strand, read(registers))) & voters
        if op.mode == "ballot":
            return (yes,)
        return (yes != 0 if op.mode == "any" else (yes == voters) | (yes == 0) & (op.mode == "uni"),)

    return vote


def _elect(strand: Strand, registers: Registers, members: Lanes) -> Results:
    leader = elected_lane(_voters(strand, members) if members.ndim else members).astype(U32)
    return leader, (strand.threads % WARP)[None, :] == leader


def _match(op: ops.Exchange, operands: Operands) -> Compute:
    read = operands.reader(op.arguments[0], U64 if op.operation and op.operation.types == ("b64",) else U32)

    def match(strand: Strand, registers: Registers, members: Lanes) -> Results:
        values, voters = strand.full(read(registers)).reshape(-1, WARP), _voters(strand, members)
        equal = values[:, :, None] == values[:, None, :]
        same = np.packbits(equal, axis=2, bitorder="little").view(U32).reshape(strand.shape) & voters
        return (same,) if op.mode == "any" else (same * (same == voters), same == voters)

    return match


def _reduce(op: ops.Exchange, operands: Operands) -> Compute:
    function = op.operation and lane_function(op.operation)
    assert function
    dtype = function.takes[0]
    read = operands.reader(op.arguments[0], dtype)

    def combine(a: Lanes, b: Lanes) -> Lanes:
        return read_as(function.compute(a, b), dtype)

    def reduce(strand: Strand, registers: Registers, members: Lanes) -> Results:
        values, voters = strand.full(read(registers)).reshape(-1, WARP), _voters(strand, members)
        if not np.count_nonzero(strand.among(voters != WARP_MASK)):
            while values.shape[1] > 1:
                values = combine(values[:, ::2], values[:, 1::2])
            return (values.reshape(strand.shape[0], -1).repeat(WARP, axis=1),)
        voters = strand.full(voters).reshape(-1, WARP)
        first = elected_lane(voters) % WARP
        total = np.take_along_axis(values, first, axis=1)
        total = combine(total, total) if op.operation and op.operation.has("abs") else total
        for lane in range(WARP):
            counts = (voters >> lane & 1 != 0) & (first != lane)
            total = read_as(select(counts, combine(total, values[:, lane : lane + 1]), total), dtype)
        return (total.reshape(strand.shape),)

    return reduce


_MAKERS: dict[str, Callable[[ops.Exchange, Operands], Compute]] = {
    "shuffle": _shuffle,
    "vote": _vote,
    "match": _match,
    "reduce": _reduce,
    "elect": lambda *_: _elect,
    "active_mask": lambda *_: lambda strand, _, members: (_voters(strand, members),),
}
