"""What might order two accesses, cheapest first. These are only proposals: the checker decides."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from unrace.findings import Finding
from unrace.ptx.syntax import Address, Instruction
from unrace.repair import edits, roles
from unrace.repair.dependence import divergence
from unrace.repair.edits import Place
from unrace.repair.listing import Listing
from unrace.repair.steps import Remedy, Step, insertion, replacement, short_name, spelling, step

Proposal = tuple[Step, ...]
_CLUSTER_BARRIER = ("barrier.cluster.arrive;", "barrier.cluster.wait;")
_MAX_PLACES = 4
_MAX_PENDING_GROUPS = 7


class Remedies:
    """Proposals for the findings of one kernel."""

    def __init__(self, listing: Listing, *, has_cluster: bool) -> None:
        self.listing = listing
        self.has_cluster = has_cluster

    @cached_property
    def _divergence(self) -> list[int]:
        return divergence(self.listing)

    def propose(self, finding: Finding) -> Iterator[Proposal]:
        if finding.code == "exit-while-in-use":
            yield from self._at_exits()
        elif finding.code == "peer-not-started":
            yield (insertion(Remedy.CLUSTER_BARRIER, self.listing[0], "before", *_CLUSTER_BARRIER),)
        elif finding.kind != "hang" and (pair := self._closest_pair(finding)):
            if finding.code.startswith("missing-proxy-fence"):
                yield from ((each,) for each in self._proxy_fences(*pair))
            elif finding.code == "missing-tensor-map-fence":
                yield from self._tensor_map_fences(*pair)
            else:
                yield from self._orderings(finding, *pair)

    def _closest_pair(self, finding: Finding) -> tuple[int, int] | None:
        """The last of the first accesses and the first of the second ones: a step between them serves all."""
        if len(finding.accesses) < 2:
            return None
        earlier, later = finding.accesses[:2]
        lines = [(earlier.ptx_line, later.ptx_line), *finding.ptx_pairs]
        found = [(self.listing.find(a, earlier.opcode), self.listing.find(b, later.opcode)) for a, b in lines]
        pairs = [(a, b) for a, b in found if a is not None and b is not None]
        if not pairs:
            return None
        firsts, seconds = ({self.listing[pair[side]] for pair in pairs} for side in (0, 1))
        first, second = pairs[0]
        second = next(iter(self.listing.nearest(first, seconds.__contains__)), second)
        return next(iter(self.listing.nearest(second, firsts.__contains__, backwards=True)), first), second

    def _at_exits(self) -> Iterator[Proposal]:
        exits = [self.listing[each] for each in self.listing.where(roles.is_exit)]
        yield tuple(
            insertion(
                Remedy.CLUSTER_BARRIER,
                at,
                "before",
                *(self.listing.guard_text(self.listing.body.index(at)) + each for each in _CLUSTER_BARRIER),
            )
            for at in exits
            if at.parts[0] == "exit" or at in self.listing.kernel.body
        )

    def _proxy_fences(self, first: int, second: int) -> Iterator[Step]:
        listing = self.listing
        is_shared = (roles.state_space(listing[first]) or "").startswith("shared")
        fences = ["fence.proxy.async.shared::cta;"] * is_shared + ["fence.proxy.async;"]
        yield from self._unguarded(roles.is_proxy_fence, Remedy.PROXY_FENCE, first, second)
        releases = listing.nearest(first, roles.is_release)[:2]
        # The writers' side of the barrier comes first: it is the one that CUTLASS fences.
        for fence in fences:
            for index in (*releases, second):
                yield self._moved_or_inserted(Remedy.PROXY_FENCE, self._opening(index), "before", fence)
            yield insertion(Remedy.PROXY_FENCE, listing[first], "after", fence)

    def _opening(self, index: int) -> int:
        """The wgmma.fence that opens a wgmma's burst: ptxas serialises a burst that other work interrupts."""
        if roles.group_kind(self.listing[index]) is not roles.WGMMA:
            return index
        fences = self.listing.nearest(
            index, lambda each: each.opcode.startswith("wgmma.fence"), backwards=True
        )
        return fences[0] if fences and index in self.listing.straight_run(fences[0]) else index

    def _tensor_map_fences(self, first: int, second: int) -> Iterator[Proposal]:
        user = self.listing[second]
        maps = [each.base for each in user.operands if isinstance(each, Address) and each.coordinates]
        if not maps:
            return
        fence = "fence.proxy.tensormap::generic"
        release = insertion(Remedy.TENSOR_MAP_FENCE, self.listing[first], "after", f"{fence}.release.gpu;")
        acquiring = (
            f"{self.listing.guard_text(second)}{fence}.acquire.gpu [{str(maps[0]).partition('#')[0]}], 128;"
        )
        acquire = insertion(Remedy.TENSOR_MAP_FENCE, user, "before", acquiring)
        yield from ((acquire,), (release,), (release, acquire))

    def _orderings(self, finding: Finding, first: int, second: int) -> Iterator[Proposal]:
        waits = list(self._waits(first, second))
        yield from ((each,) for each in self._strengthened(first, second))
        yield from ((wait,) for wait, _ in waits)
        yield from self._barriers(finding, first, second)
        for wait, index in waits:
            for barrier in self._barrier_forms(finding, index):
                at, place = self.listing[index], "before" if wait.edits[-1].place == "before" else "after"
                yield wait, insertion(barrier[0], at, place, *barrier[1])  # type: ignore[arg-type]

    def _strengthened(self, first: int, second: int) -> Iterator[Step]:
        """Synchronisation that is already there, in a form that carries no order."""
        listing = self.listing
        distance = {index: min(abs(index - first), abs(index - second)) for index in range(len(listing.body))}
        weak = listing.where(lambda each: _stronger(each) is not None)
        for index in sorted(weak, key=distance.__getitem__)[:_MAX_PLACES]:
            opcode, advice = _stronger(listing[index]) or ("", "")
            new = listing.with_opcode(index, opcode)
            yield replacement(Remedy.BARRIER, listing[index], listing.source(index), new, advice)

    def _unguarded(self, test: object, remedy: Remedy, first: int, second: int) -> Iterator[Step]:
        assert callable(test)
        for index in self.listing.between(first, second):
            if test(self.listing[index]) and self.listing[index].guard:
                old = self.listing.source(index)
                new = old[old.index(self.listing[index].opcode) :]
                yield replacement(remedy, self.listing[index], old, new, "let every thread run it")

    def _waits(self, first: int, second: int) -> Iterator[tuple[Step, int]]:
        """Ways to complete an asynchronous operation, each with the instruction that it stands at."""
        operation = self.listing[first]
        path = self.listing.between(first, second)
        kind = roles.group_kind(operation)
        last_releases = [index for index in reversed(path) if roles.is_release(self.listing[index])][:2]
        releases = self.listing.nearest(first, roles.is_release)[:1]
        places = list(dict.fromkeys([*last_releases, *releases, self._opening(second)]))
        if kind:
            for index in self.listing.nearest(first, kind.is_wait)[:2]:
                yield from ((each, index) for each in self._stricter_waits(index))
            committed = any(
                kind.is_commit(self.listing[index]) for index in path or self.listing.straight_run(first)
            )
            yield from ((self._group_wait(kind, index, committed, operation), index) for index in places)
        elif operation.opcode.startswith(("tcgen05.ld", "tcgen05.st")):
            wait = f"{self.listing.guard_text(first)}tcgen05.wait::{operation.parts[1]}.sync.aligned;"
            yield insertion(Remedy.TENSOR_MEMORY_WAIT, operation, "after", wait), first
        elif mbarrier := self._completing_mbarrier(first):
            yield from ((self._mbarrier_wait(mbarrier, index), index) for index in reversed(places))

    def _stricter_waits(self, index: int) -> Iterator[Step]:
        wait, old = self.listing[index], self.listing.source(index)
        if wait.guard:
            new = old[old.index(wait.opcode) :]
            yield replacement(
                Remedy.GROUP_WAIT, wait, old, new, "let the thread that issued the work wait for it"
            )
        pending = wait.operands[0] if wait.operands else 0
        counts = [
            replacement(
                Remedy.GROUP_WAIT,
                wait,
                old,
                self.listing.with_operand(index, 0, str(count)),
                f"let this wait leave {count} groups pending, not {pending}",
            )
            for count in range(min(pending, _MAX_PENDING_GROUPS + 1) if isinstance(pending, int) else 0)
        ]
        if counts:
            yield replace(counts[0], cheaper=tuple(counts[1:]))

    def _group_wait(self, kind: roles.GroupKind, index: int, committed: bool, operation: Instruction) -> Step:
        commit = [] if committed else [f"{kind.commit};"]
        at = self.listing[index]
        # A store's source is free once it has been read; only a reader of its destination needs more.
        frees_source = kind is roles.BULK and roles.state_space(at) != "global"
        wait = kind.wait + ".read" * frees_source
        counts = [
            insertion(Remedy.GROUP_WAIT, at, "before", *commit, f"{wait} {count};")
            for count in range(_MAX_PENDING_GROUPS + 1)
        ]
        return replace(counts[0], cheaper=tuple(counts[1:]))

    def _completing_mbarrier(self, first: int) -> str | None:
        listing = self.listing
        index: int | None = first
        if listing[first].parts[0] == "tcgen05":
            commits = listing.nearest(first, lambda each: each.opcode.startswith("tcgen05.commit"))
            index = next(iter(commits), None)
        if index is None or not any(part.startswith("mbarrier::") for part in listing[index].parts):
            return None
        addresses = [each for each in listing[index].operands if isinstance(each, Address)]
        return listing.fixed_address(index, addresses[-1])

    def _mbarrier_wait(self, mbarrier: str, index: int) -> Step:
        """A wait for the next phase each time that it is reached."""
        at, name = self.listing[index], f"unrace_wait{index}_{self.listing[index].span[0]}"
        statements = (
            f"{name}: mbarrier.try_wait.parity.shared::cta.b64 {name}_done, {mbarrier}, {name}_phase;",
            f"@!{name}_done bra {name};",
            f"xor.b32 {name}_phase, {name}_phase, 1;",
        )
        declarations = (f".reg .pred {name}_done;", f".reg .b32 {name}_phase;", f"mov.b32 {name}_phase, 0;")
        return step(
            Remedy.MBARRIER_WAIT,
            at,
            f"insert a wait on the mbarrier at {mbarrier} before {short_name(at)}",
            f"add {spelling(Remedy.MBARRIER_WAIT, at, '')}",
            edits.on_entry(self.listing.owners[index], *declarations),
            edits.before(at, *statements),
        )

    def _barriers(self, finding: Finding, first: int, second: int) -> Iterator[Proposal]:
        forms = list(self._barrier_forms(finding, second))
        for remedy, statements in forms:
            for index, place in self._barrier_places(first, second):
                barrier = self._moved_or_inserted(remedy, index, place, *statements)
                warp = insertion(Remedy.WARP_BARRIER, self.listing[index], place, "bar.warp.sync 0xffffffff;")
                yield (replace(barrier, cheaper=(warp,) if len(barrier.edits) == 1 else ()),)
        if (threads := _threads(finding)) and (number := self._free_barrier()) is not None:
            # The accesses are in different branches, so each branch needs its own half of the barrier.
            for verb in ("arrive", "sync"):
                yield (
                    insertion(
                        Remedy.NAMED_BARRIER, self.listing[first], "after", f"bar.{verb} {number}, {threads};"
                    ),
                    insertion(
                        Remedy.NAMED_BARRIER, self.listing[second], "before", f"bar.sync {number}, {threads};"
                    ),
                )

    def _barrier_places(self, first: int, second: int) -> list[tuple[int, Place]]:
        """Points between two accesses; those that the most threads pass come first."""
        listing = self.listing
        path = listing.between(first, second)
        kind = roles.group_kind(listing[first])
        completions = [
            index
            for index in path
            if (kind.is_wait(listing[index]) if kind else listing[index].opcode.startswith("tcgen05.wait"))
        ]
        if kind and not completions:
            return []
        joins = {target for targets in listing.targets.values() for target in targets}
        places: list[tuple[int, Place]] = [(index, "after") for index in completions[:2]]
        places.append((self._opening(second), "before"))
        places += [
            (index, "before")
            for index in reversed(path)
            if (index in joins or index in listing.targets) and not roles.is_poll(listing[index])
        ]
        places += [] if kind else [(first, "after")]
        return sorted(dict.fromkeys(places), key=lambda place: self._divergence[place[0]])[:_MAX_PLACES]

    def _barrier_forms(self, finding: Finding, near: int) -> Iterator[tuple[Remedy, tuple[str, ...]]]:
        listing = self.listing
        ctas = [set(access.ctas) for access in finding.accesses[:2]]
        is_remote = self.has_cluster and (ctas[0] != ctas[1] or len(ctas[0]) > 1)
        if is_remote and not ctas[0] & ctas[1]:
            yield Remedy.CLUSTER_BARRIER, _CLUSTER_BARRIER
            return
        barriers = [listing[index] for index in listing.where(roles.is_cta_barrier)]
        free = self._free_barrier()
        if all(each.operands == (0,) for each in barriers if each.operands[:1] == (0,)):
            yield Remedy.BARRIER, ("bar.sync 0;",)
        elif free is not None:
            yield Remedy.BARRIER, (f"bar.sync {free};",)
        for index in listing.nearest(near, roles.is_cta_barrier, backwards=True)[:1]:
            operands = listing[index].operands
            if len(operands) == 2 and all(isinstance(each, int) for each in operands):
                yield Remedy.NAMED_BARRIER, (f"bar.sync {operands[0]}, {operands[1]};",)
        if self._divergence[near] and free is not None and (threads := _threads(finding)):
            yield Remedy.NAMED_BARRIER, (f"bar.sync {free}, {threads};",)
        if self.has_cluster:
            yield Remedy.CLUSTER_BARRIER, _CLUSTER_BARRIER

    def _free_barrier(self) -> int | None:
        """Taken from the top, since numbers that a kernel computes count from the bottom."""
        used = {
            each
            for index in self.listing.where(roles.is_cta_barrier)
            for each in self.listing[index].operands
        }
        return next((number for number in range(15, 0, -1) if number not in used), None)

    def _moved_or_inserted(self, remedy: Remedy, index: int, place: Place, *statements: str) -> Step:
        """Moves an equal statement down if it passes nothing that it orders, and so for any launch."""
        listing, at = self.listing, self.listing[index]
        position = index if place == "after" else index - 1
        while position >= 0 and index in (position, *listing.straight_run(position)):
            old = listing[position]
            if (listing.source(position),) == statements and position != index - (place == "before"):
                description = (
                    f"move `{statements[0]}` from PTX line {old.ptx_line} to just {place} {short_name(at)}"
                )
                advice = f"move it here, or add {spelling(remedy, at, statements[0])}"
                moved = edits.replacing(old), edits.Edit(at.span, place, statements)
                return step(remedy, at, description, advice, *moved)
            passes = roles.is_plain_access(old) if remedy is Remedy.PROXY_FENCE else roles.is_group_wait(old)
            if not (passes or roles.is_arithmetic(old)):
                break
            position -= 1
        return insertion(remedy, at, place, *statements)


def _threads(finding: Finding) -> int:
    return 32 * len({warp for access in finding.accesses[:2] for warp in access.warps})


def _stronger(instruction: Instruction) -> tuple[str, str] | None:
    """The opcode that adds order to this one, and the advice that goes with it."""
    opcode, parts = instruction.opcode, instruction.parts
    if "relaxed" in parts and parts[0] != "fence":
        acquires = parts[0] == "ld" or roles.is_poll(instruction)
        order = "acq_rel" if parts[0] == "atom" else "acquire" if acquires else "release"
        return opcode.replace(".relaxed", f".{order}"), f"use {order} order here: relaxed carries no data"
    if roles.BULK.is_wait(instruction) and "read" in parts:
        return opcode.replace(
            ".read", ""
        ), "wait until the store has landed, not only until its source is read"
    if roles.is_cta_barrier(instruction) and "arrive" in parts:
        return opcode.replace(".arrive", ".sync"), "wait at this barrier: an arrival does not"
    return None
