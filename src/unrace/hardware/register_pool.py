"""The registers that the warps of a CTA trade with setmaxnreg (PTX ISA 9.7.19.5).

The pool starts empty. A decrease fills it, and an increase blocks until it holds enough.
"""

from collections.abc import Mapping
from math import prod

from unrace.model.targets import REGISTER_FILE
from unrace.model.threads import WARP

_MAX_REGISTERS = 256
_MAX_RESIDENT_THREADS = 2048
_PARTITIONS = 4  # each holds a quarter of the registers, and whole warps
_STEP = 8


class RegisterPool:
    """All counts are registers of one lane."""

    def __init__(self, at_launch: int) -> None:
        self.at_launch = at_launch
        self.free = 0
        self._held: dict[int, int] = {}

    def held(self, warp: int) -> int:
        return self._held.get(warp, self.at_launch)

    def problem(self, warp: int, count: int, *, grows: bool) -> str:
        """Why the manual leaves this move undefined, or nothing."""
        if count % _STEP or not 24 <= count <= _MAX_REGISTERS:
            return f"a warp holds a multiple of {_STEP} registers from 24 to {_MAX_REGISTERS}, not {count}"
        if count != self.held(warp) and grows != (count > self.held(warp)):
            verb = "grow" if grows else "shrink"
            return f"a warp that holds {self.held(warp)} registers cannot {verb} to {count}"
        return ""

    def move(self, warp: int, count: int, *, grows: bool) -> bool:
        """False if the warp must wait for another to shrink."""
        more = (max if grows else min)(count - self.held(warp), 0)
        if more > self.free:
            return False
        self.free -= more
        self._held[warp] = self.held(warp) + more
        return True


def registers_at_launch(directives: Mapping[str, tuple[int, ...]], largest_move: int) -> int:
    """What each thread starts with, or 0 where ptxas cannot tell and so drops setmaxnreg.

    These are the counts that ptxas 13.0 reports. Where the directives allow every register, it takes the
    largest count that the kernel moves to.
    """
    limits = [*directives.get("maxnreg", ())[:1]]
    threads = prod(directives.get("maxntid") or directives.get("reqntid") or (0,))
    ctas = directives.get("minnctapersm", (0,))[0]
    if 0 < threads * ctas <= _MAX_RESIDENT_THREADS:
        warps = -(-threads // WARP) * ctas
        limits.append(REGISTER_FILE // _PARTITIONS // (-(-warps // _PARTITIONS) * WARP) // _STEP * _STEP)
    if not limits:
        return 0
    allowed = -(-min(limits) // _STEP) * _STEP
    return allowed if allowed < _MAX_REGISTERS else largest_move
