"""Which branches depend on what. Each answer ignores the order of instructions, and so errs towards yes."""

from collections import defaultdict
from collections.abc import Iterable

from unrace.ir import ops
from unrace.repair import roles
from unrace.repair.listing import Listing, names

_CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")


def waiting_loops(listing: Listing) -> list[int]:
    """The backward branches of loops whose end depends on memory, a barrier's state or the time."""
    observed = [name for op in listing.body if _observes(listing, op) for name in op.results]
    undecided = _branches_on(listing, [*observed, *_CLOCKS])
    backward = [index for index, targets in listing.targets.items() if any(each <= index for each in targets)]
    return [index for index in backward if undecided & _cycle(listing, index)]


def _observes(listing: Listing, op: ops.Op) -> bool:
    if isinstance(op, ops.Load) and roles.is_arithmetic(op):
        return all(op.address.base != parameter.name for parameter in listing.kernel.params)
    return not (roles.is_arithmetic(op) or isinstance(op, ops.Exchange))


def _branches_on(listing: Listing, sources: Iterable[str]) -> set[int]:
    """The branches, returns and exits whose direction is computed from these registers."""
    feeds: dict[str, list[str]] = defaultdict(list)
    for op in listing.body:
        for name in names(*op.inputs, op.guard):
            feeds[name] += op.results
    reached, queue = set(), list(sources)
    for name in queue:
        if name not in reached:
            reached.add(name)
            queue += feeds[name]
    leaving = listing.where(lambda op: isinstance(op, ops.Branch | ops.Exit))
    return {index for index in leaving if reached & {*names(listing[index].guard, *listing[index].inputs)}}


def _cycle(listing: Listing, branch: int) -> set[int]:
    """The natural loop of a backward branch: what reaches it without passing its target."""
    heads = [listing[each] for each in listing.targets[branch]]
    inside = set(listing.walk(branch, heads.__contains__, backwards=True))
    return {branch} | inside & set(listing.walk(branch, lambda _: False))
