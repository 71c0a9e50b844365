"""A small kernel as a list of statements, each run by some of the threads, and its PTX."""

import re
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

BUFFERS = ("flags", "data", "input", "output", "sums")
BUFFER_BYTES = 4096

_START = """.version 8.8
.target sm_90a
.address_size 64
.shared .align 128 .b8 smem[2048];
.visible .entry generated({parameters})
{{
.reg .pred %p, %q, %won, %who<{teams}>;
.reg .b32 %t, %cta, %warp, %lane, %me, %trip, %round, %parity, %sum, %v, %x, %seen, %tries;
.reg .b32 %smem, %rank<2>, %index, %near;
.reg .b64 %far, {pointers};
mov.u32 %t, %tid.x; and.b32 %lane, %t, 31; setp.ge.u32 %p, %lane, {lanes}; @%p ret;
mov.u32 %cta, %ctaid.x; shr.u32 %warp, %t, 5; mad.lo.u32 %me, %cta, 128, %t; mov.u32 %smem, smem;
mov.u32 %sum, 0; mov.u32 %trip, 0; mov.u32 %round, 1; mov.u32 %parity, 0; setp.ne.u32 %won, %t, %t;
{loads}"""
_RANKS = "mapa.shared::cluster.u32 %rank0, %smem, 0; mapa.shared::cluster.u32 %rank1, %smem, 1;"
_NEXT_TRIP = """add.u32 %trip, %trip, 1; add.u32 %round, %trip, 1; and.b32 %parity, %trip, 1;
setp.lt.u32 %p, %trip, {trips}; @%p bra TRIP;"""
# Every value that was loaded reaches the output, so that no read is idle.
_END = "mad.wide.u32 %far, %me, 4, %sums; st.global.u32 [%far], %sum; ret;\n}\n"


class Who(NamedTuple):
    """The threads with these numbers. None stands for any."""

    cta: int | None = None
    warp: int | None = None
    lane: int | None = None

    def leader(self):
        return self._replace(lane=self.lane or 0)


EVERYONE = Who()


class Statement(NamedTuple):
    """`AGAIN` and `DONE` in its text are labels of its own. No mutation changes one that is `fixed`."""

    who: Who
    text: str
    fixed: bool = False


@dataclass(frozen=True)
class Kernel:
    """All lanes from `lanes` on exit at once. `body` runs `trips` times.

    Its `style` says how threads are chosen: by `guards`, by `branches`, or with a copy of the body for each
    warp, its `roles`.
    """

    ctas: int = 1
    cluster: int = 1
    warps: int = 1
    lanes: int = 1
    trips: int = 1
    style: str = "guards"
    setup: tuple = ()
    body: tuple = ()
    ending: tuple = ()

    @property
    def threads(self):
        return 32 * self.warps

    @property
    def ptx(self):
        statements = (*self.setup, *self.body, *self.ending)
        teams = list(dict.fromkeys(each.who for each in statements if each.who != EVERYONE))
        start = _START.format(
            parameters=", ".join(f".param .u64 {name}" for name in BUFFERS),
            pointers=", ".join(f"%{name}" for name in BUFFERS),
            loads=" ".join(f"ld.param.u64 %{name}, [{name}];" for name in BUFFERS),
            teams=len(teams) + 1,
            lanes=self.lanes,
        )
        lines = [start, *[_RANKS] * (self.cluster > 1), *map(_membership, range(len(teams)), teams)]
        lines += self._lines(self.setup, teams, "setup")
        if self.style == "roles":
            for warp in range(self.warps):
                own = [each for each in self.body if each.who.warp in (None, warp)]
                lines += [f"setp.ne.u32 %p, %warp, {warp}; @%p bra ROLE{warp + 1};"]
                lines += [*self._loop(own, teams, f"role{warp}"), "bra JOIN;", f"ROLE{warp + 1}:"]
            lines += ["JOIN:"]
        else:
            lines += self._loop(self.body, teams, "body")
        return "\n".join([*lines, *self._lines(self.ending, teams, "ending"), _END])

    def _loop(self, statements, teams, name):
        lines = self._lines(statements, teams, name)
        if self.trips == 1:
            return lines
        return [f"{name}_trip:", *lines, _NEXT_TRIP.format(trips=self.trips).replace("TRIP", f"{name}_trip")]

    def _lines(self, statements, teams, name):
        lines = []
        for who, run in groupby(enumerate(statements), lambda pair: pair[1].who):
            texts = [re.sub(r"\b(AGAIN|DONE)\b", rf"{name}{number}_\1", each.text) for number, each in run]
            if who == EVERYONE:
                lines += texts
            elif self.style == "guards" and not any("@" in text for text in texts):
                lines += [re.sub(r"\s*([^;]+;)", rf"@%who{teams.index(who)} \1 ", text) for text in texts]
            else:
                label = f"{name}_skip{len(lines)}"
                lines += [f"@!%who{teams.index(who)} bra {label};", *texts, f"{label}:"]
        return lines


def _membership(number, who):
    tests = [(name, value) for name, value in who._asdict().items() if value is not None]
    first, *others = (f"%{name}, {value};" for name, value in tests)
    team = f"%who{number}"
    more = (f" setp.eq.u32 %p, {test} and.pred {team}, {team}, %p;" for test in others)
    return f"setp.eq.u32 {team}, {first}" + "".join(more)
