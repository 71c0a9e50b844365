"""Fences that may make an earlier access visible to a later one in another proxy."""

from collections.abc import Iterator

from unrace.ir import ops
from unrace.ir.operands import Address
from unrace.repair import roles
from unrace.repair.listing import Listing, written
from unrace.repair.placing import moved_or_inserted, opening, unguarded
from unrace.repair.steps import Proposal, Remedy, insertion


def proxy_fences(listing: Listing, first: int, second: int) -> Iterator[Proposal]:
    for index in listing.between(first, second):
        if isinstance(listing[index], ops.AsyncProxyFence) and listing[index].guard:
            yield (unguarded(listing, Remedy.PROXY_FENCE, index),)
    is_shared = roles.state_space(listing[first]) is ops.StateSpace.SHARED
    # The writers' side of the barrier comes first: it is the side that CUTLASS fences.
    places = [*listing.nearest(first, roles.is_release)[:2], opening(listing, second)]
    for fence in ["fence.proxy.async.shared::cta;"] * is_shared + ["fence.proxy.async;"]:
        for index in places:
            yield (moved_or_inserted(listing, Remedy.PROXY_FENCE, index, "before", fence),)
        yield (insertion(Remedy.PROXY_FENCE, listing[first], "after", fence),)


def tensor_map_fences(listing: Listing, first: int, second: int) -> Iterator[Proposal]:
    fence, user = "fence.proxy.tensormap::generic", listing[second]
    for operand in user.inputs:
        if isinstance(operand, Address) and operand.coordinates:
            release = insertion(Remedy.TENSOR_MAP_FENCE, listing[first], "after", f"{fence}.release.gpu;")
            text = f"{listing.guard_text(second)}{fence}.acquire.gpu [{written(str(operand.base))}], 128;"
            acquire = insertion(Remedy.TENSOR_MAP_FENCE, user, "before", text)
            yield from ((acquire,), (release,), (release, acquire))
