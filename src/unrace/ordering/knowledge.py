"""Who knows what, at one point of a trace.

Nothing here counts iterations, so a loop that has settled returns to exactly the same state.
"""

from collections.abc import Hashable

from unrace.ordering.atoms import Team
from unrace.ordering.holdings import Holdings
from unrace.ordering.layout import Facts, Layout

Snapshot = tuple[int, ...]


class Knowledge:
    """`held` starts with one entry for each atom; queues, channels and fences add theirs through `slot`.

    `live` holds the sites that have run. `private` holds what only the thread that did it knows, not its
    whole atom. `fresh` holds the sites that ran since the last `settle`, for which `held` is out of date.
    `overwritten` holds the barrier set-ups whose bytes were since used for data.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.held = Holdings(layout.started[cta] for cta in layout.atoms.ctas)
        self.live = layout.tokens
        self.private = 0
        self.fresh = 0
        self.overwritten = 0
        self._slots: dict[Hashable, int] = {}
        self._fresh_teams: set[Team] = set()
        self._unordered: dict[Team, int] = {}
        # ages[0] holds the uncommitted accesses, ages[n] the nth newest group, the last all older ones.
        self.ages = [self.slot(("age", age)) for age in range(layout.queue_depth + 1)]

    def slot(self, name: Hashable) -> int:
        if name not in self._slots:
            self._slots[name] = len(self.held)
            self.held.append()
        return self._slots[name]

    def unordered(self, team: Team) -> Facts:
        """The bits that some thread of the team may not know."""
        bits = self._unordered.get(team)
        if bits is None:
            common, own = -1, 0
            for atom in team:
                common &= self.held[atom]
                own |= self.layout.mine[atom]
            bits = self._unordered[team] = self.live & ~common | self.private & own
        return bits | self.fresh

    def known_to(self, atom: int) -> Facts:
        return self.held[atom] & ~self.fresh | self.fresh & self.layout.mine[atom] & self.layout.instant

    def ran(self, bits: Facts, team: Team) -> None:
        self.fresh |= bits
        self._fresh_teams.add(team)

    def settle(self) -> None:
        """Bring `held` up to date. Must precede any other change to it."""
        self._unordered.clear()
        fresh = self.fresh
        if not fresh:
            return
        if stale := fresh & self.live:
            self.held.forget(stale)
        held, mine, finished = self.held, self.layout.mine, fresh & self.layout.instant
        for team in self._fresh_teams if finished else ():
            for atom in team:
                held[atom] |= finished & mine[atom]
        if fresh != finished:
            held[self.ages[0]] |= fresh ^ finished
        self.private = self.private & ~fresh | finished
        self.live |= fresh
        self.fresh = 0
        self._fresh_teams.clear()

    def joined(self, team: Team) -> Facts:
        bits = 0
        for atom in team:
            bits |= self.held[atom]
        return bits

    def teach(self, team: Team, bits: Facts, own: Facts) -> None:
        """Every thread of the team learns `bits`. `own` holds the bits of the team's own accesses."""
        for atom in team:
            self.held[atom] |= bits
        self.private &= ~(bits & own)

    def snapshot(self) -> Snapshot:
        self.settle()
        return (self.live, self.private, self.overwritten, *self.held.all())

    def restore(self, snapshot: Snapshot) -> None:
        self.settle()
        self.live, self.private, self.overwritten, *held = snapshot
        self.held.reset(held + [0] * (len(self.held) - len(held)))
