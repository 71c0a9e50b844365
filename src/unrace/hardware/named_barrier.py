"""One of a CTA's sixteen numbered barriers (PTX ISA 9.7.13.1).

A warp arrives when all its live threads have, and a round ends when the stated number of threads has come,
counted in whole warps. With no number it ends when every live warp has come. Only that form is released by
exits: on an H200 an exited warp never counts towards a stated number.
"""

from dataclasses import dataclass

from unrace.model.threads import WARP, warps_of

BARRIERS = 16


@dataclass(eq=False, slots=True)
class NamedBarrier:
    """The open round."""

    warps: int = 0  # arrivals so far; a warp that does not wait can come twice
    present: int = 0  # the threads that have come
    threads: int = 0  # the count that the first arrival stated, or 0 for every live thread
    reduces: bool = False  # whether the first arrival was a bar.red

    def room(self, threads: int) -> int:
        """How many more warps a round of this many threads takes."""
        return threads // WARP - self.warps

    def arrive(self, mask: int, threads: int, *, reduces: bool) -> None:
        """`mask` must hold every live thread of its warps."""
        if not self.warps:
            self.threads, self.reduces = threads, reduces
        self.present |= mask
        self.warps += len(warps_of(mask))

    def needed_warps(self, live: int) -> int:
        return self.threads // WARP or len(warps_of(live | self.present))

    def is_full(self, live: int) -> bool:
        return self.warps > 0 and self.warps >= self.needed_warps(live)

    def end_round(self) -> None:
        self.warps = self.present = self.threads = 0

    def disagreement(self, threads: int, all_threads: int, *, reduces: bool) -> str:
        """Why an arrival cannot join this round, or nothing."""
        counts = self.threads or all_threads, threads or all_threads
        if self.warps and counts[0] != counts[1]:
            return f"one round of a barrier is given two thread counts, {counts[0]} and {counts[1]}"
        if self.warps and reduces != self.reduces:
            return "one round of a barrier mixes bar.red with bar.sync or bar.arrive"
        return ""


def operand_problem(number: int, threads: int, *, waits: bool) -> str:
    """What is wrong with a barrier instruction's operands, or nothing."""
    if number >= BARRIERS or threads % WARP or not (threads or waits):
        return f"barrier {number} with {threads} threads: ids run to 15, and counts are multiples of 32"
    return ""


def reduced(operation: str, yes: int, voters: int) -> int:
    """The result of bar.red, where `operation` is "popc", "and" or "or"."""
    return yes if operation == "popc" else int(yes == voters if operation == "and" else yes > 0)
