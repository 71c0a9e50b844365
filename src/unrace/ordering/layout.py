"""Gives every fact that a thread can know a bit, so that knowledge is an integer and joining is `|`.

A site is a distinct access. Each of its atoms has one bit in each of up to three planes. Earlier executions
of a site need none: they finish first. Channels have tokens that say which of their rounds are known to have
ended.

Rule: two accesses conflict if one writes and they are not both strong (PTX ISA 8.7). After an ordinary
access, one in the async proxy also needs a proxy fence (8.9.5).
Misses: strong accesses of different sizes to one word are taken for atomic.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from operator import or_

from unrace.model.threads import WARP, warps_of
from unrace.ordering.atoms import Atoms, Team
from unrace.ordering.events import (
    Access,
    Channel,
    Done,
    Drain,
    Event,
    Kind,
    Observe,
    Reach,
    Role,
    Signal,
    Space,
    Strength,
)
from unrace.ordering.faults import TooLarge

# Each site holds a few integers as wide as the whole layout; this keeps them within about a gigabyte.
MAX_SITES_TIMES_BITS = 4_000_000_000
Facts = int  # a set of this layout's bits
# The planes, each as the distance of its bit from the first.
FINISHED = 0  # the site's latest execution has finished
FENCED = 1  # in the generic proxy: and a proxy fence followed
ISSUED = 1  # in an ordered pipe, or for a bulk store: it has been issued
MAP_ACQUIRED = 2  # for a write to a tensor map: and the acquiring fence followed the releasing one
_MANY_SITES, _COARSE_BYTES = 4096, 128
_ISSUE_MATTERS = (Done.PIPE, Done.BULK_WRITE)
_STRONG = (Strength.STRONG, Strength.FLOAT_SUM)


@dataclass(eq=False, slots=True)
class Site:
    """`conflicts` holds the bits that must be known before it runs. It shrinks as pairs are settled."""

    access: Access
    team: Team
    first_bit: int
    stride: int
    conflicts: Facts = 0
    has_run: bool = False

    @property
    def bits(self) -> Facts:
        """Not kept: for every site to hold an integer this wide would take memory in their number squared."""
        return (1 << self.stride * len(self.team)) - 1 << self.first_bit

    def plane(self, index: int) -> int:
        """One bit for each atom, counted from `first_bit`."""
        return (((1 << self.stride * len(self.team)) - 1) // ((1 << self.stride) - 1)) << index

    def bit(self, atom: int, plane: int = FINISHED) -> int:
        return self.first_bit + self.team.index(atom) * self.stride + plane


class Layout:
    def __init__(self, events: list[Event], cluster_size: int = 1, *, ignores_scopes: bool = False) -> None:
        self.cluster_size, self._ignores_scopes = cluster_size, ignores_scopes
        uses = [event.use for event in events if isinstance(event, Signal | Observe) and event.use]
        uses += [event.twin for event in events if isinstance(event, Signal) and event.twin]
        self.atoms = Atoms(events)
        self.started = {cta: 1 << index for index, cta in enumerate(self.atoms.in_cta)}
        self.grid_waited = 1 << len(self.started)
        self.round_tokens: dict[Channel, int] = {}
        self.width = len(self.started) + 1
        for event in events:
            if isinstance(event, Signal | Observe) and event.follows_round:
                self._add_tokens(event.channel)
        self.part_tokens: dict[Channel, dict[int, Facts]] = defaultdict(dict)
        self._add_part_tokens([event for event in events if isinstance(event, Signal) and event.use])
        self.token_count = self.width
        self.tokens = (1 << self.width) - 1
        self.queue_depth = 2 + max([0, *(event.keep for event in events if isinstance(event, Drain))])
        self.sites: dict[Access, Site] = {}
        self.mine = [0] * len(self.atoms)
        self.of_kind: dict[Kind, int] = defaultdict(int)
        self.maybe = 0
        # Barrier uses come first: they change most often, and low bits are the cheapest.
        accesses = list(dict.fromkeys([*uses, *(event for event in events if isinstance(event, Access))]))
        self._add_sites(accesses)
        self._first_bits = [site.first_bit for site in self.sites.values()]
        self._in_order = list(self.sites.values())
        # With many sites, intervals are rounded outward, so that neighbours share their sets of bits.
        self._grain = 1 if len(self.sites) < _MANY_SITES else _COARSE_BYTES
        self._conflicts: dict[object, Facts] = {}
        self._index_intervals()
        self._wanted: dict[Kind, int] = {}
        self.instant = self.select(done=(Done.AT_ONCE,)) | self.select(done=_ISSUE_MATTERS) << ISSUED
        self.control = self.tokens | self.select(role=(Role.BARRIER_USE,))

    def select(self, **allowed: tuple[object, ...]) -> Facts:
        """The "finished" bits of the sites whose kind has one of the given values in each given field."""
        bits = 0
        for kind, theirs in self.of_kind.items():
            if all(getattr(kind, name) in values for name, values in allowed.items()):
                bits |= theirs
        return bits

    def finished(self, access: Access | None) -> Facts:
        if access is None:
            return 0
        site = self.sites[access]
        return site.plane(FINISHED) << site.first_bit

    def in_all_planes(self, finished: Facts) -> Facts:
        """Not for writes to tensor maps."""
        return finished | finished << FENCED if self.has_planes else finished

    def domain(self, cta: int, reach: Reach) -> int:
        """Equal for the CTAs that a scope covers."""
        return cta if reach == Reach.CTA else cta // self.cluster_size if reach == Reach.CLUSTER else 0

    def site_at(self, bit: int) -> Site:
        return self._in_order[bisect_right(self._first_bits, bit) - 1]

    def nearby(self, access: Access) -> Facts:
        """Every bit of the sites whose enclosing interval meets this access's."""
        low, high = _interval(access, self._grain)
        below = self._starting_below[bisect_left(self._lows, high)]
        return below & self._ending_above[bisect_right(self._highs, low)]

    def conflicts_of(self, access: Access) -> Facts:
        if access.kind not in self._wanted:
            self._wanted[access.kind] = self._must_precede(access.kind)
        key = access.kind, access.cta, _interval(access, self._grain)
        if key not in self._conflicts:
            self._conflicts[key] = self.nearby(access) & (
                self._wanted[access.kind] | self._out_of_scope(access)
            )
        bits = self._conflicts[key]
        return bits if access.owner in (access.cta, -1) else bits | self.started.get(access.owner, 0)

    def _out_of_scope(self, access: Access) -> Facts:
        """Strong accesses are atomic with each other only if each one's scope covers the other (8.7)."""
        later, bits = access.kind, 0
        for earlier, theirs in () if self._ignores_scopes else self.of_kind.items():
            reach = min(earlier.reach, later.reach)
            if reach < Reach.GPU and (earlier.writes or later.writes):
                bits |= theirs & ~self.made_within[reach, self.domain(access.cta, reach)]
        return bits

    @cached_property
    def made_within(self) -> dict[tuple[Reach, int], Facts]:
        made: dict[tuple[Reach, int], Facts] = defaultdict(int)
        for cta, mine in zip(self.atoms.ctas, self.mine, strict=True):
            for reach in (Reach.CTA, Reach.CLUSTER):
                made[reach, self.domain(cta, reach)] |= mine
        return made

    def _add_tokens(self, channel: Channel) -> None:
        if channel not in self.round_tokens:
            self.round_tokens[channel] = 1 << self.width
            self.width += 2

    def _add_part_tokens(self, signals: list[Signal]) -> None:
        """For an mbarrier that other CTAs reach, one for each CTA: its part in the last phase is known."""
        reached = {each.channel for each in signals if each.cta != each.channel.owner}
        for channel, cta in dict.fromkeys((each.channel, each.cta) for each in signals):
            if channel in reached and channel in self.round_tokens:
                self.part_tokens[channel][cta] = 1 << self.width
                self.width += 1

    def _add_sites(self, accesses: list[Access]) -> None:
        any_proxy = any(access.kind.async_proxy or access.kind.done in _ISSUE_MATTERS for access in accesses)
        self.has_planes = any_proxy or any(access.kind.space == Space.MAPS for access in accesses)
        for access in accesses:
            kind, mask = access.kind, access.mask
            if kind.collective:
                mask = sum(1 << warp * WARP for warp in warps_of(mask))
            team = self.atoms.team(access.cta, mask)
            stride = 3 if kind.space == Space.MAPS and kind.writes else 2 if self.has_planes else 1
            first, count = self.width, stride * len(team)
            site = self.sites[access] = Site(access, team, first, stride)
            self.width += count
            if self.width * len(self.sites) > MAX_SITES_TIMES_BITS:
                raise TooLarge
            self.of_kind[kind] |= site.plane(FINISHED) << first
            if access.maybe:
                self.maybe |= site.bits
        self._assign_owners()

    def _assign_owners(self) -> None:
        planes: dict[tuple[Team, int], int] = defaultdict(int)
        for site in self.sites.values():
            planes[site.team, site.stride] |= 1 << site.first_bit
        for (team, stride), firsts in planes.items():
            for index, atom in enumerate(team):
                self.mine[atom] |= firsts * ((1 << stride) - 1) << index * stride

    def _index_intervals(self) -> None:
        starting: dict[int, int] = defaultdict(int)
        ending: dict[int, int] = defaultdict(int)
        for site in self._in_order:
            low, high = _interval(site.access, self._grain)
            starting[low] |= site.bits
            ending[high] |= site.bits
        self._lows, self._highs = sorted(starting), sorted(ending)
        self._starting_below = [0, *accumulate((starting[low] for low in self._lows), or_)]
        self._ending_above = [0, *accumulate((ending[high] for high in reversed(self._highs)), or_)][::-1]

    def _must_precede(self, later: Kind) -> Facts:
        bits = 0
        for earlier, theirs in self.of_kind.items():
            if not (earlier.writes or later.writes) or may_overlap(earlier.strength, later.strength):
                continue
            if earlier.done == later.done == Done.PIPE:
                bits |= theirs << ISSUED
            elif later.space == earlier.space == Space.MAPS and not later.writes:
                bits |= theirs | theirs << MAP_ACQUIRED
            else:
                bits |= theirs | (theirs << FENCED if _needs_proxy_fence(earlier, later) else 0)
        return bits


def may_overlap(first: Strength, second: Strength) -> bool:
    if first == second == Strength.FLOAT_SUM:
        return False
    return Strength.WEAK not in (first, second) and (first in _STRONG or second in _STRONG)


def _needs_proxy_fence(earlier: Kind, later: Kind) -> bool:
    if not later.async_proxy or earlier.async_proxy or earlier.role != Role.DATA:
        return False
    return earlier.space == Space.SHARED or (earlier.space == Space.GLOBAL and earlier.writes)


def _interval(access: Access, grain: int) -> tuple[int, int]:
    """Addresses in one line, on which every memory of every CTA has a stretch of its own."""
    low = ((access.owner + 1) * 8 + access.kind.space << 64) + access.base
    return low & -grain, -(-(low + access.pattern.span) & -grain)
