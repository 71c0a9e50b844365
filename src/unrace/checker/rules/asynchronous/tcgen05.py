"""Blackwell's tensor-core instructions: what each reads and writes, and how it finishes (PTX ISA 9.7.16).

MMAs and copies finish at their thread's next commit, and loads and stores at their warp's wait. One thread's
MMAs and copies run in issue order, as FlashAttention-4 and DeepGEMM assume; the manual promises that for
fewer pairs.

It can miss: the lack of tcgen05.fence, which CUTLASS does without.
"""

from collections.abc import Iterator
from functools import partial

from unrace.checker.rules.asynchronous.allocations import MISUSE, TensorMemory
from unrace.checker.rules.asynchronous.tiles import note_product
from unrace.checker.rules.asynchronous.wgmma import Operands
from unrace.checker.rules.barriers.mbarriers import channels
from unrace.checker.rules.barriers.phases import Contribution, Delivery, lower_delivery
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import Value
from unrace.hardware import tensor_memory
from unrace.hardware.tensor_memory import LANES, PIECE_LANES, Block, MmaShape, matrix_block, whole_columns
from unrace.ir import ops
from unrace.ir.operands import Address
from unrace.ir.ops import Op
from unrace.model.threads import WARP, ones, warps_of
from unrace.ordering.events import Access, Done, Drain, Event, Kind, Publishes, Space

_OPERAND = Kind(Space.SHARED, False, Done.PIPE, async_proxy=True)
_PIPE_READ, _PIPE_WRITE = (Kind(Space.TENSOR, writes, Done.PIPE) for writes in (False, True))
_A_COLUMN_BYTES = 4


def _drain(machine: Machine, at: Op, queue: Done, only: Op | None, lanes: Lanes) -> list[Event]:
    return [machine.event(Drain, at, lanes, (queue,), -1, only, lanes.maybe)]


def lower_transfer(lowering: Lowering, op: ops.TensorTransfer) -> None:
    machine, address, writes = lowering.machine, op.address, op.writes
    if machine.sees_global:
        return
    memory, (height, width) = machine.unit(TensorMemory), tensor_memory.TRANSFER_SHAPES[op.shape]
    width *= op.repeats * (2 if op.packed else 1)
    halves = (0,) if op.second_half is None else (0, op.second_half)
    kind = Kind(Space.TENSOR, writes, Done.TENSOR_STORE if writes else Done.TENSOR_LOAD, collective=True)

    def build(lanes: Lanes, place: Value) -> list[Access]:
        blocks = []
        for some, (known,) in machine.spread(lanes, op, "a tensor-memory address", place):
            lane, column = tensor_memory.split_address(known + address.offset)
            for warp in warps_of(some.mask):
                # The hardware supplies a warp's own quarter, so DeepGEMM leaves those bits at zero.
                if lane // WARP not in (0, warp % 4) or lane % WARP + height > WARP:
                    problem = f"warp {warp} reaches only quarter {warp % 4} of the lanes, not lane {lane}"
                    machine.misuse(MISUSE, problem, op, some)
                first = warp % 4 * WARP + (lane % WARP if height < WARP else 0)
                own = tuple(range(first, first + height, PIECE_LANES))
                blocks += [(warp * WARP, Block(own, column + half, width)) for half in halves]
        return memory.access(op, lanes, blocks, kind, lanes.cta)

    lowering.emit(build, lowering.read(address), collective=WARP)
    if not writes:
        lowering.later.append(partial(_finish_at_first_use, lowering, lowering.position))


def _finish_at_first_use(lowering: Lowering, position: int) -> None:
    """A load has finished once one of its registers is read, even with no tcgen05.wait::ld."""
    body, flow = lowering.program.body, lowering.flow
    load = body[position]
    loaded, seen, starts = set(load.results), set(), [position + 1]
    while starts:
        start = starts.pop()
        block = flow.block_of[min(start, len(body)) - (start == position + 1)]
        for at in range(start, flow.positions(block).stop):
            if (
                isinstance(wait := body[at], ops.Drain)
                and wait.queue is ops.Queue.TENSOR_LOADS
                and not wait.guard
            ):
                break
            if not loaded.isdisjoint(body[at].sources):
                lowering.at(at)
                lowering.emit(
                    partial(_drain, lowering.machine, body[at], Done.TENSOR_LOAD, load),
                    first=True,
                    collective=WARP,
                )
                break
        else:
            starts += [
                flow.starts[after]
                for after in flow.successors[block]
                if after not in seen and after != flow.exit
            ]
            seen.update(flow.successors[block])


