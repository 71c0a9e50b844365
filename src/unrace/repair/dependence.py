"""Which branches depend on what. Each answer ignores the order of instructions, and so errs towards yes."""

from collections import defaultdict
from collections.abc import Iterable

from unrace.repair import roles
from unrace.repair.listing import Listing, names, results

_THREAD_IDS = ("%tid.x", "%tid.y", "%tid.z", "%tid", "%laneid", "%warpid")
_CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")
_REGISTER_EXCHANGES = ("shfl", "vote", "elect", "redux")


def branches_on(listing: Listing, sources: Iterable[str]) -> set[int]:
    """The branches, returns and exits whose direction is computed from these registers."""
    feeds: dict[str, list[str]] = defaultdict(list)
    for instruction in listing.body:
        for name in names(*instruction.operands[1:], instruction.guard):
            feeds[name] += results(instruction)
    reached, queue = set(), list(sources)
    for name in queue:
        if name not in reached:
            reached.add(name)
            queue += feeds[name]
    leaving = listing.where(lambda each: each.parts[0] in ("bra", "brx", "ret", "exit"))
    return {index for index in leaving if reached & {*names(listing[index].guard, *listing[index].operands)}}


def divergence(listing: Listing) -> list[int]:
    """For each instruction, how many branches on the thread's id can go round it on the way to their join."""
    elected = (name for each in listing.body if each.parts[0] == "elect" for name in results(each))
    depths = [0] * len(listing.body)
    for branch in branches_on(listing, [*_THREAD_IDS, *elected]):
        sides = [_forward_reach(listing, side) for side in listing.successors(branch)]
        if len(sides) > 1:
            for index in set.union(*sides) - set.intersection(*sides):
                depths[index] += 1
    return depths


def _forward_reach(listing: Listing, start: int) -> set[int]:
    reached = {start}
    for index in range(start, len(listing.body)):
        if index in reached:
            reached.update(each for each in listing.successors(index) if each > index)
    return reached


def waiting_loops(listing: Listing) -> list[int]:
    """The backward branches of loops whose end depends on memory, a barrier's state or the time."""
    observed = [
        name
        for each in listing.body
        if not (roles.is_arithmetic(each) or each.parts[0] in _REGISTER_EXCHANGES)
        or (each.opcode.startswith("ld.param") and not _reads_kernel_parameter(listing, each.operands[1:]))
        for name in results(each)
    ]
    undecided = branches_on(listing, [*observed, *_CLOCKS])
    backward = [index for index, targets in listing.targets.items() if any(each <= index for each in targets)]
    return [index for index in backward if undecided & _cycle(listing, index)]


def _reads_kernel_parameter(listing: Listing, operands: tuple) -> bool:
    return {*names(*operands)} <= {parameter.name for parameter in listing.kernel.params}


def _cycle(listing: Listing, branch: int) -> set[int]:
    """The natural loop of a backward branch: what reaches it without passing its target."""
    heads = [listing[each] for each in listing.targets[branch]]
    inside = set(listing.walk(branch, heads.__contains__, backwards=True))
    return {branch} | inside & set(listing.walk(branch, lambda _: False))
