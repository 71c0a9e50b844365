"""Checks one launch: runs its slice over the grid, orders what it did, and compares footprints."""

import gc
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from unrace.checker.judging.collector import Collector
from unrace.checker.judging.dataflow.unwritten import has_doubtful_stores
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import MissingArgument
from unrace.checker.rules.barriers.rising_loads import may_rise
from unrace.checker.simt.machine import Focus
from unrace.checker.whole_grid.exploration import Exploration, explore
from unrace.checker.whole_grid.global_check import GlobalCheck
from unrace.checker.whole_grid.loaded_pointers import targets_of_loaded_pointers
from unrace.checker.whole_grid.residency import residency
from unrace.checker.whole_grid.summary import summarise
from unrace.ir import ops
from unrace.ir.ops import Op
from unrace.isa.kernels import resolve
from unrace.model import cards
from unrace.model.errors import InputError
from unrace.model.launch import GlobalMemory, Launch
from unrace.model.results import Access, Coverage, Finding, Footprint, Gap, Result
from unrace.ordering.faults import Rule, TooLarge
from unrace.ordering.replay import find_faults

CHECKS = (
    "races in shared and tensor memory",
    "asynchronous operations and proxy fences",
    "barrier and mbarrier protocols",
    "hangs",
    "shared-memory bounds and initialisation",
    "cluster and tensor-memory lifetimes",
    "tensor maps changed in flight",
)
_OF_CLASSES_ALONE = ("access-before-grid-wait", "duplicate-tile")  # no run side by side looks for these
_GRID_REGISTERS = ("%ctaid", "%nctaid", "%clusterid", "%nclusterid")
AMD_CHECKS = (
    "races in LDS",
    "s_waitcnt counters and loads into LDS",
    "hangs",
    "LDS bounds and initialisation",
)
GLOBAL_CHECK = "races in global memory, inside and between CTAs"
GLOBAL_BOUNDS_CHECK = "bounds of global buffers"


def check_launch(launch: Launch, *, global_memory: GlobalMemory = "auto", shortcuts: bool = True) -> Result:
    """Without `shortcuts`, every cluster and every iteration is checked on its own; tests compare the two."""
    with _no_cycle_collection():  # It resumes only once the check's own objects are let go.
        return _checked(launch, global_memory, shortcuts)


def _checked(launch: Launch, global_memory: GlobalMemory, shortcuts: bool) -> Result:
    resolved = resolve(launch)
    name, arch = resolved.kernel or "", resolved.arch or ""
    if not cards.has_rules(arch):
        return Result(name, arch, gaps=(Gap(f"there are no rules for {arch}"),), config=launch.config)
    kernel = Kernel(resolved)
    check = _Check(kernel, shortcuts, merges_branches=shortcuts).run(global_memory)
    if check.is_open and (check.has_merged_branches or check.pointer_targets):
        kernel = Kernel(resolved, check.pointer_targets) if check.pointer_targets else kernel
        check = _Check(kernel, shortcuts, merges_branches=False).run(global_memory)
    if not launch.has_grid:
        _ask_for_grid(kernel, check.found)
    if launch.block is None and "reqntid" not in kernel.program.directives:
        check.assumptions.append("the block is as large as the launch bounds allow (--block was not given)")
    found, coverage = check.found, check.coverage(global_memory != "off")
    return Result(
        name, arch, found.findings, found.gaps, coverage, launch.config, footprints=check.footprints
    )


def _ask_for_grid(kernel: Kernel, found: Collector) -> None:
    """A race in the first CTA stands whatever the grid is. A hang may only lack the others."""
    operands = (source for op in kernel.program.body for source in op.sources)
    if any(str(operand).startswith(_GRID_REGISTERS) for operand in operands) and not any(
        each.severity == "error" and each.code != "hang" for each in found.findings
    ):
        name = kernel.launch.kernel
        raise InputError(
            f"{name} reads its place in the grid, so the verdict needs the grid: add --grid X,Y,Z"
        )


def _mixes_strong_sizes(kernel: Kernel) -> bool:
    """The manual promises nothing for these (PTX ISA 8.7), but status words are often read so."""
    sizes: dict[object, set[int]] = defaultdict(set)
    for _, op in kernel.program.find(ops.MemoryOp):
        if op.order is not ops.Order.WEAK:
            for memory in kernel.buffers(op.address) if op in kernel.global_addresses else [op.space]:
                sizes[memory].add(op.element_bytes)
    return any(len(each) > 1 for each in sizes.values())


