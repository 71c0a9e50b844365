"""A schedule that shows a fault: its two accesses, and what their warpgroups do between them."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from unrace.checker.judging import words
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Run
from unrace.ir import ops
from unrace.model.results import Step
from unrace.model.threads import WARPGROUP, lowest
from unrace.ordering.events import Access, Done, Drain, Event, Flip, Meet, NeedsGridWait
from unrace.ordering.faults import Fault

_MAX_STEPS_SHOWN = 14
_MAX_LOOKBACK = 2000
_TENSOR_CORE = (ops.WarpgroupMma, ops.TensorMma, ops.TensorCopy, ops.TensorTransfer, ops.TensorCommit)
_UNITS: dict[type, str] = {
    **dict.fromkeys(_TENSOR_CORE, "tensor core"),
    **dict.fromkeys((ops.AsyncCopy, ops.BulkCopy, ops.CopyArrive), "copy engine"),
    ops.TryCancel: "scheduler",
}


class _Lane(NamedTuple):
    """One warpgroup."""

    cta: int
    mask: int
    name: str


def timeline(kernel: Kernel, run: Run, fault: Fault) -> Iterator[Step]:
    first, second = fault.first, fault.second
    if first is None:
        return

    def lane_of(event: Event, thread: int) -> _Lane:
        mask = (1 << WARPGROUP) - 1 << thread // WARPGROUP * WARPGROUP & (1 << kernel.threads) - 1
        return _Lane(event.cta, mask, words.units(kernel, mask) + words.of_cta(run, event.cta))

    # Where the same warps run both accesses, the last races with the first.
    earlier = lane_of(first, (fault.first_mask or first.mask).bit_length() - 1)
    later = lane_of(second, lowest(fault.second_mask or second.mask))
    between = _steps_between(fault, first, [earlier, later] if earlier != later else [later])
    # The wait that finishes the first access can come as late as after the second.
    waits = (at for at, (lane, event) in enumerate(between) if lane != later and isinstance(event, Drain))
    last_wait = max(waits, default=len(between)) if fault.issuer_knows else len(between)
    delayed = [(lane, event) for lane, event in between[last_wait:] if lane != later]
    between[last_wait:] = [(lane, event) for lane, event in between[last_wait:] if lane == later]
    if len(between) > _MAX_STEPS_SHOWN:
        between[_MAX_STEPS_SHOWN // 2 : -_MAX_STEPS_SHOWN // 2] = []
    yield from _access_steps(earlier, first, 0)
    yield from (_step(lane.name, event) for lane, event in between)
    yield from _access_steps(later, second, 1)
    yield from (_step(lane.name, event) for lane, event in delayed[:1])


def _steps_between(fault: Fault, first: Event, lanes: list[_Lane]) -> list[tuple[_Lane, Event]]:
    steps: list[tuple[_Lane, Event]] = []
    latest: dict[_Lane, object] = {}
    for event in islice(fault.trace.before(fault.position), _MAX_LOOKBACK):
        if event.origin is first.origin and event.cta == first.cta and event.mask & first.mask:
            break
        if isinstance(event, Access | Flip | NeedsGridWait) or (
            isinstance(event, Meet) and not isinstance(event.origin, ops.WarpBarrier | ops.NamedBarrier)
        ):
            continue
        for lane in lanes:
            if lane.cta == event.cta and lane.mask & event.mask and latest.get(lane) is not event.origin:
                latest[lane] = event.origin
                steps.append((lane, event))
    return steps[::-1]


def _access_steps(lane: _Lane, event: Event, marks: int) -> Iterator[Step]:
    is_async = isinstance(event, Access) and event.kind.done != Done.AT_ONCE
    yield _step(lane.name, event, None if is_async else marks)
    if is_async:
        yield _step(_UNITS.get(type(event.origin), "memory system"), event, marks)


def _step(lane: str, event: Event, marks: int | None = None) -> Step:
    file, line = event.origin.location
    return Step(lane, words.opcode(event.origin.opcode), file, line, event.origin.ptx_line, marks)
