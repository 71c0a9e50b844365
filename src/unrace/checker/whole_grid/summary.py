"""What a launch touches in global memory, line by line, for comparing it with other launches."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from unrace.checker.arguments import Allocation
from unrace.checker.judging.descriptions import named
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Run
from unrace.checker.placements import Placement
from unrace.footprints.runs import Runs, TooManyRuns
from unrace.ir import ops
from unrace.model.results import Box, Footprint

# Past these, one box that encloses the bytes stands for them.
_MAX_RUNS, _MAX_BOXES, _MAX_SHAPES = 600_000, 32, 600


def summarise(kernel: Kernel, runs: Sequence[Run] | None, early: Collection[ops.Op]) -> tuple[Footprint, ...]:
    """`early` accesses can precede the grid wait. With no `runs`, any access may be anywhere."""
    lines: dict[tuple[object, ...], list[Placement]] = defaultdict(list)
    tensors: dict[ops.Op, tuple[int, int]] = {}
    anywhere = set(kernel.global_addresses) - (kernel.followed if runs else set())
    for run in runs or ():
        anywhere.update(run.unplaced)
        for op, (low, high) in run.tensors_read.items():
            tensors[op] = (
                min(low, tensors.get(op, (low, high))[0]),
                max(high, tensors.get(op, (low, high))[1]),
            )
        for each in run.placements:
            allocation = kernel.arguments.allocation_at(each.low)
            lines[allocation, each.op.location, type(each.op), each.op in early].append(each)

    def footprint(
        op: ops.Op, allocation: object, boxes: tuple[Box, ...] = (), exact: bool = False
    ) -> Footprint:
        buffer = allocation.name if isinstance(allocation, Allocation) else ""
        return Footprint(
            buffer, named(op), op in kernel.global_writers, _is_atomic(op), op in early, boxes, exact
        )

    def found() -> Iterator[Footprint]:
        for (allocation, *_), placements in lines.items():
            origin = allocation.address if isinstance(allocation, Allocation) else 0
            yield footprint(placements[0].op, allocation, *_boxes(placements, origin))
        for op, (low, high) in tensors.items():
            allocation = kernel.arguments.allocation_at(low)
            if allocation and allocation is kernel.arguments.allocation_at(high):
                yield footprint(op, allocation, (Box(low - allocation.address, high - low),))
            else:
                anywhere.add(op)
        for op in sorted(anywhere, key=kernel.program.position_of.__getitem__):
            yield from (footprint(op, buffer) for buffer in kernel.buffers(kernel.global_addresses[op]))

    def identity(each: Footprint) -> object:
        return (
            each.buffer,
            each.access.file,
            each.access.line,
            each.writes,
            each.atomic,
            each.before_grid_wait,
            each.boxes,
        )

    return tuple({identity(each): each for each in found()}.values())


def _is_atomic(op: ops.Op) -> bool:
    if isinstance(op, ops.BulkCopy):
        return op.reduction is not None
    return isinstance(op, ops.MemoryOp) and op.order not in (ops.Order.WEAK, ops.Order.VOLATILE)


def _boxes(placements: list[Placement], origin: int) -> tuple[tuple[Box, ...], bool]:
    shapes: dict[object, list[Placement]] = defaultdict(list)
    for each in placements:
        shapes[each.spread, (each.offsets - each.offsets[0]).tobytes()].append(each)
    try:
        if len(shapes) > _MAX_SHAPES:
            raise TooManyRuns
        parts = [_runs(alike, origin, _MAX_RUNS // len(shapes)) for alike in shapes.values()]
        return Runs.union(parts).boxes(_MAX_BOXES), not any(each.maybe for each in placements)
    except TooManyRuns:
        low, high = min(each.low for each in placements), max(each.high for each in placements)
        return (Box(low - origin, high - low),), False


def _runs(alike: list[Placement], origin: int, limit: int) -> Runs:
    starts = [each.pattern.starts + (each.offsets[0] - origin) for each in alike]
    ends = [start + each.pattern.size for start, each in zip(starts, alike, strict=True)]
    runs, first = Runs.merging(np.concatenate(starts), np.concatenate(ends)), alike[0]
    return runs.at_each(first.offsets - first.offsets[0], limit).at_each(first.spread.distinct_bases, limit)
