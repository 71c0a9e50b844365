"""Blackwell's MMAs, copies and shifts: what each reads and writes, and their commit (PTX ISA 9.7.16.9 to 12).

One thread issues each, and it touches its operands until a later commit of that thread is seen to arrive.
A thread's work runs in issue order, as FlashAttention-4 and DeepGEMM assume; the manual promises that for
fewer pairs. With cta_group::2 it touches both CTAs of the pair.

It can miss: the lack of tcgen05.fence, which CUTLASS does without. The places of sparsity metadata and of
scales at K = 96 are inferred, since the manual only draws them.
"""

from collections.abc import Iterator
from operator import add
from typing import NamedTuple

from unrace.checker.rules.asynchronous.allocations import MISUSE, TensorMemory
from unrace.checker.rules.asynchronous.tiles import note_product
from unrace.checker.rules.asynchronous.wgmma import Operands
from unrace.checker.rules.barriers.mbarriers import channels
from unrace.checker.rules.barriers.phases import Contribution, Delivery, lower_delivery
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import Unknown, Value
from unrace.hardware import tensor_memory
from unrace.hardware.tensor_memory import (
    CELL_BYTES,
    LANES,
    PIECE_LANES,
    Block,
    MmaShape,
    matrix_block,
    whole_columns,
)
from unrace.ir import ops
from unrace.ir.operands import Address
from unrace.ir.ops import Op
from unrace.model.threads import WARP, ones
from unrace.ordering.events import Access, Done, Kind, Publishes, Space

_OPERAND = Kind(Space.SHARED, False, Done.PIPE, async_proxy=True)
_PIPE_READ, _PIPE_WRITE = (Kind(Space.TENSOR, writes, Done.PIPE) for writes in (False, True))
_MASK_WORDS = 4  # of the disabled lanes, for each CTA


def _owners(
    machine: Machine, op: ops.TensorMma | ops.TensorCopy | ops.TensorShift, thread: Lanes
) -> list[int]:
    cta = machine.ctas[thread.cta]
    if not op.paired:
        return [cta.index]
    if len(cta.peers) % 2:
        machine.fail(MISUSE, "cta_group::2 needs a cluster of an even number of CTAs", op, thread)
    return [cta.index, cta.peers[cta.rank ^ 1].index]


def _each_thread(
    machine: Machine, op: Op, lanes: Lanes, *values: Value
) -> Iterator[tuple[Lanes, tuple[int, ...]]]:
    for some, numbers in machine.spread(lanes, op, "a tensor-core operand", *values):
        yield from ((thread, numbers) for thread in some.units(1))


def lower_product(lowering: Lowering, op: ops.TensorMma) -> None:
    if not lowering.machine.focus.skips_shared:
        product = _Product(lowering.machine, op)
        slots = map(lowering.read, (op.accumulates, *product.operands))
        note_product(lowering, lowering.emit(product.accesses, *slots, effect=Effect.SYNC))


class _Values(NamedTuple):
    """An MMA's operands in one thread."""

    d: int
    a: int
    b: int
    descriptor: int
    metadata: int
    a_scales: int
    b_scales: int
    zero_columns: int


