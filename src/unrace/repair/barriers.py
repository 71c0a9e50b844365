"""Barriers that may order the threads of two accesses."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from unrace.model.results import Finding
from unrace.repair import roles
from unrace.repair.dependence import divergence
from unrace.repair.edits import Place
from unrace.repair.listing import Listing
from unrace.repair.placing import MAX_PLACES, moved_or_inserted, opening
from unrace.repair.steps import Proposal, Remedy, Step, insertion

_CLUSTER = ("barrier.cluster.arrive;", "barrier.cluster.wait;")
Form = tuple[Remedy, tuple[str, ...]]


class Barriers:
    def __init__(self, listing: Listing, *, has_cluster: bool) -> None:
        self._listing = listing
        self._has_cluster = has_cluster
        self._existing = [listing[index] for index in listing.where(roles.is_cta_barrier)]
        # Taken from the top, since numbers that a kernel computes count from the bottom.
        used = {operand for each in self._existing for operand in each.operands}
        self._free = next((number for number in range(15, 0, -1) if number not in used), None)

    @cached_property
    def _divergence(self) -> list[int]:
        return divergence(self._listing)

    def at_start(self) -> Proposal:
        return (insertion(Remedy.CLUSTER_BARRIER, self._listing[0], "before", *_CLUSTER),)

    def at_exits(self) -> Proposal:
        listing = self._listing
        exits = [
            index
            for index in listing.where(roles.is_exit)
            if listing.owners[index].is_kernel or listing[index].parts[0] == "exit"
        ]
        return tuple(
            insertion(
                Remedy.CLUSTER_BARRIER,
                listing[index],
                "before",
                *(listing.guard_text(index) + each for each in _CLUSTER),
            )
            for index in exits
        )

    def beside(self, finding: Finding, index: int, place: Place) -> Iterator[Step]:
        for remedy, statements in self._forms(finding, index):
            yield insertion(remedy, self._listing[index], place, *statements)

    def between(self, finding: Finding, first: int, second: int) -> Iterator[Proposal]:
        """Only the program's own order is enforced. Between two branches, which is meant first is unknown."""
        listing = self._listing
        if not listing.reaches(first, second):
            return
        for remedy, statements in self._forms(finding, second):
            for index, place in self._places(first, second):
                barrier = moved_or_inserted(listing, remedy, index, place, *statements)
                warp = insertion(Remedy.WARP_BARRIER, listing[index], place, "bar.warp.sync 0xffffffff;")
                yield (replace(barrier, cheaper=(warp,) if len(barrier.edits) == 1 else ()),)

    def _places(self, first: int, second: int) -> list[tuple[int, Place]]:
        """Points between two accesses; those that the most threads pass come first."""
        listing = self._listing
        path, kind = listing.between(first, second), roles.group_kind(listing[first])
        completes = kind.is_wait if kind else lambda each: each.opcode.startswith("tcgen05.wait")
        places: list[tuple[int, Place]] = [(index, "after") for index in path if completes(listing[index])][
            :2
        ]
        if kind and not places:
            return []
        joins = {target for targets in listing.targets.values() for target in targets}
        corners = (index for index in reversed(path) if index in joins or index in listing.targets)
        places += [
            (index, "before")
            for index in (opening(listing, second), *corners)
            if not roles.is_poll(listing[index])
        ]
        places += [] if kind else [(first, "after")]
        return sorted(dict.fromkeys(places), key=lambda place: self._divergence[place[0]])[:MAX_PLACES]

    def _forms(self, finding: Finding, near: int) -> Iterator[Form]:
        first, second = (set(access.ctas) for access in finding.accesses[:2])
        if not (self._has_cluster and first and first.isdisjoint(second)):
            yield from self._forms_within_cta(finding, near)
        if self._has_cluster:
            yield Remedy.CLUSTER_BARRIER, _CLUSTER

    def _forms_within_cta(self, finding: Finding, near: int) -> Iterator[Form]:
        if all(each.operands == (0,) for each in self._existing if each.operands[:1] == (0,)):
            yield Remedy.BARRIER, ("bar.sync 0;",)
        elif self._free:
            yield Remedy.BARRIER, (f"bar.sync {self._free};",)
        # In a warp-specialised kernel, each role has its own barrier.
        for index in self._listing.nearest(near, roles.is_cta_barrier, backwards=True)[:1]:
            operands = self._listing[index].operands
            if len(operands) == 2 and all(isinstance(each, int) for each in operands):
                yield Remedy.NAMED_BARRIER, (f"bar.sync {operands[0]}, {operands[1]};",)
        if self._divergence[near] and self._free and (threads := _threads(finding)):
            yield Remedy.NAMED_BARRIER, (f"bar.sync {self._free}, {threads};",)


def _threads(finding: Finding) -> int:
    return 32 * len({warp for access in finding.accesses[:2] for warp in access.warps})
