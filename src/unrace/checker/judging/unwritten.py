"""Reports the unwritten bytes whose value reaches an output, an address or a branch."""

from collections.abc import Container, Iterator
from dataclasses import replace

from unrace.checker.judging.cases import Evidence
from unrace.checker.judging.dataflow.taint import Reach
from unrace.checker.judging.dataflow.unwritten import follow_unwritten, lone_stores, unwritten_reads
from unrace.checker.judging.descriptions import describe_misuse
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Misuse, Run
from unrace.ir.operands import Location
from unrace.ir.ops import Op
from unrace.model.errors import InputError
from unrace.model.results import Finding
from unrace.ordering.events import Access, Space


def judge_unwritten(evidence: Evidence, racing: set[Location]) -> Iterator[Finding | tuple[Op, str]]:
    """Findings and gaps. A read on a line that is `racing` may only have come before its write."""
    runs = list({run.trace.distinct_chunks(): run for run in evidence.runs}.values())
    local = [op for run in evidence.runs for op in run.unwritten_locals]
    reads = [op for op in dict.fromkeys([*local, *_early(evidence, runs)]) if op.location not in racing]
    if reads:
        yield from _never_written(evidence, reads)
    if lone := {op for run in runs for op in lone_stores(run)}:
        others = [op for op in _early(evidence, runs, lone) if op.location not in racing]
        yield from _perhaps_written(evidence, others, lone)


def _early(evidence: Evidence, runs: list[Run], skipped: Container[Op] = ()) -> list[Op]:
    reads = (read for run in runs for read in unwritten_reads(run, skipped))
    return list(dict.fromkeys(read.origin for read in reads if not _is_preset(evidence.kernel, read)))


def _perhaps_written(evidence: Evidence, reads: list[Op], lone: set[Op]) -> Iterator[tuple[Op, str]]:
    line = min(op.location.line for op in lone)
    doubt = f"unknown data decides whether these bytes were written (line {line})"
    try:
        reaches = follow_unwritten(evidence.dependences, reads, lone).reaches if reads else {}
    except InputError as missing:
        yield reads[0], f"{doubt}; to see where they go, {missing}"
        return
    for reach in (reach for reach in reaches.values() if reach.is_sure):
        yield reach.read.instruction, f"{doubt}, and their value reaches {reach.what}"


def _never_written(evidence: Evidence, reads: list[Op]) -> Iterator[Finding | tuple[Op, str]]:
    runs, dependences = evidence.runs, evidence.dependences
    # A store that could not be placed may be the one that is missed.
    lost = {op for run in runs for op in run.gaps if op and dependences.writes_chip(op)}
    lost |= {m.parties[0].instruction for run in runs for m in run.misuses if m.code == "out-of-bounds"}
    try:
        reaches, is_whole = follow_unwritten(dependences, reads)
    except InputError as missing:
        yield reads[0], f"this reads bytes that nothing has written; to see where they go, {missing}"
        return
    for reach in (reach for reach in reaches.values() if lost <= {reach.use.instruction}):
        if reach.is_sure:
            yield _describe(evidence, reach)
        else:
            line = reach.use.instruction.location.line
            yield (
                reach.read.instruction,
                f"this reads bytes that nothing has written, which may reach {reach.what} (line {line})",
            )
    if all(run.trace.finished for run in runs) and not is_whole:
        yield reads[0], "this reads bytes that nothing has written, and they could not be followed to the end"


def _describe(evidence: Evidence, reach: Reach) -> Finding:
    use = reach.use._replace(detail=f"their value reaches {reach.what} here")
    parties = (reach.read,) if use.instruction is reach.read.instruction else (reach.read, use)
    finding = describe_misuse(evidence.kernel, Misuse("uninitialized-read", "", parties), [reach.run])
    return replace(finding, message=f"{finding.message}, and their value reaches {reach.what}")


def _is_preset(kernel: Kernel, read: Access) -> bool:
    """Whether it lies in a shared variable that has first contents, as cooperative groups' scratch does."""
    return read.kind.space == Space.SHARED and any(
        0 <= read.base - kernel.arguments.offsets[name] <= variable.size_bytes - read.pattern.span
        for name, variable in kernel.program.variables.items()
        if variable.space == "shared" and variable.initial
    )
