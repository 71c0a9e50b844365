"""The barrier of a cluster (PTX ISA 9.7.13.3).

Every live thread arrives once in a round and waits later. The round ends when all have arrived or exited.
"""

from collections.abc import Sequence


class ClusterBarrier:
    """Each list holds a set of threads for each rank."""

    def __init__(self, ctas: int) -> None:
        self.arrived = [0] * ctas  # in the open round
        self.may_pass = [0] * ctas  # their round has ended, and they have not waited yet

    def arriving_twice(self, rank: int, mask: int) -> int:
        """Those of these threads that have not waited since they last arrived."""
        return mask & (self.arrived[rank] | self.may_pass[rank])

    def arrive(self, rank: int, mask: int) -> None:
        self.arrived[rank] |= mask

    def absent(self, live: Sequence[int]) -> list[int]:
        return [threads & ~arrived for threads, arrived in zip(live, self.arrived, strict=True)]

    def end_round_if_full(self, live: Sequence[int]) -> bool:
        if not any(self.arrived) or any(self.absent(live)):
            return False
        self.may_pass = [old | new for old, new in zip(self.may_pass, self.arrived, strict=True)]
        self.arrived = [0] * len(live)
        return True

    def wait(self, rank: int, mask: int) -> int:
        """Those of these threads that pass. The rest must try again when a round ends."""
        passing = mask & self.may_pass[rank]
        self.may_pass[rank] ^= passing
        return passing
