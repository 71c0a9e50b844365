"""The rewrites that a plan for forcing a race is made of."""

from dataclasses import dataclass
from typing import Literal

ALL = 0xFFFFFFFF
Verb = Literal["delay", "defer", "warm", "crowd-shared", "crowd-global"]


@dataclass(frozen=True)
class Threads:
    """Bit masks of warps and lanes, in the CTAs whose number leaves `cta` when divided by `cta_period`."""

    warps: int = ALL
    lanes: int = ALL
    cta: int = 0
    cta_period: int = 1


@dataclass(frozen=True)
class Action:
    """One rewrite, at the instruction with this opcode on this PTX line.

    delay: `threads` sleep for `amount` nanoseconds before it.
    defer: it takes effect as late as the PTX rules allow, and `threads` sleep before that.
    warm: its address is read early, so that a cache holds the old value.
    crowd-*: `threads` queue `amount` slow accesses to scratch memory ahead of it.
    """

    verb: Verb
    ptx_line: int
    opcode: str
    threads: Threads
    amount: int


Plan = tuple[Action, ...]
