"""Describes a deadlock: a state in which threads remain and none can move.

Rule: a thread at a barrier or a wait goes on only when the arrivals that it needs have come (PTX ISA 9.7.13).
This is one schedule's deadlock. One that needs another schedule shows as a fault in the order of phases.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping

from unrace.checker.judging import words
from unrace.checker.outcomes import Misuse, Party
from unrace.checker.rules.barriers.phases import UNINITIALISED
from unrace.checker.simt.machine import Machine
from unrace.checker.simt.scheduler import Obstacle
from unrace.checker.simt.segments import Group
from unrace.ir.ops import Op
from unrace.model.results import Wait


def describe_hang(machine: Machine, blocked: Mapping[Group, tuple[Op, Callable[[], Obstacle]]]) -> None:
    """Records it in the run, with the likeliest cause first."""
    run = machine.run
    stuck: dict[tuple[Obstacle, Op, int], int] = defaultdict(int)
    for group, (op, describe) in blocked.items():
        stuck[describe(), op, group.cta.index] |= group.lanes.mask
    ordered = sorted(stuck.items(), key=lambda item: (item[0][0].rank, item[0][2], item[0][1].ptx_line))
    (cause, op, _), _ = ordered[0]
    if cause.rank == UNINITIALISED:
        party = Party(op, ordered[0][0][2], ordered[0][1])
        run.misuses.append(Misuse("mbarrier-misuse", f"{cause.name} is used, but {cause.missing}", (party,)))
        return
    if cause.rank < 0:
        machine.gap(op, cause.missing)
        return

    def name(cta: int, mask: int) -> str:
        return f"{words.threads(machine.kernel, mask)} of CTA {run.cta_numbers[cta]}"

    parties: list[Party] = []
    waits = []
    for (obstacle, op, cta), mask in ordered:
        awaited = [
            name(other, theirs)
            for (_, _, other), theirs in ordered
            if any(other == owner and theirs & threads for owner, threads in obstacle.awaited)
        ]
        others = tuple(dict.fromkeys(awaited))
        waits.append(Wait(name(cta, mask), obstacle.name, obstacle.missing, others, access=len(parties)))
        parties.append(
            Party(op, cta, mask, f"{name(cta, mask)}: blocked on {obstacle.name}; {obstacle.missing}")
        )
    ctas = words.counted("CTA", (run.cta_numbers[party.cta] for party in parties))
    run.misuses.append(
        Misuse("hang", f"no thread of {ctas} can move: {cause.missing}", tuple(parties), tuple(waits))
    )
