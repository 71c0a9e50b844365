"""How each synchronising event moves knowledge, and the checks that rounds pair up in every schedule.

Rule: an arrival synchronises with the waits on its round, transitively (PTX ISA 8.9.4 and 8.9.5).
A wait names only a parity (9.7.13.15), so one trace stands for all schedules only if every arrival and wait
is ordered into its round.
"""

from collections import defaultdict
from functools import cache, reduce
from itertools import pairwise
from math import inf
from operator import or_
from typing import NamedTuple

from unrace.model.threads import WARP, WARPGROUP, lowest
from unrace.ordering.atoms import Team
from unrace.ordering.events import (
    Channel,
    Commit,
    Done,
    Drain,
    Event,
    FlagRead,
    FlagWrite,
    Flip,
    GridWait,
    Meet,
    MemoryFence,
    NeedsGridWait,
    NeedsPeer,
    Observe,
    ProxyFence,
    Publishes,
    Reach,
    Role,
    Signal,
    Space,
)
from unrace.ordering.faults import Relaxation, Rule
from unrace.ordering.flags import Flags
from unrace.ordering.knowledge import Knowledge
from unrace.ordering.layout import FENCED, ISSUED
from unrace.ordering.races import RaceCheck, Reporter

_GENERIC = (Done.AT_ONCE, Done.COPY_GROUP)


class NeedsInference(Exception):
    """Some threads may know that a phase has ended without having heard so. That is costly to work out."""


class Reading(NamedTuple):
    """How a trace is read. Scopes on mbarriers are ignored unless asked for, as CUTLASS needs."""

    infers: bool = False
    relaxation: Relaxation | None = None
    heeds_mbarrier_scopes: bool = False
    most_faults: float = inf


