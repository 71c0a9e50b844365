"""Decides whether two operations that nothing orders touch the same bytes.

They race if one writes a byte that the other touches, unless both accesses are atomic. A kernel's bytes come
from its own check. Where those are only enclosed, or the kernels may signal to each other through a flag, the
pair is undecided.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from unrace.footprints.runs import Runs, TooManyRuns, of_view
from unrace.model.results import Access, Finding, Footprint, Gap, Result
from unrace.streams.sites import in_source
from unrace.streams.timeline import HOST
from unrace.streams.uses import ALLOCATION, Meeting, Stored, Use, View

_MAX_RUNS = 1 << 22
_CODES = {"streams": "stream-race", "dependent": "early-dependent-access", "reuse": "reused-in-flight"}
_EVERYWHERE = Runs(np.array([0]), np.array([1 << 60]))


class _Touched(NamedTuple):
    footprint: Footprint
    runs: Runs
    touches_some: bool  # as an indexing operator does of its view, and a tensor copy of its tensor


def judge(meeting: Meeting, results: Mapping[str, Result]) -> Iterator[Finding | Gap]:
    """`results` are by the launches' identities. One that has none was left out by the user."""
    earlier = list(_touched(meeting.earlier, results, 0))
    later = list(_touched(meeting.later, results, meeting.shift_bytes))
    if meeting.cause == "dependent":
        later = [each for each in later if each.footprint.before_grid_wait]
        # With no trigger of its own, a kernel has read all that it will before the next one starts.
        earlier = [each for each in earlier if each.footprint.writes or meeting.earlier.operation.triggers]
    for one in earlier:
        for other in later:
            first, second = one.footprint, other.footprint
            conflicts = (first.writes or second.writes) and not (
                first.atomic and (second.atomic or _may_signal_host(meeting))
            )
            if conflicts and (byte := one.runs.first_common(other.runs)) is not None:
                is_sure = _is_sure(one, other) or _is_sure(other, one)
                if doubt := _doubt(meeting, is_sure, results):
                    names = f"{meeting.earlier.operation.name} and {meeting.later.operation.name}"
                    reason = f"whether {names}, which nothing orders, race: {doubt}"
                    yield Gap(reason, second.access.file, second.access.line, second.access.ptx_line)
                else:
                    yield _finding(meeting, first, second, byte)


def _touched(use: Use, results: Mapping[str, Result], shift_bytes: int) -> Iterator[_Touched]:
    if isinstance(use.part, View):
        footprint, viewed = _of_view(use, use.part)
        yield _Touched(footprint, _moved(viewed, shift_bytes), True)
        return
    result = results.get(use.operation.launch)
    buffer = "" if isinstance(use.part, Stored) else use.part
    for footprint in result.footprints if result else ():
        if footprint.buffer != buffer:
            continue
        runs = None
        with suppress(TooManyRuns):
            runs = Runs.of_boxes(footprint.boxes, _MAX_RUNS) if footprint.boxes else None
        if isinstance(use.part, Stored):
            runs = _within(use.part, runs)
            if runs is None and use.part.is_given:
                continue
        if runs is None:
            yield _Touched(replace(footprint, exact=False), _moved(_EVERYWHERE, shift_bytes), False)
        else:
            yield _Touched(footprint, _moved(runs, shift_bytes), "bulk.tensor" in footprint.access.opcode)


def _within(stored: Stored, runs: Runs | None) -> Runs | None:
    """The check gives true addresses if it knew the pointers, and otherwise addresses of its own making."""
    if runs is None:
        return None
    inside = [(start <= runs.starts) & (runs.ends <= end) for start, end in stored.known]
    return _moved(runs, -stored.address) if inside and np.any(inside, axis=0).all() else None


def _moved(runs: Runs, shift_bytes: int) -> Runs:
    return Runs(runs.starts + shift_bytes, runs.ends + shift_bytes)


def _of_view(use: Use, view: View) -> tuple[Footprint, Runs]:
    access = Access(*in_source(use.operation.site), use.operation.name, stated=("opcode",))
    strides = [stride * view.element_bytes for stride in view.strides]
    try:
        runs, is_exact = (
            of_view(view.offset_bytes, view.shape, strides, view.element_bytes, _MAX_RUNS),
            view.is_exact,
        )
    except TooManyRuns:
        runs, is_exact = _EVERYWHERE, False
    return Footprint("", access, use.may_write, exact=is_exact), runs


def _is_sure(outer: _Touched, inner: _Touched) -> bool:
    """Which of the inner bytes are touched does not matter if some are, and the outer hold them all."""
    holds = (outer.runs.starts <= inner.runs.starts[0]) & (inner.runs.ends[-1] <= outer.runs.ends)
    return outer.footprint.exact and (inner.footprint.exact or (inner.touches_some and bool(holds.any())))


def _may_signal_host(meeting: Meeting) -> bool:
    return meeting.later.stream == HOST and meeting.earlier.operation.signals_host


def _doubt(meeting: Meeting, is_sure: bool, results: Mapping[str, Result]) -> str:
    if not is_sure:
        return "data decides which bytes of a common buffer they touch"
    if meeting.follows_callback:
        return "the host may have waited for a host function between them"
    if _may_signal_host(meeting):
        return "the host may have waited for a flag that the kernel sets"
    one, other = (
        [each for each in result.footprints if each.atomic]
        if (result := results.get(use.operation.launch))
        else []
        for use in (meeting.earlier, meeting.later)
    )
    if any(mine.writes != theirs.writes for mine in one for theirs in other):
        return "one may wait for a flag that the other sets"
    return ""


def _finding(meeting: Meeting, first: Footprint, second: Footprint, byte: int) -> Finding:
    earlier, later = meeting.earlier, meeting.later
    place = f"byte {byte}" + (f" of {earlier.part}" if isinstance(earlier.part, str) and earlier.part else "")
    when = ", before its griddepcontrol.wait" if meeting.cause == "dependent" else ""
    accesses = [
        replace(first.access, detail=f"{_deed(earlier, first)}, first at {place}", warps=(), ctas=()),
        replace(second.access, detail=_deed(later, second) + when, warps=(), ctas=()),
    ]
    for use in (earlier, later):
        if use.operation.launch and (site := in_source(use.operation.site)).line:
            accesses.append(Access(*site, "launch", f"{use.operation.name} is launched here"))
    finding = Finding.of(_CODES[meeting.cause], *accesses)
    return replace(finding, help=_remedy(meeting, second.access) or finding.help)


def _deed(use: Use, footprint: Footprint) -> str:
    return f"{'written' if footprint.writes else 'read'} by {use.operation.name} on {use.stream}"


def _remedy(meeting: Meeting, later: Access) -> str:
    first, second = meeting.earlier.stream, meeting.later.stream
    if meeting.cause == "dependent":
        is_read_only = ".nc" in later.opcode
        return "this load may be lifted above the wait: drop __restrict__ or __ldg from it" * is_read_only
    if meeting.cause == "reuse":
        return (
            f"make {second} wait for {first} first; or, if {second} allocated the freed tensor, "
            f"call record_stream on it with {first}"
        )
    if meeting.earlier.operation.name == ALLOCATION:
        return f"the memory exists only once {first} has come that far: make {second} wait for it"
    if first.startswith("branch") and second.startswith("branch"):
        return "give the graph an edge between the two nodes"
    if second == HOST:
        return f"synchronise {first}, or an event on it, between the two"
    return (
        f"between the two, make {second} wait for {first}: wait_stream, or an event and cudaStreamWaitEvent"
    )