class _Product:
    def __init__(self, machine: Machine, op: ops.TensorMma) -> None:
        self.machine, self.op = machine, op
        self.memory, self.matrices = machine.unit(TensorMemory), machine.unit(Operands)
        zero_columns = op.extras[0] if op.weight_stationary and op.extras else 0
        named = op.d, op.a, op.b, op.descriptor, op.metadata or 0, *(op.scales or (0, 0)), zero_columns
        self.operands = (*named, *op.disabled_lanes)
        self.offsets = [each.offset if isinstance(each, Address) else 0 for each in self.operands]

    def accesses(self, lanes: Lanes, accumulates: Value, *operands: Value) -> Iterator[Access]:
        machine, op, count = self.machine, self.op, len(_Values._fields)
        adders = 0 if isinstance(accumulates, Unknown) else machine.true_in[accumulates, lanes]
        for thread, numbers in _each_thread(machine, op, lanes, *operands):
            values = _Values(*map(add, numbers[:count], self.offsets))
            owners = _owners(machine, op, thread)
            shape = tensor_memory.mma_shape(values.descriptor, op.kind, len(owners))
            if shape.rows not in (32, 64, LANES) or not 8 <= shape.columns <= 256:
                machine.fail(MISUSE, "the instruction descriptor gives an impossible shape", op, thread)
            for owner in owners:
                words = numbers[count:][machine.ctas[owner].rank % len(owners) * _MASK_WORDS :][:_MASK_WORDS]
                disabled = sum((word & 0xFFFFFFFF) << 32 * at for at, word in enumerate(words))
                yield from self._in_shared_memory(thread, owner, shape, values)
                for block, kind in self._in_tensor_memory(thread, shape, values, disabled):
                    kind = kind._replace(updates=kind.writes and bool(adders & thread.mask))
                    yield from self.memory.access(op, thread, [(thread.first, block)], kind, owner)

    def _in_shared_memory(
        self, thread: Lanes, owner: int, shape: MmaShape, values: _Values
    ) -> Iterator[Access]:
        shift = values.zero_columns >> 56 & 0x3F  # B's columns can start further on
        sides = [(values.b, range(shift, shift + shape.b_rows), shape.b_bytes, shape.b_mn_major, False)]
        if not isinstance(self.op.a, Address):
            sides.insert(
                0, (values.a, range(shape.rows), shape.a_bytes, shape.a_mn_major, shape.rows == LANES)
            )
        for bits, rows, k_bytes, mn_major, row_is_lane in sides:
            readers, layout = (
                [(thread.first, self.matrices.decode(self.op, bits), rows)],
                (k_bytes, shape.element_bytes, mn_major),
            )
            yield from self.matrices.read(self.op, thread, readers, layout, _OPERAND, owner, is_a=row_is_lane)

    def _in_tensor_memory(
        self, thread: Lanes, shape: MmaShape, values: _Values, disabled: int
    ) -> Iterator[tuple[Block, Kind]]:
        op, descriptor = self.op, values.descriptor
        is_half = tensor_memory.uses_half_the_lanes(
            shape, paired=op.paired, sparse=op.metadata is not None, weight_stationary=op.weight_stationary
        )
        rows = shape.rows if is_half else LANES
        for address in (values.d, values.a) if isinstance(op.a, Address) else (values.d,):
            if (lane := tensor_memory.split_address(address)[0]) not in (0, PIECE_LANES * is_half):
                problem = f"a matrix of {shape.rows} rows cannot start at lane {lane} of tensor memory"
                self.machine.fail(MISUSE, problem, op, thread)
        if isinstance(op.a, Address):
            block = matrix_block(values.a, rows, shape.a_bytes // CELL_BYTES, folded=False)
            yield block, _PIPE_WRITE if "ashift" in op.modifiers else _PIPE_READ
        if op.metadata:
            columns = tensor_memory.metadata_columns(descriptor, op.kind)
            address = values.metadata & 0xFFFF | values.d & PIECE_LANES << 16
            yield matrix_block(address + columns.start, rows, len(columns), folded=False), _PIPE_READ
        scaled = (
            (values.a_scales, shape.rows, True),
            (values.b_scales, shape.columns * shape.rows // LANES, False),
        )
        for address, count, of_a in scaled if op.scales else ():
            for columns in tensor_memory.scale_columns(descriptor, op.kind, op.modifiers, count, of_a=of_a):
                yield whole_columns(address + columns.start, len(columns)), _PIPE_READ
        result = matrix_block(values.d, shape.rows, shape.columns, folded=not is_half).without(disabled)
        if result.lanes:
            yield result, _PIPE_WRITE


def lower_copy(lowering: Lowering, op: ops.TensorCopy) -> None:
    machine = lowering.machine
    if machine.focus.skips_shared:
        return
    memory, matrices = machine.unit(TensorMemory), machine.unit(Operands)
    rows, row_bytes = tensor_memory.COPY_SHAPES[op.shape]

    def build(lanes: Lanes, *values: Value) -> Iterator[Access]:
        for thread, (address, bits) in _each_thread(machine, op, lanes, *values):
            reader = thread.first, matrices.decode(op, bits), range(rows)
            block = tensor_memory.copy_block(address + op.address.offset, op.shape)
            for owner in _owners(machine, op, thread):
                yield from matrices.read(op, thread, [reader], (row_bytes, 1, False), _OPERAND, owner)
                yield from memory.access(op, thread, [(thread.first, block)], _PIPE_WRITE, owner)

    lowering.emit(build, lowering.read(op.address), lowering.read(op.descriptor), effect=Effect.SYNC)


def lower_shift(lowering: Lowering, op: ops.TensorShift) -> None:
    """The manual does not say which quarters move, so all four are taken to."""
    machine = lowering.machine
    if machine.focus.skips_shared:
        return
    memory = machine.unit(TensorMemory)

    def build(lanes: Lanes, place: Value) -> Iterator[Access]:
        for thread, (address,) in _each_thread(machine, op, lanes, place):
            if (lane := tensor_memory.split_address(address + op.address.offset)[0]) % WARP or lane >= LANES:
                machine.misuse(MISUSE, f"a shift cannot start at lane {lane}", op, thread)
            block = whole_columns(address + op.address.offset, tensor_memory.SHIFTED_COLUMNS)
            for owner in _owners(machine, op, thread):
                yield from memory.access(op, thread, [(thread.first, block)], _PIPE_WRITE, owner)

    lowering.emit(build, lowering.read(op.address), effect=Effect.SYNC)


def lower_commit(lowering: Lowering, op: ops.TensorCommit) -> None:
    machine, multicasts = lowering.machine, op.multicast is not None

    def build(lanes: Lanes, *values: Value) -> Delivery:
        contributions, peers = [], machine.ctas[lanes.cta].peers
        for some, channel, (mask,) in channels(lowering, op, lanes, *values):
            if multicasts and mask & 0xFFFF >= 1 << len(peers):
                problem = (
                    f"the multicast mask {mask & 0xFFFF:#x} names more than the cluster's {len(peers)} CTAs"
                )
                machine.fail("out-of-bounds", problem, op, some)
            owners = [peers[rank].index for rank in ones(mask & 0xFFFF)] if multicasts else [channel.owner]
            contributions += [
                Contribution(op, some, channel._replace(owner=owner), Publishes.PIPE, 1) for owner in owners
            ]
        return Delivery((), contributions)

    lower_delivery(lowering, build, lowering.read(op.barrier), lowering.read(op.multicast))
