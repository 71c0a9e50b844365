"""tcgen05.ld and tcgen05.st: a warp moves registers from or to tensor memory (PTX ISA 9.7.16.8).

A warp reaches only its own quarter of the lanes, and touches them until its wait::ld or wait::st. Using a
loaded register proves nothing (9.7.16.6.4.5), because ptxas may move arithmetic below a later arrival. It
cannot move a store there, so a load has also finished once something computed from it is stored.

It can miss: a lane field of zero is taken to mean the warp's own quarter, as DeepGEMM assumes.
"""

from collections.abc import Iterator
from functools import partial

from unrace.checker.rules.asynchronous.allocations import MISUSE, TensorMemory
from unrace.checker.rules.convergence.aligned import require_same_operands
from unrace.checker.simt.lanes import Lanes
from unrace.checker.slicing.lowering import Lowering
from unrace.checker.values import Value
from unrace.hardware.tensor_memory import PIECE_LANES, TRANSFER_SHAPES, Block, split_address
from unrace.ir import ops
from unrace.ir.flow import Flow
from unrace.model.threads import WARP, warps_of
from unrace.ordering.events import Access, Done, Drain, Event, Kind, Space


def lower_transfer(lowering: Lowering, op: ops.TensorTransfer) -> None:
    machine = lowering.machine
    if machine.focus.skips_shared:
        return
    memory, (height, width) = machine.unit(TensorMemory), TRANSFER_SHAPES[op.shape]
    width *= op.repeats * (2 if op.packed else 1)
    halves = (0,) if op.second_half is None else (0, op.second_half)
    kind = Kind(
        Space.TENSOR, op.writes, Done.TENSOR_STORE if op.writes else Done.TENSOR_LOAD, collective=True
    )

    def build(lanes: Lanes, place: Value) -> list[Access]:
        blocks, groups = [], machine.spread(lanes, op, "a tensor-memory address", place)
        require_same_operands(lowering, op, [some for some, _ in groups], "tensor-memory addresses")
        for some, (known,) in groups:
            lane, column = split_address(known + op.address.offset)
            for warp in warps_of(some.mask):
                if lane // WARP not in (0, warp % 4) or lane % WARP + height > WARP:
                    problem = f"warp {warp} reaches only quarter {warp % 4} of the lanes, not lane {lane}"
                    machine.misuse(MISUSE, problem, op, some)
                first = warp % 4 * WARP + (lane % WARP if height < WARP else 0)
                own = tuple(range(first, first + height, PIECE_LANES))
                blocks += [(warp * WARP, Block(own, column + half, width)) for half in halves]
        return memory.access(op, lanes, blocks, kind, lanes.cta)

    lowering.emit(build, lowering.read(op.address), collective=WARP)
    if not op.writes:
        lowering.later.append(partial(_finish_at_stores, lowering, lowering.position))


def _finish_at_stores(lowering: Lowering, position: int) -> None:
    load = lowering.program.body[position]

    def finished(store: ops.Op, lanes: Lanes) -> list[Event]:
        return [lowering.machine.event(Drain, store, lanes, (Done.TENSOR_LOAD,), -1, load, lanes.maybe)]

    for at in _stores_before_a_wait(lowering.flow, position):
        lowering.emit(partial(finished, lowering.at(at)), first=True, collective=WARP)


def _stores_before_a_wait(flow: Flow, position: int) -> Iterator[int]:
    """On each path from the load, the first stores of something that was computed from it."""
    body, home = flow.program.body, flow.block_of[position]
    paths, seen = [(home, position + 1, set(body[position].results))], set[int]()
    while paths:
        block, start, derived = paths.pop()
        for at in range(start, flow.positions(block).stop):
            op = body[at]
            if isinstance(op, ops.Drain) and op.queue is ops.Queue.TENSOR_LOADS and not op.guard:
                break
            if derived.isdisjoint(op.sources):
                derived.difference_update(op.results)
            elif _is_visible_store(op):
                yield at
                if not op.guard:
                    break
            elif not op.guard:
                derived.update(op.results)
        else:
            following = [after for after in flow.successors[block] if after not in seen and derived]
            paths += [(after, flow.starts[after], set(derived)) for after in following]
            seen.update(following)


def _is_visible_store(op: ops.Op) -> bool:
    if isinstance(op, ops.Store | ops.Atomic):
        return op.space is not ops.StateSpace.LOCAL
    return isinstance(op, ops.RemoteStore) or (
        isinstance(op, ops.MatrixTransfer | ops.TensorTransfer) and op.writes
    )
