"""Blackwell's tensor-core instructions: what each reads and writes, and how it completes."""

from collections.abc import Iterator
from functools import partial

from unrace.checker.rules.asynchronous.allocations import MISUSE, TensorMemory, lower_allocation
from unrace.checker.rules.asynchronous.tiles import lower_product
from unrace.checker.rules.asynchronous.wgmma import Operands
from unrace.checker.rules.barriers.mbarriers import channels
from unrace.checker.rules.barriers.phases import Contribution, Delivery, lower_delivery
from unrace.checker.rules.registers import lower_undecided
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import Value
from unrace.hardware import tensor_memory
from unrace.hardware.tensor_memory import LANES, PIECE_LANES, Block, MmaShape, matrix_block, whole_columns
from unrace.ir.operands import Address, Vector
from unrace.ir.ops import Op
from unrace.ir.pointers import address_of
from unrace.model.threads import WARP, ones, warps_of
from unrace.ordering.events import Access, Done, Drain, Event, Kind, Publishes, Space

_OPERAND = Kind(Space.SHARED, False, Done.PIPE, async_proxy=True)
_PIPE_READ, _PIPE_WRITE = (Kind(Space.TENSOR, writes, Done.PIPE) for writes in (False, True))
_A_COLUMN_BYTES = 4


def lower_tcgen05(lowering: Lowering, instruction: Op) -> None:
    name, machine = instruction.parts[1], lowering.machine
    if machine.sees_global and name != "commit":
        return
    if name in ("alloc", "dealloc"):
        lower_allocation(lowering, instruction)
    elif name == "relinquish_alloc_permit":
        lowering.emit(partial(_relinquish, machine), effect=Effect.SYNC, stateful=True)
    elif name in ("ld", "st"):
        _lower_transfer(lowering, instruction)
    elif name in ("wait::ld", "wait::st"):
        queue = Done.TENSOR_LOAD if name == "wait::ld" else Done.TENSOR_STORE
        lowering.emit(partial(_drain, machine, instruction, queue, None), collective=WARP)
    elif name == "mma":
        _lower_product(lowering, instruction)
    elif name == "cp":
        _lower_copy(lowering, instruction)
    elif name == "commit":
        _lower_commit(lowering, instruction)
    elif not name.startswith("fence::"):
        lower_undecided(lowering, f"there is no rule for the instruction {instruction.opcode}")


def _relinquish(machine: Machine, lanes: Lanes) -> tuple[()]:
    machine.unit(TensorMemory).allocators[lanes.cta].relinquished = True
    return ()


def _drain(machine: Machine, at: Op, queue: Done, only: Op | None, lanes: Lanes) -> list[Event]:
    return [machine.event(Drain, at, lanes, (queue,), -1, only, lanes.maybe)]


def _lower_transfer(lowering: Lowering, instruction: Op) -> None:
    machine, parts, address = lowering.machine, instruction.parts, address_of(instruction)
    memory, writes = machine.unit(TensorMemory), parts[1] == "st"
    height, width = next(shape for name, shape in tensor_memory.TRANSFER_SHAPES.items() if name in parts)
    width *= next(int(part[1:]) for part in parts if part[0] == "x") * (
        2 if "pack::16b" in instruction.opcode else 1
    )
    after = instruction.operands[instruction.operands.index(address) + 1 :]
    halves = (0, int(after[0])) if "16x32bx2" in parts and isinstance(after[0], int) else (0,)
    kind = Kind(Space.TENSOR, writes, Done.TENSOR_STORE if writes else Done.TENSOR_LOAD, collective=True)

    def build(lanes: Lanes, place: Value) -> list[Access]:
        blocks = []
        for some, (known,) in machine.spread(lanes, instruction, "a tensor-memory address", place):
            lane, column = tensor_memory.split_address(known + address.offset)
            for warp in warps_of(some.mask):
                # The hardware supplies a warp's own quarter, so DeepGEMM leaves those bits at zero.
                if lane // WARP not in (0, warp % 4) or lane % WARP + height > WARP:
                    problem = f"warp {warp} reaches only quarter {warp % 4} of the lanes, not lane {lane}"
                    machine.misuse(MISUSE, problem, instruction, some)
                first = warp % 4 * WARP + (lane % WARP if height < WARP else 0)
                own = tuple(range(first, first + height, PIECE_LANES))
                blocks += [(warp * WARP, Block(own, column + half, width)) for half in halves]
        return memory.access(instruction, lanes, blocks, kind, lanes.cta)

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
            if body[at].opcode.startswith("tcgen05.wait::ld") and not body[at].guard:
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


def _owners(machine: Machine, instruction: Op, thread: Lanes) -> list[int]:
    cta = machine.ctas[thread.cta]
    if "cta_group::2" not in instruction.parts:
        return [cta.index]
    if len(cta.peers) % 2:
        machine.fail(MISUSE, "cta_group::2 needs a cluster of an even number of CTAs", instruction, thread)
    return [cta.index, cta.peers[cta.rank ^ 1].index]


def _each_thread(
    machine: Machine, instruction: Op, lanes: Lanes, *values: Value
) -> Iterator[tuple[Lanes, tuple[int, ...]]]:
    for some, numbers in machine.spread(lanes, instruction, "a tensor-core operand", *values):
        yield from ((thread, numbers) for thread in some.units(1))


