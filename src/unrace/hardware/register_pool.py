"""The registers that the warps of a CTA trade with setmaxnreg (PTX ISA 9.7.19.5).

The pool starts empty. A decrease fills it, and an increase blocks until it holds enough.
"""

from collections.abc import Mapping

from unrace.model.targets import REGISTER_FILE


class RegisterPool:
    """All counts are registers of one lane."""

    def __init__(self, at_launch: int) -> None:
        self.at_launch = at_launch
        self.free = 0
        self._held: dict[int, int] = {}

    def held(self, warp: int) -> int:
        return self._held.get(warp, self.at_launch)

    def move(self, warp: int, count: int, *, grows: bool) -> bool:
        """False if the warp must wait for another to shrink."""
        more = (max if grows else min)(count - self.held(warp), 0)
        if more > self.free:
            return False
        self.free -= more
        self._held[warp] = self.held(warp) + more
        return True


def registers_at_launch(directives: Mapping[str, tuple[int, ...]], threads: int) -> int:
    """What each thread starts with, or 0 where ptxas cannot tell and so drops setmaxnreg."""
    limit, resident = (directives.get(name, (0,))[0] for name in ("maxnreg", "minnctapersm"))
    bound = directives.get("maxntid") or directives.get("reqntid")
    if not limit and not bound:
        return 0
    threads = max(threads, bound[0] if bound else 0)
    fair_share = REGISTER_FILE // (-(-threads // 128) * 128 * (resident or 1)) // 8 * 8
    return -(-min(limit or fair_share, 256) // 8) * 8