def _owners(machine: Machine, op: ops.TensorMma | ops.TensorCopy, thread: Lanes) -> list[int]:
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
    machine = lowering.machine
    if machine.sees_global:
        return
    memory, matrices = machine.unit(TensorMemory), machine.unit(Operands)
    operands = op.d, op.a, op.b, op.descriptor, *op.scales
    offsets = [operand.offset if isinstance(operand, Address) else 0 for operand in operands]

    def build(lanes: Lanes, *values: Value) -> Iterator[Access]:
        for thread, numbers in _each_thread(machine, op, lanes, *values):
            d, a, b, descriptor, *scales = (
                number + offset for number, offset in zip(numbers, offsets, strict=True)
            )
            owners = _owners(machine, op, thread)
            shape = tensor_memory.mma_shape(descriptor, op.kind, len(owners))
            if shape.rows not in (32, 64, LANES) or not 8 <= shape.columns <= 256:
                machine.fail(MISUSE, "the instruction descriptor gives an impossible shape", op, thread)
            for owner in owners:
                yield from read_operands(thread, owner, shape, a, b)
                for scale, rows in zip(
                    scales, (shape.rows, shape.columns * shape.rows // LANES), strict=False
                ):
                    yield from touch(thread, owner, whole_columns(scale, -(-rows // WARP)), _PIPE_READ)
                folded = len(owners) > 1 or op.weight_stationary
                yield from touch(
                    thread, owner, matrix_block(d, shape.rows, shape.columns, folded=folded), _PIPE_WRITE
                )

    def read_operands(thread: Lanes, owner: int, shape: MmaShape, a: int, b: int) -> Iterator[Access]:
        sides = [(b, shape.b_rows, shape.b_bytes, shape.b_mn_major, False)]
        if isinstance(op.a, Address):
            rows = LANES if op.paired or op.weight_stationary else shape.rows
            yield from touch(
                thread,
                owner,
                matrix_block(a, rows, shape.a_bytes // _A_COLUMN_BYTES, folded=False),
                _PIPE_READ,
            )
        else:
            sides.insert(0, (a, shape.rows, shape.a_bytes, shape.a_mn_major, shape.rows == LANES))
        for bits, rows, k_bytes, mn_major, row_is_lane in sides:
            reader = thread.first, matrices.decode(op, bits), range(rows)
            yield from matrices.read(
                op,
                thread,
                [reader],
                (k_bytes, shape.element_bytes, mn_major),
                _OPERAND,
                owner,
                is_a=row_is_lane,
            )

    def touch(thread: Lanes, owner: int, block: Block, how: Kind) -> list[Access]:
        return memory.access(op, thread, [(thread.first, block)], how, owner)

    note_product(lowering, lowering.emit(build, *map(lowering.read, operands), effect=Effect.SYNC))


def lower_copy(lowering: Lowering, op: ops.TensorCopy) -> None:
    machine, offset = lowering.machine, op.address.offset
    if machine.sees_global:
        return
    memory, matrices = machine.unit(TensorMemory), machine.unit(Operands)
    rows, row_bytes = tensor_memory.COPY_SHAPES[op.shape]

    def build(lanes: Lanes, *values: Value) -> Iterator[Access]:
        for thread, (address, bits) in _each_thread(machine, op, lanes, *values):
            reader = thread.first, matrices.decode(op, bits), range(rows)
            block = whole_columns(address + offset, row_bytes // _A_COLUMN_BYTES)
            if rows < PIECE_LANES:
                block = block._replace(
                    lanes=(tensor_memory.split_address(address)[0] % LANES & -PIECE_LANES,)
                )
            for owner in _owners(machine, op, thread):
                yield from matrices.read(op, thread, [reader], (row_bytes, 1, False), _OPERAND, owner)
                yield from memory.access(op, thread, [(thread.first, block)], _PIPE_WRITE, owner)

    lowering.emit(build, lowering.read(op.address), lowering.read(op.descriptor), effect=Effect.SYNC)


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
