"""Writes one finding for all the faults that share a code and a pair of source lines."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from unrace import findings
from unrace.findings import Finding, Step
from unrace.interpreter.findings import words
from unrace.interpreter.findings.judging import Ruling
from unrace.interpreter.kernel import Kernel
from unrace.interpreter.outcomes import Misuse, Party, Run
from unrace.ordering.events import Access, Done, Event, Flip, Meet, NeedsGridWait, Role, Space
from unrace.ordering.faults import Fault
from unrace.ordering.threads import WARPGROUP, warps_of
from unrace.ptx.syntax import Instruction

_MAX_STEPS_SHOWN = 14
_MAX_LOOKBACK = 2000
_UNITS = {
    "wgmma": "tensor core",
    "tcgen05": "tensor core",
    "cp": "copy engine",
    "clusterlaunchcontrol": "scheduler",
}


def named(
    instruction: Instruction, detail: str = "", mask: int = 0, ctas: tuple[int, ...] = ()
) -> findings.Access:
    file, line = instruction.location
    return findings.Access(
        file, line, _short(instruction.opcode), detail, instruction.ptx_line, warps_of(mask), ctas
    )


def describe_misuse(kernel: Kernel, misuse: Misuse, runs: list[Run]) -> Finding:
    """`runs` are those that show it; the first is described."""
    run = runs[0]

    def access(party: Party) -> findings.Access:
        detail = party.detail or f"run by {words.threads(party.mask)}{_in_cta(kernel, run, party.cta)}"
        return named(party.instruction, detail, party.mask, (run.cta_numbers[party.cta],))

    message, others = misuse.message, sum(each.clusters for each in runs if not any(each.guessed)) - 1
    if misuse.waits and others > 0:
        unit = "cluster" if kernel.cluster_size > 1 else "CTA"
        message += f" (and likewise in {others} more {unit}{'s' * (others > 1)})"
    finding = Finding.of(misuse.code, *map(access, misuse.parties), message=message)
    return replace(finding, waits=misuse.waits)


def describe_faults(kernel: Kernel, ruling: Ruling, faults: list[Fault], run: Run) -> Finding:
    """`run` is the one that the first fault is in."""
    fault = faults[0]
    alike = [each for each in faults if each.trace is fault.trace and _same_roles(each, fault)]
    accesses = []
    if fault.first:
        mask = _union(each.first_mask for each in alike)
        detail = _detail(kernel, run, fault.first, mask) + _extent(alike)
        accesses.append(named(fault.first.origin, detail, mask, (run.cta_numbers[fault.first.cta],)))
    mask = _union(each.second_mask for each in alike)
    detail = _detail(kernel, run, fault.second, mask) + _iteration(fault) + _what_is_missing(ruling, fault)
    accesses.append(named(fault.second.origin, detail, mask, (run.cta_numbers[fault.second.cta],)))
    pairs = dict.fromkeys(
        (each.first.origin.ptx_line, each.second.origin.ptx_line) for each in faults if each.first
    )
    finding = Finding.of(ruling.code, *accesses, message=ruling.message, severity=ruling.severity)
    return replace(finding, ptx_pairs=tuple(pairs), timeline=tuple(_timeline(kernel, run, fault)))


def _same_roles(one: Fault, other: Fault) -> bool:
    pairs = ((one.first, other.first), (one.second, other.second))
    return all(
        a is b or (a and b and a.cta == b.cta and a.origin.location == b.origin.location) for a, b in pairs
    )


def _union(masks: Iterator[int]) -> int:
    union = 0
    for mask in masks:
        union |= mask
    return union


def _short(opcode: str) -> str:
    """An MMA's shape and types, and a copy's completion mechanism, say nothing about order."""
    parts = opcode.split(".")
    if parts[0] in ("wgmma", "tcgen05", "wmma", "tensormap", "clusterlaunchcontrol"):
        return ".".join(parts[:2])
    dropped = ("mbarrier::", "L2::", "L1::", "bulk_group", "aligned", "m8n8")
    return ".".join(part for part in parts if not part.startswith(dropped))


def _in_cta(kernel: Kernel, run: Run, cta: int) -> str:
    is_typical = run.cta_numbers[cta] == 0 and len(run.cta_numbers) == 1
    return "" if is_typical else f" of CTA {run.cta_numbers[cta]}"


def _detail(kernel: Kernel, run: Run, event: Event, mask: int) -> str:
    who, opcode = (
        words.threads(mask or event.mask) + _in_cta(kernel, run, event.cta),
        _short(event.origin.opcode),
    )
    if isinstance(event, Flip):
        return f"the phase is completed by {who} with {opcode}"
    if not isinstance(event, Access) or event.kind.role != Role.DATA:
        return (
            f"run by {who} with {opcode}" if isinstance(event, NeedsGridWait) else f"{opcode}, run by {who}"
        )
    verb = "written" if event.kind.writes else "read"
    place = f" in CTA {run.cta_numbers[event.owner]}" if event.owner not in (event.cta, -1) else ""
    if event.kind.done == Done.AT_ONCE:
        return f"{verb}{place} by {who} with {opcode}"
    return f"{verb}{place} asynchronously by {opcode}, issued by {who}"


def _extent(faults: list[Fault]) -> str:
    common = 0
    for first, second in ((fault.first, fault.second) for fault in faults):
        if isinstance(first, Access) and isinstance(second, Access) and first.kind.space == Space.SHARED:
            common |= first.pattern.common_bytes(second.pattern, second.base - first.base) << max(
                first.base, second.base
            )
    return f", {common.bit_count()} bytes" if common else ""


def _iteration(fault: Fault) -> str:
    """How often the same threads had run the second instruction before."""
    second, chunks = fault.second, fault.trace.chunks
    if fault.position.chunk >= len(chunks):
        return ""

    def runs_in(events: tuple[Event, ...]) -> int:
        mine = [e.origin is second.origin and e.cta == second.cta and e.mask & second.mask for e in events]
        return sum(bool(now) and not before for before, now in zip([False, *mine], mine, strict=False))

    count = sum(
        runs_in(chunk.events) * times for chunk, times in Counter(chunks[: fault.position.chunk]).items()
    )
    count += runs_in(chunks[fault.position.chunk].events[: fault.position.event + 1]) - 1
    return f", first in iteration {count}" if count > 0 else ""


def _what_is_missing(ruling: Ruling, fault: Fault) -> str:
    if fault.rule == "fence":
        fence = "tensor-map release and acquire" if "map" in ruling.code else "fence.proxy.async"
        return f"; the two are in order, but no {fence} lies between"
    if fault.rule != "race" or not isinstance(fault.first, Access):
        return ""
    if fault.first.kind.done == Done.AT_ONCE:
        return "; nothing orders the two"
    return (
        "; its issuers wait for the first, but no barrier follows"
        if fault.issuer_knows
        else "; nothing waits for the first to finish"
    )


def _timeline(kernel: Kernel, run: Run, fault: Fault) -> Iterator[Step]:
    """The two accesses, and the synchronisation that their threads ran between them."""
    first, second = fault.first, fault.second
    if first is None:
        return
    parties = {(first.cta, fault.first_mask or first.mask), (second.cta, fault.second_mask or second.mask)}
    between: list[tuple[Event, int]] = []
    for event in islice(fault.trace.before(fault.position), _MAX_LOOKBACK):
        if event is first or (
            event.origin is first.origin and event.cta == first.cta and event.mask & first.mask
        ):
            break
        mask = event.mask & _union(mask for cta, mask in parties if cta == event.cta)
        is_step = not isinstance(event, Access | Flip | NeedsGridWait) and (
            not isinstance(event, Meet) or event.origin.parts[0] == "bar"
        )
        if (
            mask
            and is_step
            and not (between and between[-1][0].origin is event.origin and between[-1][1] == mask)
        ):
            between.append((event, mask))
    between.reverse()
    if len(between) > _MAX_STEPS_SHOWN:
        between[_MAX_STEPS_SHOWN // 2 : -_MAX_STEPS_SHOWN // 2] = []
    yield from _access_steps(kernel, run, first, fault.first_mask, 0)
    for event, mask in between:
        yield from (_step(lane, event) for lane in _lanes(kernel, run, event.cta, mask))
    yield from _access_steps(kernel, run, second, fault.second_mask, 1)


def _access_steps(kernel: Kernel, run: Run, event: Event, mask: int, marks: int) -> Iterator[Step]:
    lane = _lanes(kernel, run, event.cta, mask or event.mask)[-1 if marks == 0 else 0]
    is_async = isinstance(event, Access) and event.kind.done != Done.AT_ONCE
    yield _step(lane, event, None if is_async else marks)
    if is_async:
        yield _step(_UNITS.get(event.origin.parts[0], "memory system"), event, marks)


def _lanes(kernel: Kernel, run: Run, cta: int, mask: int) -> list[str]:
    starts = sorted({warp * 32 // WARPGROUP * WARPGROUP for warp in warps_of(mask)})
    everyone = (1 << kernel.threads) - 1
    return [
        words.counted("warp", warps_of((1 << WARPGROUP) - 1 << start & everyone)) + _in_cta(kernel, run, cta)
        for start in starts
    ]


def _step(lane: str, event: Event, marks: int | None = None) -> Step:
    file, line = event.origin.location
    return Step(lane, _short(event.origin.opcode), file, line, event.origin.ptx_line, marks)
