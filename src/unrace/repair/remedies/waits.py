"""Waits that may complete an asynchronous operation before a later access."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from unrace.ir import ops
from unrace.ir.operands import Address
from unrace.repair import edits, roles
from unrace.repair.convergence import Convergence, Team
from unrace.repair.listing import Listing, written
from unrace.repair.placing import opening, unguarded
from unrace.repair.steps import Remedy, Step, insertion, replacement, short_name, spelling, step

_MAX_PENDING_GROUPS = 8
_MAX_STAGES = 8
_MBARRIER_BYTES = 8
_SIGNALLING = (ops.BulkCopy, ops.RemoteStore, ops.TensorCommit, ops.TryCancel)


def waits(listing: Listing, convergence: Convergence, first: int, second: int) -> Iterator[tuple[Step, int]]:
    """Each wait, with the operation that it stands at. The latest place comes first: it stalls least."""
    operation, path = listing[first], listing.between(first, second)
    releases = [index for index in reversed(path) if roles.is_release(listing[index])][:2]
    releases += listing.nearest(first, roles.is_release)[:1]
    places = list(dict.fromkeys([opening(listing, second), *releases]))
    if kind := roles.group_kind(operation):
        yield from stricter_waits(listing, kind, first)
        if kind is roles.WGMMA:
            places = [_where_warps_are_whole(listing, convergence, index) for index in places]
            places = [index for index in places if convergence.gathers(Team.WARP, index)]
        yield from ((_group_wait(listing, kind, first, second, index), index) for index in places)
    elif isinstance(operation, ops.TensorTransfer):
        wait = f"tcgen05.wait::{'st' if operation.writes else 'ld'}.sync.aligned;"
        yield insertion(Remedy.TENSOR_MEMORY_WAIT, operation, "after", wait), first
    else:
        for index in places:
            if mbarrier := _first_mbarrier(listing, convergence, first, index):
                yield _mbarrier_wait(listing, mbarrier, 1, index), index


def _where_warps_are_whole(listing: Listing, convergence: Convergence, index: int) -> int:
    """A wgmma's wait is aligned, so it goes ahead of an `if` that elects a lane."""
    branch, _ = listing.if_around(index) or (index, False)
    if convergence.depth(index) == convergence.depth(branch):
        return index
    inside = (listing[each] for each in (*listing.between(branch, index), index))
    return index if any(isinstance(op, ops.WarpgroupMma) for op in inside) else branch


def ring_waits(listing: Listing, convergence: Convergence, first: int, second: int) -> Iterator[Step]:
    """Waits that take a row of mbarriers in turn, one for each stage of a pipeline."""
    place = opening(listing, second)
    if mbarrier := _first_mbarrier(listing, convergence, first, place):
        for stages in range(2, _MAX_STAGES + 1):
            yield _mbarrier_wait(listing, mbarrier, stages, place)


def commits(listing: Listing, first: int) -> Iterator[Step]:
    """A wait covers only what has been committed."""
    if kind := roles.group_kind(listing[first]):
        run = takewhile(lambda index: not kind.is_wait(listing[index]), listing.straight_run(first))
        last = [
            index
            for index in (first, *run)
            if roles.group_kind(listing[index]) is kind or kind.is_commit(listing[index])
        ][-1]
        if not kind.is_commit(listing[last]):
            yield insertion(Remedy.GROUP_WAIT, listing[last], "after", f"{kind.commit};")


def stricter_waits(listing: Listing, kind: roles.GroupKind, first: int) -> Iterator[tuple[Step, int]]:
    for index in listing.nearest(first, kind.is_wait)[:2]:
        yield from ((each, index) for each in _stricter(listing, index))


def _stricter(listing: Listing, index: int) -> Iterator[Step]:
    wait = listing[index]
    if wait.guard:
        yield unguarded(listing, Remedy.GROUP_WAIT, index)
    pending = roles.pending_groups(wait)
    counts = [
        replacement(
            Remedy.GROUP_WAIT,
            wait,
            listing.source(index),
            listing.with_operand(index, 0, str(count)),
            f"lower this wait's count from {pending} to {count}",
        )
        for count in range(min(pending, _MAX_PENDING_GROUPS))
    ]
    if counts:
        yield replace(counts[0], cheaper=tuple(counts[1:]))


def _group_wait(listing: Listing, kind: roles.GroupKind, first: int, second: int, index: int) -> Step:
    on_the_way = listing.between(first, index) or listing.straight_run(first)
    commit = [] if any(kind.is_commit(listing[each]) for each in on_the_way) else [f"{kind.commit};"]
    # A store's source is free once it has been read; only a reader of its destination needs more.
    frees_source = kind is roles.BULK and roles.state_space(listing[second]) is ops.StateSpace.SHARED
    wait = kind.wait + ".read" * frees_source
    counts = [
        insertion(Remedy.GROUP_WAIT, listing[index], "before", *commit, f"{wait} {count};")
        for count in range(_MAX_PENDING_GROUPS)
    ]
    return replace(counts[0], cheaper=tuple(counts[1:]))


def _first_mbarrier(listing: Listing, convergence: Convergence, index: int, place: int) -> Address | None:
    """The lowest fixed address on which this operation, or a copy of it that was unrolled, completes.

    None if at some size a wait at `place` could run more often than they do, and so for ever.
    """
    if isinstance(listing[index], ops.TensorMma | ops.TensorCopy):
        index = next(iter(listing.nearest(index, lambda op: isinstance(op, ops.TensorCommit))), index)
    operation, barriers = listing[index], []
    for copy in listing.where(lambda op: (op.opcode, op.location) == (operation.opcode, operation.location)):
        op = listing[copy]
        if not (isinstance(op, _SIGNALLING) and op.barrier and convergence.runs_in_step(copy, place)):
            return None
        barriers.append(listing.fixed_address(index, op.barrier))
    return min(filter(None, barriers), default=None)


def _mbarrier_wait(listing: Listing, mbarrier: Address, stages: int, index: int) -> Step:
    """A wait for the next stage's next phase each time that it is reached."""
    at, base = listing[index], written(str(mbarrier.base))
    name = f"unrace_wait_{at.span[0]}"
    count, place, phase = (f"{name}_{each}" for each in ("count", "place", "phase"))
    subject = "the mbarrier" if stages == 1 else f"each in turn of the {stages} mbarriers"
    declarations = f".reg .pred {name}_done;", f".reg .b32 {count}, {place}, {phase};", f"mov.b32 {count}, 0;"
    statements = (
        f"mov.u32 {place}, {base};",
        f"rem.u32 {phase}, {count}, {stages};",
        f"mad.lo.u32 {place}, {phase}, {_MBARRIER_BYTES}, {place};",
        f"div.u32 {phase}, {count}, {stages};",
        f"and.b32 {phase}, {phase}, 1;",
        f"add.u32 {count}, {count}, 1;",
        f"{name}:",
        f"mbarrier.try_wait.parity.shared::cta.b64 {name}_done, [{place}+{mbarrier.offset}], {phase};",
        f"@!{name}_done bra {name};",
    )
    return step(
        Remedy.MBARRIER_WAIT,
        at,
        f"insert a wait on {subject} at {base}+{mbarrier.offset} before {short_name(at)}",
        f"add {spelling(Remedy.MBARRIER_WAIT, at, '')}",
        edits.on_entry(listing.owners[index], *declarations),
        edits.before(at, *statements),
    )
