"""Barriers that may order the threads of two accesses, at places that all their threads reach."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from unrace.ir import ops
from unrace.model.results import Finding
from unrace.repair import edits, roles
from unrace.repair.convergence import Convergence, Team
from unrace.repair.edits import Edit, Place
from unrace.repair.listing import Listing
from unrace.repair.placing import MAX_PLACES, moved_or_inserted, opening
from unrace.repair.steps import Proposal, Remedy, Step, insertion, short_name, spelling, step


class Form(NamedTuple):
    remedy: Remedy
    team: Team
    statements: tuple[str, ...]


_WARP = Form(Remedy.WARP_BARRIER, Team.WARP, ("bar.warp.sync 0xffffffff;",))
_CLUSTER = Form(Remedy.CLUSTER_BARRIER, Team.CLUSTER, ("barrier.cluster.arrive;", "barrier.cluster.wait;"))


class Barriers:
    def __init__(self, listing: Listing, convergence: Convergence, *, has_cluster: bool) -> None:
        self._listing, self._convergence = listing, convergence
        self._has_cluster = has_cluster
        self._existing = [op for op in listing.body if isinstance(op, ops.NamedBarrier)]
        # Taken from the top, since numbers that a kernel computes count from the bottom.
        used = {each.number for each in self._existing}
        self._free = next((number for number in range(15, 0, -1) if number not in used), None)

    def at_start(self) -> Proposal:
        """Ahead of every label, so that no loop repeats it."""
        start = insertion(_CLUSTER.remedy, self._listing[0], "before", *_CLUSTER.statements)
        return (replace(start, edits=(edits.on_entry(self._listing.kernel, *_CLUSTER.statements),)),)

    def at_exits(self) -> Proposal:
        listing = self._listing
        exits = [
            index
            for index, op in enumerate(listing.body)
            if isinstance(op, ops.Exit) and (listing.owners[index].is_kernel or not op.returns)
        ]
        return tuple(
            insertion(
                _CLUSTER.remedy,
                listing[index],
                "before",
                *(listing.guard_text(index) + each for each in _CLUSTER.statements),
            )
            for index in (() if self._convergence.exits_release_a_barrier() else exits)
        )

    def beside(self, finding: Finding, index: int, place: Place) -> Iterator[Step]:
        for form in self._forms(finding, index):
            if self._convergence.gathers(form.team, index):
                yield insertion(form.remedy, self._listing[index], place, *form.statements)

    def between(self, finding: Finding, first: int, second: int) -> Iterator[Proposal]:
        """Only the program's own order is enforced. Between two branches, which is meant first is unknown."""
        if not self._listing.reaches(first, second):
            return
        # Lanes of one warp at this size may be in different warps at another.
        may_weaken = all(map(self._convergence.has_fixed_footprint, (first, second)))
        for form in self._forms(finding, second):
            for index, place in self._places(first, second):
                if barrier := self._placed(form, index, place):
                    warp = may_weaken and len(barrier.edits) == 1 and self._placed(_WARP, index, place)
                    yield (replace(barrier, cheaper=(warp,) if warp else ()),)

    def _placed(self, form: Form, index: int, place: Place) -> Step | None:
        if self._convergence.gathers(form.team, index):
            return moved_or_inserted(self._listing, form.remedy, index, place, *form.statements)
        splits = self._convergence.splits(form.team, index)
        around = self._listing.if_around(index) if len(splits) == 1 else None
        if around is None or self._listing[around[0]].span != splits[0].span:
            return None
        return self._interrupting(form, *around, index, place)

    def _interrupting(self, form: Form, branch: int, is_taken: bool, index: int, place: Place) -> Step:
        """Turns `if (c) { a; b; }` into `if (c) a; barrier; if (c) b;`."""
        listing, at, choice = self._listing, self._listing[index], self._listing[branch]
        join, other = f"unrace_join_{at.span[0]}", f"unrace_else_{at.span[0]}"
        if is_taken:
            detour = edits.after(choice, f"bra {join};", f"{other}:")
            back = f"@{'!' * (not choice.negated)}{choice.guard} bra {other};"
        else:
            detour, back = (
                edits.replacing(choice, listing.with_operand(branch, 0, join)),
                listing.source(branch),
            )
        text = " ".join(form.statements)
        return step(
            form.remedy,
            at,
            f"insert `{text}` {place} {short_name(at)}, for both sides of its branch",
            f"close the `if` here, add {spelling(form.remedy, at, text)}, and open the `if` again",
            detour,
            Edit(at.span, place, (f"{join}:", *form.statements, back)),
        )

    def _places(self, first: int, second: int) -> list[tuple[int, Place]]:
        """Points between two accesses; those that the most threads pass come first."""
        listing = self._listing
        path, kind = listing.between(first, second), roles.group_kind(listing[first])
        completes = kind.is_wait if kind else roles.is_tensor_memory_wait
        places: list[tuple[int, Place]] = [(index, "after") for index in path if completes(listing[index])]
        del places[2:]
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
        return sorted(dict.fromkeys(places), key=lambda place: self._convergence.depth(place[0]))[:MAX_PLACES]

    def _forms(self, finding: Finding, near: int) -> Iterator[Form]:
        first, second = (set(access.ctas) for access in finding.accesses[:2])
        if not (self._has_cluster and first and first.isdisjoint(second)):
            yield from self._forms_within_cta(finding, near)
        if self._has_cluster:
            yield _CLUSTER

    def _forms_within_cta(self, finding: Finding, near: int) -> Iterator[Form]:
        if all(each.threads == 0 and not each.reduction for each in self._existing if each.number == 0):
            yield Form(Remedy.BARRIER, Team.CTA, ("bar.sync 0;",))
        elif self._free:
            yield Form(Remedy.BARRIER, Team.CTA, (f"bar.sync {self._free};",))
        # In a warp-specialised kernel, each role has its own barrier.
        for index in self._listing.nearest(near, roles.is_cta_barrier, backwards=True)[:1]:
            match self._listing[index]:
                case ops.NamedBarrier(number=int(number), threads=int(threads)) if threads:
                    yield Form(Remedy.NAMED_BARRIER, Team.ROLE, (f"bar.sync {number}, {threads};",))
        if self._convergence.depth(near) and self._free and (threads := _threads(finding)):
            yield Form(Remedy.NAMED_BARRIER, Team.ROLE, (f"bar.sync {self._free}, {threads};",))


def _threads(finding: Finding) -> int:
    return 32 * len({warp for access in finding.accesses[:2] for warp in access.warps})
