"""Waits that may complete an asynchronous operation before a later access."""

from collections.abc import Iterator
from dataclasses import replace

from unrace.ptx.syntax import Address
from unrace.repair import edits, roles
from unrace.repair.listing import Listing
from unrace.repair.placing import opening, unguarded
from unrace.repair.steps import Remedy, Step, insertion, replacement, short_name, spelling, step

_MAX_PENDING_GROUPS = 8


def waits(listing: Listing, first: int, second: int) -> Iterator[tuple[Step, int]]:
    """Each wait, with the instruction that it stands at. The latest place comes first: it stalls least."""
    operation, path = listing[first], listing.between(first, second)
    releases = [index for index in reversed(path) if roles.is_release(listing[index])][:2]
    releases += listing.nearest(first, roles.is_release)[:1]
    places = list(dict.fromkeys([opening(listing, second), *releases]))
    if kind := roles.group_kind(operation):
        for index in listing.nearest(first, kind.is_wait)[:2]:
            yield from ((each, index) for each in _stricter(listing, index))
        yield from ((_group_wait(listing, kind, first, second, index), index) for index in places)
    elif operation.opcode.startswith(("tcgen05.ld", "tcgen05.st")):
        wait = f"tcgen05.wait::{operation.parts[1]}.sync.aligned;"
        yield insertion(Remedy.TENSOR_MEMORY_WAIT, operation, "after", wait), first
    elif mbarrier := _completing_mbarrier(listing, first):
        yield from ((_mbarrier_wait(listing, mbarrier, index), index) for index in places)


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
    frees_source = kind is roles.BULK and "shared" in listing[second].opcode
    wait = kind.wait + ".read" * frees_source
    counts = [
        insertion(Remedy.GROUP_WAIT, listing[index], "before", *commit, f"{wait} {count};")
        for count in range(_MAX_PENDING_GROUPS)
    ]
    return replace(counts[0], cheaper=tuple(counts[1:]))


def _completing_mbarrier(listing: Listing, index: int) -> str | None:
    if listing[index].parts[0] == "tcgen05":
        index = next(
            iter(listing.nearest(index, lambda each: each.opcode.startswith("tcgen05.commit"))), index
        )
    if not any(part.startswith("mbarrier::") for part in listing[index].parts):
        return None
    addresses = [each for each in listing[index].operands if isinstance(each, Address)]
    return listing.fixed_address(index, addresses[-1])


def _mbarrier_wait(listing: Listing, mbarrier: str, index: int) -> Step:
    """A wait for the next phase each time that it is reached."""
    at = listing[index]
    name = f"unrace_wait_{at.span[0]}"
    return step(
        Remedy.MBARRIER_WAIT,
        at,
        f"insert a wait on the mbarrier at {mbarrier} before {short_name(at)}",
        f"add {spelling(Remedy.MBARRIER_WAIT, at, '')}",
        edits.on_entry(
            listing.owners[index],
            f".reg .pred {name}_done;",
            f".reg .b32 {name}_phase;",
            f"mov.b32 {name}_phase, 0;",
        ),
        edits.before(
            at,
            f"{name}: mbarrier.try_wait.parity.shared::cta.b64 {name}_done, {mbarrier}, {name}_phase;",
            f"@!{name}_done bra {name};",
            f"xor.b32 {name}_phase, {name}_phase, 1;",
        ),
    )