def _lower_product(lowering: Lowering, instruction: Op) -> None:
    machine, parts = lowering.machine, instruction.parts
    memory, matrices = machine.unit(TensorMemory), machine.unit(Operands)
    operands = [operand for operand in instruction.operands if not isinstance(operand, Vector)]
    if "sp" in parts:
        del operands[3]
    operands = operands[: 6 if "block_scale" in parts else 4]
    offsets = [operand.offset if isinstance(operand, Address) else 0 for operand in operands]
    kind = next(part[6:] for part in parts if part.startswith("kind::"))

    def build(lanes: Lanes, *values: Value) -> Iterator[Access]:
        for thread, numbers in _each_thread(machine, instruction, lanes, *values):
            d, a, b, descriptor, *scales = (
                number + offset for number, offset in zip(numbers, offsets, strict=True)
            )
            owners = _owners(machine, instruction, thread)
            shape = tensor_memory.mma_shape(descriptor, kind, len(owners))
            if shape.rows not in (32, 64, LANES) or not 8 <= shape.columns <= 256:
                machine.fail(
                    MISUSE, "the instruction descriptor gives an impossible shape", instruction, thread
                )
            for owner in owners:
                yield from read_operands(thread, owner, shape, a, b)
                for scale, rows in zip(
                    scales, (shape.rows, shape.columns * shape.rows // LANES), strict=False
                ):
                    yield from touch(thread, owner, whole_columns(scale, -(-rows // WARP)), _PIPE_READ)
                folded = len(owners) > 1 or "ws" in parts
                yield from touch(
                    thread, owner, matrix_block(d, shape.rows, shape.columns, folded=folded), _PIPE_WRITE
                )

    def read_operands(thread: Lanes, owner: int, shape: MmaShape, a: int, b: int) -> Iterator[Access]:
        sides = [(b, shape.b_rows, shape.b_bytes, shape.b_mn_major, False)]
        if isinstance(operands[1], Address):
            rows = LANES if "cta_group::2" in parts or "ws" in parts else shape.rows
            yield from touch(
                thread,
                owner,
                matrix_block(a, rows, shape.a_bytes // _A_COLUMN_BYTES, folded=False),
                _PIPE_READ,
            )
        else:
            sides.insert(0, (a, shape.rows, shape.a_bytes, shape.a_mn_major, shape.rows == LANES))
        for bits, rows, k_bytes, mn_major, row_is_lane in sides:
            reader = thread.first, matrices.decode(instruction, bits), range(rows)
            yield from matrices.read(
                instruction,
                thread,
                [reader],
                (k_bytes, shape.element_bytes, mn_major),
                _OPERAND,
                owner,
                is_a=row_is_lane,
            )

    def touch(thread: Lanes, owner: int, block: Block, how: Kind) -> list[Access]:
        return memory.access(instruction, thread, [(thread.first, block)], how, owner)

    lower_product(lowering, lowering.emit(build, *map(lowering.read, operands), effect=Effect.SYNC))


def _lower_copy(lowering: Lowering, instruction: Op) -> None:
    machine, offset = lowering.machine, address_of(instruction).offset
    memory, matrices = machine.unit(TensorMemory), machine.unit(Operands)
    rows, row_bytes = next(
        shape for name, shape in tensor_memory.COPY_SHAPES.items() if name in instruction.parts
    )

    def build(lanes: Lanes, *values: Value) -> Iterator[Access]:
        for thread, (address, bits) in _each_thread(machine, instruction, lanes, *values):
            reader = thread.first, matrices.decode(instruction, bits), range(rows)
            block = whole_columns(address + offset, row_bytes // _A_COLUMN_BYTES)
            if rows < PIECE_LANES:
                block = block._replace(
                    lanes=(tensor_memory.split_address(address)[0] % LANES & -PIECE_LANES,)
                )
            for owner in _owners(machine, instruction, thread):
                yield from matrices.read(
                    instruction, thread, [reader], (row_bytes, 1, False), _OPERAND, owner
                )
                yield from memory.access(instruction, thread, [(thread.first, block)], _PIPE_WRITE, owner)

    lowering.emit(build, *map(lowering.read, instruction.operands[:2]), effect=Effect.SYNC)


def _lower_commit(lowering: Lowering, instruction: Op) -> None:
    machine, multicasts = lowering.machine, "multicast::cluster" in instruction.parts

    def build(lanes: Lanes, *values: Value) -> Delivery:
        contributions, peers = [], machine.ctas[lanes.cta].peers
        for some, channel, (mask,) in channels(lowering, instruction, lanes, *values):
            if multicasts and mask & 0xFFFF >= 1 << len(peers):
                problem = (
                    f"the multicast mask {mask & 0xFFFF:#x} names more than the cluster's {len(peers)} CTAs"
                )
                machine.fail("out-of-bounds", problem, instruction, some)
            owners = [peers[rank].index for rank in ones(mask & 0xFFFF)] if multicasts else [channel.owner]
            contributions += [
                Contribution(instruction, some, channel._replace(owner=owner), Publishes.PIPE, 1)
                for owner in owners
            ]
        return Delivery((), contributions)

    mask = instruction.operands[1] if multicasts else 0
    lower_delivery(lowering, build, lowering.read(address_of(instruction)), lowering.read(mask))
