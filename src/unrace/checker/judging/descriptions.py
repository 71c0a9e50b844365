"""Writes one finding for all the faults that share a code and a pair of source lines."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from unrace.checker.judging import words
from unrace.checker.judging.cases import Ruling
from unrace.checker.judging.timelines import timeline
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Misuse, Party, Run
from unrace.ir.ops import Op
from unrace.model import results as findings
from unrace.model.results import Finding
from unrace.ordering.events import Access, Done, Event, Flip, NeedsGridWait, Role, Space
from unrace.ordering.faults import Fault


def named(
    op: Op, detail: str = "", warps: tuple[int, ...] = (), ctas: tuple[int, ...] = ()
) -> findings.Access:
    file, line = op.location
    return findings.Access(file, line, words.opcode(op.opcode), detail, op.ptx_line, warps, ctas)


def _stating(
    access: findings.Access, *, opcode: bool = False, warps: bool = False, ctas: bool = False
) -> findings.Access:
    """Notes which of its fields the access's `detail` gives, so that a report does not repeat them."""
    said: dict[Literal["opcode", "warps", "ctas"], bool] = {"opcode": opcode, "warps": warps, "ctas": ctas}
    return replace(access, stated=tuple(field for field, is_said in said.items() if is_said))


def describe_misuse(kernel: Kernel, misuse: Misuse, runs: list[Run]) -> Finding:
    """`runs` are those that show it; the first is described."""
    run = runs[0]

    def access(party: Party) -> findings.Access:
        detail = party.detail or f"run by {words.threads(kernel, party.mask)}{words.of_cta(run, party.cta)}"
        found = named(
            party.instruction, detail, words.warps(kernel, party.mask), (run.cta_numbers[party.cta],)
        )
        if party.detail and not misuse.waits:
            return found
        names_cta = bool(misuse.waits or words.of_cta(run, party.cta))
        return _stating(found, warps=words.names_warps(party.mask), ctas=names_cta)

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
        accesses.append(_side(kernel, run, fault.first, mask, _extent(alike)))
    mask = _union(each.second_mask for each in alike)
    accesses.append(
        _side(kernel, run, fault.second, mask, _iteration(fault) + _what_is_missing(ruling, fault))
    )
    pairs = dict.fromkeys(
        (each.first.origin.ptx_line, each.second.origin.ptx_line) for each in faults if each.first
    )
    finding = Finding.of(ruling.code, *accesses, message=ruling.message, severity=ruling.severity)
    steps = tuple(timeline(kernel, run, fault))
    return replace(finding, ptx_pairs=tuple(pairs), timeline=steps, tolerance=ruling.tolerance)


def _side(kernel: Kernel, run: Run, event: Event, mask: int, remarks: str) -> findings.Access:
    detail = _detail(kernel, run, event, mask) + remarks
    found = named(event.origin, detail, words.warps(kernel, mask), (run.cta_numbers[event.cta],))
    warps, ctas = words.names_warps(mask or event.mask), bool(words.of_cta(run, event.cta))
    return _stating(found, opcode=True, warps=warps, ctas=ctas)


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


def _detail(kernel: Kernel, run: Run, event: Event, mask: int) -> str:
    who, opcode = (
        words.threads(kernel, mask or event.mask) + words.of_cta(run, event.cta),
        words.opcode(event.origin.opcode),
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
