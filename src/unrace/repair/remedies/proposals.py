"""What might remove a finding, cheapest first. These are only proposals: the checker decides."""

from collections.abc import Iterator

from unrace.ir import ops
from unrace.ir.ops import Op
from unrace.model.results import Finding
from unrace.repair import roles
from unrace.repair.convergence import Convergence
from unrace.repair.edits import Place
from unrace.repair.listing import Listing
from unrace.repair.placing import MAX_PLACES
from unrace.repair.remedies import fences
from unrace.repair.remedies.barriers import Barriers
from unrace.repair.remedies.waits import commits, ring_waits, stricter_waits, waits
from unrace.repair.steps import Proposal, Remedy, replacement

_ORDERED = (ops.MemoryOp, ops.MbarrierArrive, ops.MbarrierWait, ops.ClusterArrive)


class Remedies:
    """Proposals for the findings of one kernel."""

    def __init__(self, listing: Listing, convergence: Convergence, *, has_cluster: bool) -> None:
        self._listing = listing
        self._convergence = convergence
        self._barriers = Barriers(listing, convergence, has_cluster=has_cluster)

    def propose(self, finding: Finding) -> Iterator[Proposal]:
        if finding.code == "exit-while-in-use":
            yield self._barriers.at_exits()
        elif finding.code == "peer-not-started":
            yield self._barriers.at_start()
        elif finding.accesses[:1] and finding.accesses[0].opcode[:1].isupper():
            yield from self._for_machine_code(finding)
        elif finding.kind != "hang" and (pair := self._closest_pair(finding)):
            if finding.code.startswith("missing-proxy-fence"):
                yield from fences.proxy_fences(self._listing, *pair)
            elif finding.code == "missing-tensor-map-fence":
                yield from fences.tensor_map_fences(self._listing, *pair)
            else:
                yield from self._orderings(finding, *pair)

    def _for_machine_code(self, finding: Finding) -> Iterator[Proposal]:
        """The assembler chose the registers and the write, so only the wgmma has a place in the PTX."""
        index = self._listing.find(finding.accesses[0].ptx_line, "wgmma.mma_async")
        if index is not None:
            yield from ((wait,) for wait, _ in stricter_waits(self._listing, roles.WGMMA, index))

    def _closest_pair(self, finding: Finding) -> tuple[int, int] | None:
        """The last of the first accesses and the first of the second ones: a step between them serves all."""
        if len(finding.accesses) < 2:
            return None
        listing, (earlier, later) = self._listing, finding.accesses[:2]
        lines = [(earlier.ptx_line, later.ptx_line), *finding.ptx_pairs]
        found = [(listing.find(a, earlier.opcode), listing.find(b, later.opcode)) for a, b in lines]
        pairs = [(a, b) for a, b in found if a is not None and b is not None]
        if not pairs:
            return None
        if listing.reaches(*pairs[0][::-1]) and not listing.reaches(*pairs[0]):
            pairs = [
                (b, a) for a, b in pairs
            ]  # Whichever thread ran first, the program's order is the other.
        firsts, seconds = ({listing[pair[side]] for pair in pairs} for side in (0, 1))
        first, second = pairs[0]
        second = next(iter(listing.nearest(first, seconds.__contains__)), second)
        return next(iter(listing.nearest(second, firsts.__contains__, backwards=True)), first), second

    def _orderings(self, finding: Finding, first: int, second: int) -> Iterator[Proposal]:
        completions = list(waits(self._listing, self._convergence, first, second))
        yield from self._strengthened(first, second)
        yield from ((commit,) for commit in commits(self._listing, first))
        # A wait that is there already only needs a barrier after it, and that costs less than another wait.
        yield from ((wait,) for wait, _ in completions if wait.edits[-1].place == "replace")
        yield from self._barriers.between(finding, first, second)
        yield from ((wait,) for wait, _ in completions if wait.edits[-1].place != "replace")
        yield from ((wait,) for wait in ring_waits(self._listing, self._convergence, first, second))
        for wait, index in completions:
            place: Place = "before" if wait.edits[-1].place == "before" else "after"
            yield from ((wait, barrier) for barrier in self._barriers.beside(finding, index, place))

    def _strengthened(self, first: int, second: int) -> Iterator[Proposal]:
        """Synchronisation that is already there, in a form that carries no order."""
        listing = self._listing
        weak = {index: found for index, each in enumerate(listing.body) if (found := _stronger(each))}
        for index in sorted(weak, key=lambda index: min(abs(index - first), abs(index - second)))[
            :MAX_PLACES
        ]:
            weaker, stronger, advice = weak[index]
            new = listing.with_opcode(index, listing[index].opcode.replace(weaker, stronger))
            yield (replacement(Remedy.BARRIER, listing[index], listing.source(index), new, advice),)


def _stronger(op: Op) -> tuple[str, str, str] | None:
    """A modifier of this operation, the one that adds order in its place, and the advice."""
    if isinstance(op, _ORDERED) and op.order is ops.Order.RELAXED and ".relaxed" in op.opcode:
        reads = isinstance(op, ops.Load | ops.MbarrierWait)
        order = "acq_rel" if isinstance(op, ops.Atomic) and op.results else "acquire" if reads else "release"
        return ".relaxed", f".{order}", f"use {order} order here: relaxed carries no data"
    if isinstance(op, ops.Drain) and op.queue is ops.Queue.BULK_READS:
        return ".read", "", "wait until the store has landed, not only until its source is read"
    if isinstance(op, ops.NamedBarrier) and not op.waits:
        return ".arrive", ".sync", "wait at this barrier: an arrival does not"
    return None
