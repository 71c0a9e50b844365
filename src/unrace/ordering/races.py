"""Checks each access against everything that must precede it.

Rule: two accesses that share a byte, conflict and are not in causality order are a data race (PTX ISA 8.7.1).
Misses: nothing in one trace. That one trace stands for all schedules is checked in `synchronising`.
"""

from collections.abc import Callable

import numpy as np

from unrace.footprints.patterns import Pattern
from unrace.model.threads import WARP, Indices, rounded_out
from unrace.ordering.events import Access, Done, Event, Role, Space
from unrace.ordering.faults import Rule
from unrace.ordering.knowledge import Knowledge
from unrace.ordering.layout import FINISHED, Facts, Site

# Arguments: rule, first, second, their threads at fault, and whether the first's issuer saw it finish.
# It answers whether the pair is settled and need not be reported again.
Reporter = Callable[[Rule, Event | None, Event, int, int, bool], bool]
# Pairs of an atom of the first access and one of the second, and whether two different threads meet there.
Meetings = dict[tuple[int, int], bool]


class RaceCheck:
    def __init__(self, knowledge: Knowledge, report: Reporter) -> None:
        self.knowledge = knowledge
        self.layout = knowledge.layout
        self.report = report
        self._meetings: dict[tuple[Pattern, Pattern, int, int, int, int, bool, bool], Meetings] = {}
        self._setups = self.layout.select(role=(Role.BARRIER_SETUP,))
        self._setups_under: dict[Site, int] = {}

    def run(self, access: Access) -> None:
        knowledge, site = self.knowledge, self.layout.sites[access]
        if not site.has_run:
            self._first_run(site)
        if suspects := site.conflicts & knowledge.unordered(site.team):
            self._examine(site, suspects)
        if site in self._setups_under:
            self._track_barrier_bytes(site)
        knowledge.ran(site.bits, site.team)

    def _first_run(self, site: Site) -> None:
        access, site.has_run = site.access, True
        site.conflicts = self.layout.conflicts_of(access)
        if (
            site.conflicts & site.bits
            and access.pattern.repeats_bytes
            and len(racing_threads(access, access)[0])
        ):
            self.report(Rule.RACE, access, access, access.mask, access.mask, False)
        if access.kind.writes or access.kind.role == Role.BARRIER_USE:
            setups, under = self.layout.nearby(access) & self._setups, 0
            while setups:
                setup = self.layout.site_at(setups.bit_length() - 1)
                setups &= ~setup.bits
                if share_bytes(setup.access, access):
                    under |= 1 << setup.first_bit
            if under:
                self._setups_under[site] = under

    def _track_barrier_bytes(self, site: Site) -> None:
        knowledge, under, role = self.knowledge, self._setups_under[site], site.access.kind.role
        if role == Role.BARRIER_SETUP:
            knowledge.overwritten &= ~under
        elif role != Role.BARRIER_USE:
            knowledge.overwritten |= 0 if site.access.maybe else under
        elif knowledge.overwritten & under == under:
            self.report(Rule.BARRIER_OVERWRITTEN, None, site.access, 0, site.access.mask, False)

    def _examine(self, site: Site, suspects: Facts) -> None:
        layout, knowledge, access = self.layout, self.knowledge, site.access
        known: dict[int, Facts] = {}
        disjoint = 0
        while suspects.bit_length() > layout.token_count:
            earlier = layout.site_at(suspects.bit_length() - 1)
            suspects ^= suspects & earlier.bits
            if not share_bytes(earlier.access, access):
                disjoint |= earlier.bits
                continue
            known = known or {atom: knowledge.known_to(atom) for atom in site.team}
            self._examine_pair(earlier, site, known)
        site.conflicts ^= site.conflicts & disjoint
        if suspects:
            site.conflicts ^= suspects
            self.report(Rule.PEER_NOT_STARTED, None, access, 0, access.mask, False)

    def _examine_pair(self, earlier: Site, site: Site, known: dict[int, Facts]) -> None:
        knowledge, masks = self.knowledge, self.layout.atoms.masks
        shift, window = earlier.first_bit, earlier.bits >> earlier.first_bit
        wanted = site.conflicts >> shift & window
        seen = {atom: bits >> shift & window for atom, bits in known.items()}
        private = (knowledge.private | knowledge.fresh) >> shift & window
        in_pipe = earlier.access.kind.done == site.access.kind.done == Done.PIPE
        for plane in range(earlier.stride):
            bits = earlier.plane(plane)
            if not wanted & bits:
                continue
            orders = plane == FINISHED or in_pipe
            first_mask = second_mask = 0
            if not site.access.kind.lockstep and not any(theirs & bits for theirs in seen.values()):
                first_mask, second_mask = earlier.access.mask, site.access.mask
            else:
                for (first, second), across_threads in self._meet(earlier.access, site.access).items():
                    bit = 1 << earlier.bit(first, plane) - shift
                    hidden = orders and first == second and across_threads and private & bit
                    if hidden or not seen[second] & bit:
                        first_mask |= masks[first]
                        second_mask |= masks[second]
            if first_mask:
                self._report_pair(earlier, site, Rule.RACE if orders else Rule.FENCE, first_mask, second_mask)
                return

    def _report_pair(self, earlier: Site, site: Site, rule: Rule, first_mask: int, second_mask: int) -> None:
        first, second = earlier.access, site.access
        issuers = [atom for atom in earlier.team if self.layout.atoms.masks[atom] & first_mask]
        issuer_knows = all(self.knowledge.known_to(atom) >> earlier.bit(atom) & 1 for atom in issuers)
        if self.report(rule, first, second, first_mask & first.mask, second_mask & second.mask, issuer_knows):
            finished = earlier.plane(FINISHED) << earlier.first_bit
            site.conflicts &= ~(earlier.bits ^ finished if rule == Rule.FENCE else earlier.bits)

    def _meet(self, first: Access, second: Access) -> Meetings:
        distance = second.base - first.base
        collective = first.kind.collective, second.kind.collective
        wave = _in_order_within(first, second)
        key = (first.pattern, second.pattern, distance, first.cta, second.cta, wave, *collective)
        if key not in self._meetings:
            ours, theirs = first.pattern.overlapping_pieces(second.pattern, distance)
            ours, theirs = _agents(first)[ours], _agents(second)[theirs]
            if wave:
                apart = ours // wave != theirs // wave
                ours, theirs = ours[apart], theirs[apart]
            atoms, count = self.layout.atoms, len(self.layout.atoms)
            pairs = atoms.by_thread(first.cta)[ours] * count + atoms.by_thread(second.cta)[theirs]
            codes = np.unique(pairs * 2 + (ours != theirs)).tolist()
            self._meetings[key] = {divmod(code >> 1, count): bool(code & 1) for code in codes}
        return self._meetings[key]