class Synchroniser:
    def __init__(
        self, knowledge: Knowledge, races: RaceCheck, events: list[Event], report: Reporter, reading: Reading
    ) -> None:
        self.infers = reading.infers
        self.knowledge, self.races, self.report = knowledge, races, report
        self.layout = layout = knowledge.layout
        self.held = knowledge.held
        self.team = layout.atoms.team
        self.own = cache(lambda team: reduce(or_, (layout.mine[atom] for atom in team), 0))
        self.units = cache(layout.atoms.grouped)
        self.queue = cache(lambda queues: layout.select(done=queues))
        self.fenceable = cache(
            lambda spaces: layout.select(space=spaces, async_proxy=(False,), done=_GENERIC)
        )
        self.sites_of = cache(
            lambda origin: sum(s.bits for a, s in layout.sites.items() if a.origin is origin)
        )
        self.reads = layout.select(writes=(False,), done=(Done.AT_ONCE,)) | layout.control
        # One thread of a warpgroup may release a stage for all: they had loaded from it before their MMA ran.
        self.loads = layout.select(done=(Done.MMA_GROUP,)) and self.reads & ~layout.control
        self.loads_before_mma = cache(
            lambda group: [knowledge.slot(("loads", group, age)) for age in range(layout.queue_depth - 1)]
        )
        self.finished_loads = cache(
            lambda atom: knowledge.slot(
                ("finished loads", layout.atoms.ctas[atom], lowest(layout.atoms.masks[atom]) // WARPGROUP)
            )
        )
        # Tensor memory has no caches to flush, so finished work on it needs no release.
        tensor_work = layout.select(space=(Space.TENSOR,)) | layout.select(role=(Role.ALLOCATION,))
        self.needs_no_release = layout.control | tensor_work | layout.select(done=(Done.PIPE, Done.MMA_GROUP))
        self.flags = Flags(knowledge, events, self.needs_no_release, reading.relaxation)
        writes = layout.select(writes=(True,), done=(*_GENERIC, Done.BULK_WRITE), role=(Role.DATA,))
        self.scoped = layout.in_all_planes(writes) if reading.heeds_mbarrier_scopes else 0
        self.any_relaxed = any(
            (isinstance(event, Signal) and event.publishes == Publishes.FENCED)
            or (isinstance(event, Observe) and not event.acquires)
            or isinstance(event, FlagRead | FlagWrite)
            for event in events
        )
        self.waits: dict[Channel, int] = defaultdict(int)
        self.openers: dict[Channel, int] = defaultdict(int)
        for event in events:
            if isinstance(event, Observe) and event.use:
                self.waits[event.channel] |= self.layout.finished(event.use)
            elif isinstance(event, Signal) and event.holds_open:
                self.openers[event.channel] |= self.layout.finished(event.use)

    def meet(self, event: Meet) -> None:
        knowledge = self.knowledge
        knowledge.settle()
        team, passed = self.team(event.cta, event.mask), -1 if event.orders_writes else self.reads
        for warp in self.units(team, event.width):
            if len(warp) > 1:
                acquired = ~self.own(warp) if event.shares_acquired else 0
                knowledge.teach(warp, knowledge.joined(warp) & (passed | acquired), 0)
                if self.flags.relays and (event.orders_writes or event.shares_acquired):
                    self.flags.relay_from(warp, warp)
                    self.flags.relay_to(warp, warp)
        knowledge.private &= ~(self.own(team) & passed)

    def commit(self, event: Commit) -> None:
        self.knowledge.settle()
        held, moving = self.held, 0
        theirs = self.queue(event.queues) & self.own(self.team(event.cta, event.mask))
        for slot in self.knowledge.ages:
            leaving = held[slot] & theirs
            held[slot] ^= leaving ^ moving
            moving = leaving
        held[self.knowledge.ages[-1]] |= moving
        if Done.MMA_GROUP in event.queues and self.loads:
            for group in self.units(self.team(event.cta, event.mask), WARPGROUP):
                slots = self.loads_before_mma(group)
                for older, newer in pairwise(reversed(slots)):
                    held[older] = held[newer]
                held[slots[0]] = self.knowledge.joined(group) & self.loads & self.own(group)

    def drain(self, event: Drain) -> None:
        knowledge, held = self.knowledge, self.held
        knowledge.settle()
        team = self.team(event.cta, event.mask)
        finished = reduce(or_, (held[slot] for slot in knowledge.ages[event.keep + 1 :]))
        finished &= self.queue(event.queues) & (self.layout.maybe if event.maybe else -1)
        if event.only is not None:
            finished &= self.sites_of(event.only)
        if Done.MMA_GROUP in event.queues:
            # An MMA runs once all four warps have issued it, and finishes for all of them.
            for group in self.units(team, WARPGROUP):
                progress = knowledge.joined(group) & self.layout.control
                knowledge.teach(group, finished & self.own(group) | progress, 0)
                if self.loads:
                    held[self.finished_loads(group[0])] |= held[
                        self.loads_before_mma(group)[max(event.keep, 0)]
                    ]
            return
        for atom in team:
            news = finished & self.layout.mine[atom] & ~held[atom]
            held[atom] |= news
            knowledge.private |= news

    def proxy_fence(self, event: ProxyFence) -> None:
        if not self.layout.has_planes:
            return
        self.knowledge.settle()
        covered = self.fenceable(event.spaces) & (self.layout.maybe if event.maybe else -1)
        if event.acquires:
            covered = (covered & self.layout.nearby(event.acquires)) << FENCED
        for atom in self.team(event.cta, event.mask):
            self.held[atom] |= (self.held[atom] & covered) << FENCED

    def memory_fence(self, event: MemoryFence) -> None:
        if self.any_relaxed:
            self.flags.fence(event)

    def write_flag(self, event: FlagWrite) -> None:
        published = self.flags.write(event)
        if event.channel.owner < 0 and event.reach > Reach.CTA:
            self._check_stores_landed(event, published)

    def read_flag(self, event: FlagRead) -> None:
        self.flags.read(event, self.own(self.team(event.cta, event.mask)))

    def signal(self, event: Signal) -> None:
        knowledge, held, channel = self.knowledge, self.held, event.channel
        team = self.team(event.cta, event.mask)
        if event.use and self.infers:
            self._note_contribution(event)
        elif event.use:
            self.races.run(event.use)
        knowledge.settle()
        self._join_parts(event.channel, team)
        if event.follows_round and (late := self._lacking(team, self.layout.round_tokens[channel])):
            self._report_round(Rule.MAY_JOIN_EARLIER_ROUND, event, late)
        bits = self._published(event, team) | self.layout.finished(event.twin)
        if self.scoped and channel.family == "mbarrier" and event.reach > Reach.CTA:
            held[knowledge.slot(("from peers", channel))] |= 0 if event.is_narrow else bits & self.scoped
            bits &= ~self.scoped
        held[knowledge.slot(("open", channel))] |= bits
        if self.flags.relays and event.publishes == Publishes.EVERYTHING:
            self.flags.relay_from(team, channel)
        if channel in self.openers and event.arrives:
            held[knowledge.slot(("arrived", channel))] |= bits
        elif channel in self.openers and event.lands:
            landed = knowledge.slot(("landed", channel))
            # What every delivery knows. One token that is never forgotten tells that there has been one.
            held[landed] = (held[landed] or -1) & bits | self.layout.grid_waited

    def flip(self, event: Flip) -> None:
        knowledge, held, channel = self.knowledge, self.held, event.channel
        knowledge.settle()
        opened, closed = knowledge.slot(("open", channel)), knowledge.slot(("closed", channel))
        self._require(self.waits.get(channel, 0), held[opened], Rule.WAIT_MAY_BE_LAPPED, event)
        if channel in self.openers:
            landed = knowledge.slot(("landed", channel))
            arrived = held[knowledge.slot(("arrived", channel))] | (held[landed] if event.needed_bytes else 0)
            held[landed] = 0
            self._require(self.openers[channel], arrived, Rule.ROUND_MAY_END_EARLY, event)
        token = self.layout.round_tokens.get(channel, 0)
        if token:
            held.age(token)  # Whoever knew of the latest round now knows of the one before.
        held[closed] = held[opened] | token
        if channel.family != "mbarrier":
            held[opened] = 0
        elif token and self.infers:
            members, last = knowledge.slot(("members", channel)), knowledge.slot(("last members", channel))
            held[members], held[last] = 0, held[members]
            held[knowledge.slot(("parts", channel))] = 0
        if event.unaided:
            knowledge.teach(self.team(event.cta, event.mask), token, 0)

    def observe(self, event: Observe) -> None:
        knowledge, held, channel = self.knowledge, self.held, event.channel
        if event.use:
            self.races.run(event.use)
        knowledge.settle()
        team = self.team(event.cta, event.mask)
        self._join_parts(channel, team)
        if event.follows_round and (early := self._lacking(team, self.layout.round_tokens[channel] * 0b11)):
            self._report_round(Rule.MAY_SEE_EARLIER_ROUND, event, early)
        bits = held[knowledge.slot(("closed", channel))]
        if self.scoped and not event.is_narrow:
            bits |= held[knowledge.slot(("from peers", channel))]
        if self.flags.relays and event.acquires:
            self.flags.relay_to(team, channel)
        if not event.acquires:
            self.flags.defer(team, Reach.CTA if channel.owner == event.cta else Reach.CLUSTER, bits)
            bits &= self.needs_no_release
        knowledge.teach(team, bits, self.own(team))
        if event.use:
            # The lanes of a warp that wait together pass together.
            passed = self.layout.finished(event.use)
            for warp in self.units(team, WARP):
                knowledge.teach(warp, passed & self.own(warp), passed)

    def needs_peer(self, event: NeedsPeer) -> None:
        if early := self._lacking(self.team(event.cta, event.mask), self.layout.started.get(event.peer, 0)):
            self.report(Rule.PEER_NOT_STARTED, None, event, 0, early, False)

    def grid_wait(self, event: GridWait) -> None:
        self.knowledge.settle()
        self.knowledge.teach(self.team(event.cta, event.mask), self.layout.grid_waited, 0)

    def needs_grid_wait(self, event: NeedsGridWait) -> None:
        if early := self._lacking(self.team(event.cta, event.mask), self.layout.grid_waited):
            self.report(Rule.BEFORE_GRID_WAIT, None, event, 0, early, False)

    def _report_round(self, rule: Rule, event: Signal | Observe, threads: int) -> None:
        if not self.infers and event.channel.family == "mbarrier":
            raise NeedsInference
        self.report(rule, None, event, 0, threads, False)

    def _note_contribution(self, event: Signal) -> None:
        """Whoever knows of every contribution to a phase knows that it has ended, without waiting for it."""
        knowledge, held, token = self.knowledge, self.held, self.layout.round_tokens.get(event.channel)
        assert event.use
        knowledge.settle()
        last = knowledge.slot(("last members", event.channel)) if token else 0
        if token and held[last]:
            members, held[last] = held[last] & ~self.layout.tokens, 0
            if members:
                held.infer(members, token)
                self._name_parts(event.channel, members)
        self.races.run(event.use)
        knowledge.settle()
        if token:
            held[knowledge.slot(("members", event.channel))] |= self.layout.finished(event.twin or event.use)

    def _name_parts(self, channel: Channel, members: int) -> None:
        """The sites are about to run again, and some thread may yet piece the phase together."""
        tokens, needed = self.layout.part_tokens.get(channel, {}), 0
        for cta, token in tokens.items():
            self.held.revoke(token)
            if part := members & self.layout.made_within[Reach.CTA, cta]:
                self.held.infer(part, token)
                needed |= token
        self.held[self.knowledge.slot(("parts", channel))] = needed

    def _join_parts(self, channel: Channel, team: Team) -> None:
        if self.infers and (needed := self.held[self.knowledge.slot(("parts", channel))]):
            for atom in team:
                if self.held[atom] & needed == needed:
                    self.held[atom] |= self.layout.round_tokens[channel]

    def _published(self, event: Signal, team: Team) -> int:
        layout, knowledge = self.layout, self.knowledge
        known, publishes = knowledge.joined(team), event.publishes
        if publishes == Publishes.EVERYTHING:
            if self.loads and event.channel.family == "mbarrier":
                return reduce(or_, (self.held[slot] for slot in set(map(self.finished_loads, team))), known)
            return known
        if publishes == Publishes.FENCED:
            return self.flags.released(team, event.reach) | known & self.needs_no_release
        issued = knowledge.live & self.own(team)
        if publishes == Publishes.PIPE:
            return known | issued & self.queue((Done.PIPE,))
        bits = known & layout.control | self.layout.finished(event.use)
        if publishes == Publishes.COPIES:
            copies = issued & self.queue((Done.COPY_GROUP,))
            return bits | copies | known & self._overwritten_by(copies)
        for access in event.carried:
            bits |= self.layout.finished(access) | known & layout.nearby(access)
        return bits

    def _overwritten_by(self, bits: int) -> int:
        """A finished write also stands for what its thread had ordered before it in the same bytes."""
        nearby = 0
        while bits:
            site = self.layout.site_at(bits.bit_length() - 1)
            bits &= ~site.bits
            nearby |= self.layout.nearby(site.access)
        return nearby

    def _check_stores_landed(self, event: FlagWrite, published: int) -> None:
        stores = self.queue((Done.BULK_WRITE,))
        issued, finished = published >> ISSUED & stores, published & stores
        if issued and not finished:
            store = self.layout.site_at(issued.bit_length() - 1).access
            self.report(Rule.RELEASED_EARLY, store, event, store.mask, event.mask, False)

    def _require(self, bits: int, known: int, rule: Rule, event: Flip) -> None:
        missing = bits & self.knowledge.live & ~known
        while missing:
            site = self.layout.site_at(missing.bit_length() - 1)
            masks = self.layout.atoms.masks
            threads = sum(masks[atom] for atom in site.team if missing >> site.bit(atom) & 1)
            missing &= ~site.bits
            self.report(rule, site.access, event, threads & site.access.mask, event.mask, False)

    def _lacking(self, team: Team, tokens: int) -> int:
        """The threads that hold none of the tokens. Lanes at one instruction have got equally far."""
        warps = (
            warp for warp in self.units(team, WARP) if not any(self.held[atom] & tokens for atom in warp)
        )
        return sum(self.layout.atoms.masks[atom] for warp in warps for atom in warp)
