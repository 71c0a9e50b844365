"""Drop one barrier, or weaken one wait, in clean AMD launches, and count the mutants that are caught.

    python -m benchmarks.scan.amd_mutants FOLDER [WORD...] [--every N] [--per-launch N]

Compilers emit many that guard nothing. Whether a survivor was needed is worked out apart from the ordering
pass and the register rules: by walking one run of each class of workgroups with plain sets of bytes, and the
listing with a plain list of loads.
"""

import argparse
import random
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from benchmarks.scan.amd_check import launches
from unrace.checker.kernel import Kernel
from unrace.checker.simt.machine import Focus
from unrace.checker.whole_grid.exploration import explore
from unrace.engine import judge
from unrace.isa.amd import kernels
from unrace.isa.amd.opcodes import Kind
from unrace.ordering import events

CAUGHT, MISSED = "caught as an error", "needed: missed"
_COUNT = re.compile(r"(vmcnt|lgkmcnt)\((\d+)\)")
_QUEUES = {"vm_keeps": Kind.VMEM, "lgkm_keeps": Kind.DS | Kind.SMEM}


def mutants(listing: str):
    """The kind of each, its line's index, and what stands there instead. A nop keeps the wait states."""
    for index, line in enumerate(listing.split("\n")):
        if line.strip() == "s_barrier":
            yield "barrier dropped", index, "\ts_nop 0"
        for count in _COUNT.finditer(line) if line.strip().startswith("s_waitcnt") else ():
            yield (
                f"{count[1]} raised by one",
                index,
                line.replace(count[0], f"{count[1]}({int(count[2]) + 1})"),
            )


@dataclass
class Touch:
    """One wave's part of an access, from the barriers it had passed at the issue to those at the finish."""

    access: events.Access
    wave: int
    bytes: int
    issued: tuple[int, int]
    finished: tuple[int, float] = (1 << 30, float("inf"))


def touches(trace) -> list[Touch]:
    found, passed, groups = [], Counter(), defaultdict(lambda: [[]])
    for time, event in enumerate(event for chunk in trace.chunks for event in chunk.events):
        for wave in (wave for wave in range(16) if event.mask >> 64 * wave & (1 << 64) - 1):
            now = passed[wave], time
            if isinstance(event, events.Observe):
                passed[wave] += 1
            elif isinstance(event, events.Commit):
                groups[wave, event.queues[0]].append([])
            elif isinstance(event, events.Drain):
                queue = groups[wave, event.queues[0]]
                while len(queue) - 1 > event.keep:
                    for touch in queue.pop(0):
                        touch.finished = now
                queue += [] if queue else [[]]
            elif isinstance(event, events.Access) and event.kind.space == events.Space.SHARED:
                found.append(touch := Touch(event, wave, _bytes(event, wave), now))
                if event.kind.done == events.Done.AT_ONCE:
                    touch.finished = now
                else:
                    groups[wave, event.kind.done][-1].append(touch)
    return found


def _bytes(access: events.Access, wave: int, known={}) -> int:  # noqa: B006
    if (key := (access.pattern, wave)) not in known:
        starts = set(access.pattern.starts[access.pattern.threads // 64 == wave].tolist())
        known[key] = sum((1 << access.pattern.size) - 1 << start for start in starts)
    return known[key] << access.base


def lds_conflicts(launch) -> set[tuple[int, int]]:
    """The pairs of lines that can touch one byte of LDS at once, one of them writing."""
    pairs, by_interval = set(), defaultdict(dict)
    for number, run in enumerate(explore(Kernel(kernels.resolve(launch)), Focus()).runs[:3]):
        every = touches(run.trace)
        last = max((touch.issued[0] for touch in every), default=0)
        for touch in every:
            for interval in range(touch.issued[0], min(touch.finished[0], last, 24) + 1):
                by_interval[number, interval].setdefault((touch.access, touch.wave), touch)
    for interval in by_interval.values():
        for a, b in combinations(interval.values(), 2):
            if a.bytes & b.bytes and (a.access.kind.writes or b.access.kind.writes):
                one_copies = (a.access.kind.done == events.Done.COPY_GROUP) != (
                    b.access.kind.done == events.Done.COPY_GROUP
                )
                if a.wave != b.wave or (one_copies and a.finished[1] > b.issued[1]):
                    pairs.add((a.access.origin.ptx_line, b.access.origin.ptx_line))
    return pairs


def uses_a_pending_register(launch, line: int) -> bool:
    """In the straight code around this line of the listing."""
    program = kernels.code_of(launch.ptx, launch.ptx_name, launch.kernel, launch.arch)
    block = next(block for block in program.blocks if program.places[block[-1]] >= line)
    for counter, kinds in _QUEUES.items():
        pending: list = []
        for each in program.instructions[block.start : block.stop]:
            if (keep := getattr(each, counter)) is not None:
                in_order = [one for one in pending if not one.kind & Kind.SMEM]
                pending = [one for one in pending if one.kind & Kind.SMEM] + in_order[-keep:] if keep else []
            if any(one.writes & (each.reads | each.writes * (not each.kind & kinds)) for one in pending):
                return True
            pending += [each] if each.kind & kinds else []
    return False


def outcome(launch, mutant, index: int) -> str:
    result = judge(mutant)
    if result.errors:
        return CAUGHT
    if lds_conflicts(mutant) - lds_conflicts(launch) or uses_a_pending_register(mutant, index + 1):
        is_reported = result.gaps or any(each.severity == "warning" for each in result.findings)
        return "needed: a warning, or incomplete" if is_reported else MISSED
    return "incomplete" if result.gaps else "no register and no byte of LDS depends on it"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("words", nargs="*", help="only the launches whose name has one of these")
    parser.add_argument("--every", type=int, default=1, help="take one launch in this many")
    parser.add_argument("--per-launch", type=int, default=2, help="mutants of each kind")
    options = parser.parse_args()
    chance, outcomes = random.Random(0), defaultdict(Counter)
    for case, launch in list(launches(options.folder, options.words))[:: options.every]:
        by_kind, lines = defaultdict(list), launch.ptx.split("\n")
        for kind, *change in mutants(launch.ptx) if judge(launch).verdict == "clean" else ():
            by_kind[kind].append(change)
        for kind, changes in by_kind.items():
            for index, line in chance.sample(changes, min(options.per_launch, len(changes))):
                mutant = replace(launch, ptx="\n".join([*lines[:index], line, *lines[index + 1 :]]))
                outcomes[kind][reason := outcome(launch, mutant, index)] += 1
                if reason.startswith(("needed", "incomplete")):
                    print(f"{case.key}, line {index + 1}, {kind}: {reason}", flush=True)
    for kind, tally in sorted(outcomes.items()):
        needed = tally[CAUGHT] + sum(count for reason, count in tally.items() if reason.startswith("needed"))
        print(
            f"{kind}: {tally.total()} mutants, {needed} needed, {tally[CAUGHT] / max(needed, 1):.1%} caught"
        )
        print("".join(f"  {count:>6} {reason}\n" for reason, count in tally.most_common()), end="")


if __name__ == "__main__":
    main()