class _Check:
    def __init__(self, kernel: Kernel, shortcuts: bool, *, merges_branches: bool) -> None:
        self.kernel, self.shortcuts, self.found = kernel, shortcuts, Collector(kernel)
        self.assumptions: list[str] = []
        self.footprints: tuple[Footprint, ...] = ()
        self.before_grid_wait: set[Op] = set()
        self.pointer_targets: dict[str, set[int]] = {}
        self.focus, self.has_merged_branches = Focus(merges_branches=merges_branches), False

    @property
    def is_open(self) -> bool:
        return bool(self.found.gaps) and not self.found.has_errors

    def run(self, global_memory: GlobalMemory) -> Self:
        if global_memory == "off":
            self.without_global_memory()
        else:
            self.with_global_memory()
        return self

    def without_global_memory(self) -> None:
        self._order(self._explore(self.focus))

    def with_global_memory(self) -> None:
        """If following global addresses stops a run, the rest is still checked without them."""
        kernel = self.kernel
        try:
            explored = self._explore(self.focus._replace(followed=kernel.followed, needs_grid_wait=True))
        except MissingArgument as missing:
            self.without_global_memory()
            self._ask_for(str(missing))
            return
        if explored.is_cut_short and kernel.followed:
            self.without_global_memory()
        else:
            self._order(explored)
        check = GlobalCheck(kernel, explored)
        gaps_before = len(self.found.gaps)
        try:
            self._compare_clusters(check, explored)
        except MissingArgument as missing:
            self._ask_for(str(missing))
        if check.missing and len(self.found.gaps) > gaps_before:
            self._ask_for(check.missing)
        self._require_room_to_cooperate()
        self.pointer_targets = targets_of_loaded_pointers(kernel, explored) if self.is_open else {}
        self.assumptions += check.assumptions
        self.before_grid_wait.update(
            load for position, load in kernel.program.find(ops.Load) if may_rise(kernel.flow, position)
        )
        self.footprints = summarise(kernel, check.whole_runs, self.before_grid_wait)

    def coverage(self, has_global: bool) -> Coverage:
        kernel, assumptions = self.kernel, self.assumptions
        if len(kernel.flow.trapping) > 1:
            assumptions.append("no assertion fails and no bounded wait times out")
        if kernel.arguments.assumes_shared_size:
            assumptions.append(
                "dynamic shared memory is as large as the architecture allows (--smem was not given)"
            )
        if len(kernel.arguments.allocations) > 1:
            assumptions.append("buffers do not overlap unless the launch says so")
        if _mixes_strong_sizes(kernel):
            assumptions.append("strong accesses of different sizes to one word are atomic with one another")
        if any(map(has_doubtful_stores, self.found.evidence.runs)):
            assumptions.append("bytes that unknown data may have left unwritten are written, or not used")
        has_sizes = [kernel.has_size(address) for address in kernel.global_addresses.values()]
        if has_global and not all(has_sizes):
            assumptions.append("buffers whose size is not given are large enough")
        return Coverage(
            checks=(
                *(AMD_CHECKS if kernel.arch.startswith("gfx") else CHECKS),
                *[GLOBAL_CHECK] * has_global,
                *[GLOBAL_BOUNDS_CHECK] * (has_global and any(has_sizes)),
            ),
            assumptions=tuple(dict.fromkeys(assumptions)),
            skipped=() if has_global else (f"{GLOBAL_CHECK}: turned off",),
            ctas_covered=self.covered * kernel.cluster_size,
            ctas_total=kernel.clusters * kernel.cluster_size,
            classes=self.classes,
        )

    def _explore(self, focus: Focus) -> Exploration:
        explored = explore(self.kernel, focus, shortcuts=self.shortcuts)
        self.has_merged_branches |= any(run.has_merged_branches for run in explored.runs)
        return explored

    def _order(self, explored: Exploration) -> None:
        """Checks all that happens inside a cluster."""
        found, self.covered, self.classes = self.found, explored.covered, explored.classes
        self.assumptions += explored.assumptions
        runs = {run.trace: run for run in sorted(explored.runs, key=lambda run: run.doubtful is not None)}
        found.add_runs(list(runs.values()))
        try:
            faults = find_faults(list(runs), shortcuts=self.shortcuts)
            found.add_faults((fault, runs[fault.trace]) for fault in faults)
            self.before_grid_wait |= {
                fault.second.origin for fault in faults if fault.rule == Rule.BEFORE_GRID_WAIT
            }
        except TooLarge:
            found.gap(None, "the kernel makes more distinct shared-memory accesses than the check can hold")
        if explored.duplicate:
            found.add_duplicate(explored.duplicate)
        if explored.covered < self.kernel.clusters and not found.gaps:
            found.gap(None, "the check ran out of steps before it had covered the grid")

    def _compare_clusters(self, check: GlobalCheck, explored: Exploration) -> None:
        is_doubtful = bool(self.found.has_errors or self.found.gaps)
        if any(run.needs_real_counters or (is_doubtful and run.has_unknown_flags) for run in explored.runs):
            # A global flag may order shared memory too, or steer the threads; the classes cannot know.
            everything = Collector(self.kernel)
            if check.all_together(everything, with_shared=True):
                everything.adopt(self.found, _OF_CLASSES_ALONE)
                self.found, self.covered = everything, self.kernel.clusters
            else:
                self.found.adopt(everything)
        elif check.needs_all_clusters:
            check.all_together(self.found, with_shared=False)
        else:
            check.by_examples(self.found)
            for run in explored.runs if explored.is_cut_short else ():
                for op, reason in run.gaps.items():
                    self.found.gap(op, reason)
            if explored.is_cut_short and not self.found.gaps:
                self.found.gap(None, "the check ran out of steps before it had followed global memory")

    def _require_room_to_cooperate(self) -> None:
        kernel = self.kernel
        if kernel.launch.cooperative and kernel.clusters > (resident := residency(kernel).clusters):
            size, first = kernel.cluster_size, kernel.program.body[0]
            message = f"a cooperative launch of {kernel.clusters * size} CTAs, where {resident * size} fit"
            self.found.add(
                Finding.of(
                    "hang", Access(*first.location, first.opcode, ptx_line=first.ptx_line), message=message
                )
            )

    def _ask_for(self, missing: str) -> None:
        """An error stands whatever the missing argument is, so it is reported first."""
        if not self.found.has_errors:
            raise MissingArgument(missing)
        self.found.gap(None, f"global memory was not checked, since {missing}")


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
