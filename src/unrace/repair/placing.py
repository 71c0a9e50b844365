"""Where a step can stand, and when one that is already there can move instead."""

from unrace.ir import ops
from unrace.repair import edits, roles
from unrace.repair.edits import Edit, Place
from unrace.repair.listing import Listing, Test
from unrace.repair.steps import Remedy, Step, insertion, replacement, short_name, spelling, step

MAX_PLACES = 4


def opening(listing: Listing, index: int) -> int:
    """The wgmma.fence that opens a wgmma's burst: ptxas serialises a burst that other work interrupts."""
    if roles.group_kind(listing[index]) is not roles.WGMMA:
        return index
    fences = listing.nearest(index, lambda op: isinstance(op, ops.WarpgroupFence), backwards=True)
    return fences[0] if fences and index in listing.straight_run(fences[0]) else index


def moved_or_inserted(listing: Listing, remedy: Remedy, index: int, place: Place, *statements: str) -> Step:
    """An equal statement moves down only past what it cannot have been ordering, so any launch allows it."""
    at = listing[index]
    passes: Test = roles.is_plain_access if remedy is Remedy.PROXY_FENCE else roles.is_group_wait
    nearest = index if place == "after" else index - 1
    for position in range(nearest, -1, -1):
        old = listing[position]
        if position < index and next(listing.straight_run(position), None) is None:
            break
        if position < nearest and (listing.source(position),) == statements:
            description = f"move `{statements[0]}` from line {old.ptx_line} to just {place} {short_name(at)}"
            advice = (
                f"put here what now stands at line {old.location.line}: {spelling(remedy, at, statements[0])}"
            )
            return step(
                remedy, at, description, advice, edits.replacing(old), Edit(at.span, place, statements)
            )
        if not (passes(old) or roles.is_arithmetic(old)):
            break
    return insertion(remedy, at, place, *statements)


def unguarded(listing: Listing, remedy: Remedy, index: int) -> Step:
    old = listing.source(index)
    return replacement(
        remedy, listing[index], old, old[old.index(listing[index].opcode) :], "let every thread run it"
    )
