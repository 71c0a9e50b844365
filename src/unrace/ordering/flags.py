"""Synchronisation through memory: release and acquire patterns, their scopes, and fences.

Rule: a release pattern synchronises with an acquire pattern that observes its write, directly or through a
chain of atomics, if each lies within the other's scope (PTX ISA 8.8, 8.9.2 and 8.9.4). A release pattern is a
releasing write, or a strong write after a fence or after a release to the same flag. An acquire pattern is an
acquiring read, or a strong read before a fence or before an acquire of the same flag.

Sequentially consistent fences are ordered among themselves (8.9.3), so a barrier may stand between such a
fence and the flag: one thread can signal for all that fenced, and all can fence after one has read.

Misses: a flag holds the latest write in the trace. Which writes a read can see is the caller's to explore.
"""

from collections import defaultdict
from functools import partial, reduce
from operator import or_

from unrace.model.threads import lowest
from unrace.ordering.atoms import Team
from unrace.ordering.events import (
    Channel,
    Event,
    FlagRead,
    FlagWrite,
    MemoryFence,
    Reach,
    Role,
    Space,
    Strength,
)
from unrace.ordering.faults import Relaxation
from unrace.ordering.knowledge import Knowledge
from unrace.ordering.layout import Facts


class Flags:
    """Each atom has what its fences have `released` and what its relaxed reads leave `pending`, by reach.

    `needs_no_release` holds what even a relaxed operation hands on.
    """

    def __init__(
        self,
        knowledge: Knowledge,
        events: list[Event],
        needs_no_release: Facts,
        relaxation: Relaxation | None,
    ) -> None:
        self.knowledge, self.held, self.slot = knowledge, knowledge.held, knowledge.slot
        self.layout = layout = knowledge.layout
        self.needs_no_release, self.relaxation = needs_no_release, relaxation
        flags = [event for event in events if isinstance(event, FlagRead | FlagWrite)]
        fences = [event for event in events if isinstance(event, MemoryFence)]
        self.reaches = sorted({self._reach(event) for event in (*flags, *fences)})
        self.relays = bool(flags) and any(fence.sequential for fence in fences)
        self._inits = layout.select(role=(Role.BARRIER_SETUP,))
        self._shared = layout.in_all_planes(layout.select(space=(Space.SHARED,))) | layout.control
        select = partial(layout.select, space=(Space.GLOBAL,), writes=(True,))
        self._writes, self._stores = select(), select(strength=(Strength.WEAK,)) | select(reach=(Reach.CTA,))
        self._ctas = list(layout.started)  # by the bit that says that each has started
        self._slots_of: dict[Channel, set[int]] = defaultdict(set)

    def fence(self, event: MemoryFence) -> None:
        held, slot = self.held, self.slot
        covered = self._inits if event.inits_only else self._shared if event.shared_only else -1
        covered &= ~self._stores if event.leaves_stores else -1
        reaches = [reach for reach in Reach if reach <= self._reach(event)]
        kinds = ("own", "relayed") if event.sequential and self.relays else ("own",)
        self.knowledge.settle()
        for atom in self.layout.atoms.team(event.cta, event.mask):
            if event.acquires:
                pending = (held[slot(("pending", kind, atom, reach))] for kind in kinds for reach in reaches)
                held[atom] |= reduce(or_, pending) & covered
            released = held[atom] & covered & ~self._left_to_others(event, atom)
            for kind in kinds if event.releases else ():
                for reach in reaches:
                    held[slot(("released", kind, atom, reach))] |= released

    def _left_to_others(self, event: MemoryFence, atom: int) -> Facts:
        if not (width := event.own_stores_within):
            return 0
        layout = self.layout
        others = ~((1 << width) - 1 << lowest(layout.atoms.masks[atom]) // width * width)
        return self._writes & reduce(
            or_, (layout.mine[each] for each in layout.atoms.team(event.cta, others)), 0
        )

    def released(self, team: Team, reach: Reach) -> Facts:
        """What a relaxed write by these threads hands on, that far."""
        kinds = ("own", "relayed") if self.relays else ("own",)
        slots = (self.slot(("released", kind, atom, reach)) for kind in kinds for atom in team)
        return reduce(or_, (self.held[slot] for slot in slots), 0)

    def defer(self, team: Team, reach: Reach, facts: Facts) -> None:
        """A relaxed read has seen these, and a fence that reaches as far will acquire them."""
        for atom in team:
            self.held[self.slot(("pending", "own", atom, reach))] |= facts

    def write(self, event: FlagWrite) -> Facts:
        """Gives all that it hands on."""
        held, channel, team = self.held, event.channel, self.layout.atoms.team(event.cta, event.mask)
        self.knowledge.settle()
        known, published = self.knowledge.joined(team), 0
        for slot in self._slots_of[channel] if self._ends_the_chain(event) else ():
            held[slot] = 0
        for reach in (reach for reach in self.reaches if reach <= self._reach(event)):
            facts = self.released(team, reach)
            for atom in team:
                earlier = self.slot(("released to", channel, atom, reach))
                held[earlier] |= held[atom] if event.releases else 0
                facts |= held[earlier]
            self._publish(channel, (reach, self.layout.domain(event.cta, reach)), facts)
            published |= facts
        # Whoever reads the flag is after this write to it, acquire or not (observation order).
        writes = reduce(or_, map(self.layout.finished, event.accesses), 0)
        self._publish(channel, None, known & (self.needs_no_release | writes))
        return published

    def read(self, event: FlagRead, own: Facts) -> None:
        held, channel, team = self.held, event.channel, self.layout.atoms.team(event.cta, event.mask)
        self.knowledge.settle()
        learnt = held[self.slot(("published", channel, None))] if event.observes else 0
        acquires = event.acquires or self.relaxation is Relaxation.ACQUIRE
        for reach in (reach for reach in self.reaches if reach <= self._reach(event)):
            place = "published", channel, (reach, self.layout.domain(event.cta, reach))
            facts = held[self.slot(place)] if event.observes else 0
            self.defer(team, reach, facts)
            for atom in team:
                seen = self.slot(("pending from", channel, atom, reach))
                held[seen] |= facts
                if acquires:
                    held[atom] |= held[seen]
            learnt |= facts if acquires else 0
        self.knowledge.teach(team, learnt, own)

    def relay_from(self, team: Team, through: object) -> None:
        """These threads arrive at a barrier."""
        held, slot = self.held, self.slot
        for reach in self.reaches:
            for atom in team:
                held[slot(("released", through, reach))] |= held[slot(("released", "relayed", atom, reach))]
                for kind in ("own", "relayed"):
                    held[slot(("pending", through, reach))] |= held[slot(("pending", kind, atom, reach))]

    def relay_to(self, team: Team, through: object) -> None:
        """These threads pass it."""
        held, slot = self.held, self.slot
        for what in ("released", "pending"):
            for reach in self.reaches:
                if facts := held[slot((what, through, reach))]:
                    for atom in team:
                        held[slot((what, "relayed", atom, reach))] |= facts

    def _ends_the_chain(self, event: FlagWrite) -> bool:
        """A store does. So does an atomic unless it and the write before are in each other's scope."""
        if self.reaches[0] == Reach.GPU:
            return event.replaces
        held, layout, is_apart = self.held, self.layout, False
        for reach in self.reaches:
            slot, common = self.slot(("last writer", event.channel, reach)), min(reach, self._reach(event))
            if held[slot]:
                writer = self._ctas[held[slot].bit_length() - 1]
                is_apart = layout.domain(writer, common) != layout.domain(event.cta, common)
            held[slot] = layout.started[event.cta] if reach == self._reach(event) else 0
        return event.replaces or is_apart

    def _publish(self, channel: Channel, audience: tuple[Reach, int] | None, facts: Facts) -> None:
        slot = self.slot(("published", channel, audience))
        self.held[slot] |= facts
        self._slots_of[channel].add(slot)

    def _reach(self, event: FlagRead | FlagWrite | MemoryFence) -> Reach:
        return Reach.GPU if self.relaxation is Relaxation.SCOPE else event.reach
