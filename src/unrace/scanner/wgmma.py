"""The register rule of wgmma, for PTX and SASS alike.

From its issue to the wait that retires its group, a wgmma may read its A fragment and read or write its
accumulator (PTX ISA, `wgmma.wait_group`). `wait_group N` retires all but the newest N groups, and no wgmma
that is not committed yet. Later wgmmas may share the accumulator, since the tensor core runs them in order.
"""

from unrace.ir.machine_program import NvidiaInstruction, Program
from unrace.scanner.dataflow import Track


class Groups:
    """A program's wgmmas, commits and waits, and the tracks that follow from them."""

    def __init__(self, program: Program[NvidiaInstruction]) -> None:
        code = program.instructions
        self.program = program
        self.mmas = {index: each for index, each in enumerate(code) if each.accumulator}
        self.waits = {index: each.keeps for index, each in enumerate(code) if each.keeps is not None}
        self._commits = [each.commits for each in code]

    def track(self, holds: dict[int, int], touches: list[int]) -> Track:
        return Track(holds, touches, self._commits, self.waits)

    def fragments(self) -> Track:
        no_write = self.program.no_write
        holds = {index: no_write(mma.fragment) for index, mma in self.mmas.items() if mma.fragment}
        return self.track(holds, self.program.touches)

    def accumulators(self) -> Track:
        touches = self.program.touches.copy()
        for index, mma in self.mmas.items():
            touches[index] = mma.fragment
        no_access = self.program.no_access
        return self.track({index: no_access(mma.accumulator) for index, mma in self.mmas.items()}, touches)