def racing_threads(
    first: Access, second: Access, first_mask: int = -1, second_mask: int = -1
) -> tuple[Indices, Indices, Indices]:
    """For each pair of overlapping pieces of different agents: their threads, and their distance."""
    ours, theirs = first.pattern.overlapping_pieces(second.pattern, second.base - first.base)
    unit = (first is not second and _in_order_within(first, second)) or 1
    keep = (_agents(first)[ours] // unit != _agents(second)[theirs] // unit) | (first.cta != second.cta)
    for access, pieces, mask in ((first, ours, first_mask), (second, theirs, second_mask)):
        if access.mask & ~mask:
            wide = rounded_out(mask, WARP) if access.kind.collective else mask
            keep &= np.array([wide >> thread & 1 for thread in access.pattern.threads.tolist()], bool)[pieces]
    ours, theirs = ours[keep], theirs[keep]
    distances = second.pattern.starts[theirs] + second.base - first.pattern.starts[ours] - first.base
    return first.pattern.threads[ours], second.pattern.threads[theirs], distances


def _in_order_within(first: Access, second: Access) -> int:
    """The width of the wave in which the two keep their program order, or 0. Loads into LDS run apart."""
    same_path = (first.kind.done == Done.COPY_GROUP) == (second.kind.done == Done.COPY_GROUP)
    return first.kind.lockstep if same_path and first.cta == second.cta else 0


def _agents(access: Access) -> Indices:
    """For each piece, the thread that answers for it."""
    threads = access.pattern.threads
    return threads & -WARP if access.kind.collective else threads


def share_bytes(first: Access, second: Access) -> bool:
    return bool(first.pattern.common_bytes(second.pattern, second.base - first.base))


def same_memory(first: Access, second: Access) -> bool:
    return first.kind.space == second.kind.space and (
        first.owner == second.owner or first.kind.space == Space.GLOBAL
    )
