"""Checks one launch: runs its slice over the grid, checks the order of what it did, then global memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from unrace.checker.global_pass import GlobalOutcome, check_global
from unrace.checker.grid import Exploration, explore
from unrace.checker.judging.collector import Collector
from unrace.checker.judging.descriptions import named
from unrace.checker.kernel import Kernel
from unrace.checker.rules.memory.addressing import strength
from unrace.ir import ops
from unrace.ir.operands import Location
from unrace.ir.ops import Op
from unrace.isa.kernels import resolve
from unrace.model import cards
from unrace.model.launch import Launch
from unrace.model.results import Coverage, Finding, Gap, Result
from unrace.ordering.events import Strength
from unrace.ordering.faults import TooLarge
from unrace.ordering.replay import find_faults

GlobalMemory = Literal["auto", "full", "off"]
CHECKS = (
    "races in shared and tensor memory",
    "asynchronous operations and proxy fences",
    "barrier and mbarrier protocols",
    "hangs",
    "shared-memory bounds and initialisation",
    "cluster and tensor-memory lifetimes",
    "tensor maps changed in flight",
)
GLOBAL_CHECK = "races in global memory, inside and between CTAs"


def check_launch(launch: Launch, *, global_memory: GlobalMemory = "auto", shortcuts: bool = True) -> Result:
    """Without `shortcuts`, every cluster and every iteration is checked on its own; tests compare the two."""
    with _no_cycle_collection():
        return _check(launch, global_memory, shortcuts)


def _check(given: Launch, global_memory: GlobalMemory, shortcuts: bool) -> Result:
    launch = resolve(given)
    name, arch = launch.kernel or "", launch.arch or ""
    if not cards.has_rules(arch):
        return Result(name, arch, gaps=(Gap(f"there are no rules for {arch}"),), config=launch.config)
    check = _Check(Kernel(launch), shortcuts)
    if given.block is None and "reqntid" not in check.kernel.program.directives:
        check.assumptions.append("the block is as large as the launch bounds allow (--block was not given)")
    check.global_memory(global_memory)
    return Result(name, arch, check.found.findings, check.found.gaps, check.coverage(), launch.config)


class _Check:
    def __init__(self, kernel: Kernel, shortcuts: bool) -> None:
        self.kernel, self.found = kernel, Collector(kernel)
        self.explored: Exploration = explore(kernel, shortcuts=shortcuts)
        self.checks, self.assumptions = list(CHECKS), list(self.explored.assumptions)
        self.skipped: list[str] = []
        runs = {
            run.trace: run for run in sorted(self.explored.runs, key=lambda run: run.doubtful is not None)
        }
        self.found.add_runs(list(runs.values()))
        try:
            self.found.add_faults(
                (fault, runs[fault.trace]) for fault in find_faults(list(runs), shortcuts=shortcuts)
            )
        except TooLarge:
            self.found.gap(
                None, "the kernel makes more distinct shared-memory accesses than the check can hold"
            )
        if self.explored.duplicate:
            self.found.add_duplicate(self.explored.duplicate)
        if self.explored.covered < kernel.clusters and not self.found.gaps:
            self.found.gap(None, "the check ran out of steps before it had covered the grid")

    def global_memory(self, mode: GlobalMemory) -> None:
        kernel = self.kernel
        if mode == "off":
            self.skipped.append(f"{GLOBAL_CHECK}: turned off")
        elif not (kernel.written or kernel.is_dependent or self.explored.skips_loops):
            self.checks.append(GLOBAL_CHECK)
            return
        elif not self.explored.runs[0].trace.finished:
            self.skipped.append(f"{GLOBAL_CHECK}: the first cluster does not run to its end")
        elif self._add_global(
            check_global(kernel, self.explored.tracked, full=mode == "full"), mode == "full"
        ):
            self.checks.append(GLOBAL_CHECK)
            return
        if self.explored.skips_loops:
            self.assumptions.append("loops that neither synchronise nor touch shared memory come to an end")
        self._warn_of_float_sums()

    def coverage(self) -> Coverage:
        kernel, assumptions = self.kernel, self.assumptions
        if len(kernel.flow.trapping) > 1:
            assumptions.append("no assertion fails and no bounded wait times out")
        if kernel.arguments.assumes_shared_size:
            assumptions.append(
                "dynamic shared memory is as large as the architecture allows (--smem was not given)"
            )
        if len(kernel.arguments.allocations) > 1:
            assumptions.append("buffers do not overlap unless the launch says so")
        return Coverage(
            checks=tuple(self.checks),
            assumptions=tuple(dict.fromkeys(assumptions)),
            skipped=tuple(self.skipped),
            ctas_covered=self.explored.covered * kernel.cluster_size,
            ctas_total=kernel.clusters * kernel.cluster_size,
            classes=self.explored.classes,
        )

    def _add_global(self, outcome: GlobalOutcome, asked_for: bool) -> bool:
        """Whether it was complete. If it was `asked_for`, falling short is a gap."""
        self.assumptions += outcome.assumptions
        if run := outcome.run:
            self.found.add_faults((fault, run) for fault in outcome.faults)
        if outcome.endless:
            self.found.gap(outcome.endless.instruction, outcome.endless.reason)
        if not outcome.shortfall and not outcome.over_budget:
            return True
        reason = outcome.shortfall + (f" (line {outcome.at.location.line})" if outcome.at else "")
        if outcome.over_budget and not asked_for:
            size = self.kernel.cluster_size
            done = (
                f"{outcome.clusters * size} of {self.kernel.clusters * size} CTAs"
                if outcome.clusters
                else "part of one CTA"
            )
            reason = f"only {done} fit the default budget; add --global-memory full"
        self.skipped.append(f"{GLOBAL_CHECK}: {reason}")
        if asked_for and not any(finding.kind == "hang" for finding in self.found.findings):
            self.found.gap(outcome.at, f"global memory was not fully checked: {outcome.shortfall}")
        return False

    def _warn_of_float_sums(self) -> None:
        """Only the whole global pass can show that such sums never meet."""
        program, flow = self.kernel.program, self.kernel.flow
        if any(finding.code == "unordered-float-reduction" for finding in self.found.findings):
            return
        sums: dict[Location, Op] = {}
        for position, _, writes in self.kernel.pointers.global_accesses:
            instruction = program.body[position]
            if writes and _adds_floats(instruction) and flow.block_of[position] not in flow.trapping:
                sums.setdefault(instruction.location, instruction)
        message = "if several threads add to the same floats here, the order varies and so does the result"
        for instruction in sums.values():
            self.found.add(
                Finding.of(
                    "unordered-float-reduction", named(instruction, "a float reduction"), message=message
                )
            )


def _adds_floats(op: Op) -> bool:
    if isinstance(op, ops.BulkCopy):
        return op.reduction == "add" and "f" in (op.type or "")
    return isinstance(op, ops.Atomic) and strength(op) == Strength.FLOAT_SUM


@contextmanager
def _no_cycle_collection() -> Iterator[None]:
    """A check makes many small objects that live until it ends, so searching them for garbage is waste."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
