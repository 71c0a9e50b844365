"""Where threads can be made to wait for one another, whatever the launch's sizes and data.

A check shows that a barrier is reached by all its threads in one launch. That carries over to every size
only if each branch around it is the same for all those threads, or depends on the thread's index alone.
"""

from collections import defaultdict
from enum import Enum, auto
from functools import cache

from unrace.ir import ops
from unrace.ir.flow import Flow
from unrace.ir.ops import Op, Order
from unrace.isa.ptx.inlining import inlined
from unrace.repair import roles
from unrace.repair.listing import Listing, names

# What a value depends on: these, and the names of parameters. All but the first two vary with the launch.
THREAD, CTA, DATA = "the thread", "the CTA", "data"
Causes = frozenset[str]
_SPECIAL_CAUSES = {
    ("%tid", "%laneid", "%lanemask", "%warpid"): {THREAD},
    ("%cluster_ctarank", "%cluster_ctaid"): {CTA},
    ("%ctaid",): {CTA, DATA},
    ("%nctaid", "%clusterid", "%nclusterid", "%smid", "%dynamic_smem_size"): {DATA},
    ("%clock", "%globaltimer"): {THREAD, DATA},
}
_JOINS_A_WARP = (ops.WarpgroupMma, ops.WarpMma, ops.MatrixTransfer, ops.TensorTransfer, ops.WarpBarrier)


class Team(Enum):
    """The threads that must all come to a step."""

    WARP = auto()
    ROLE = auto()  # the warps that a barrier with a count is for
    CTA = auto()
    CLUSTER = auto()


class Convergence:
    """Works on the kernel with its calls inlined. An operation of the listing stands for all its copies."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._program = inlined(listing.module, listing.kernel)
        self._flow = Flow(self._program)
        self._copies: dict[tuple[int, int], list[int]] = defaultdict(list)
        for position, op in enumerate(self._program.body):
            self._copies[op.span].append(self._flow.block_of[position])
        self._around = cache(self._branches_around)
        self._causes: dict[str, Causes] = defaultdict(frozenset)
        self._spread()

    def steering(self) -> Causes:
        """All that any branch or guard depends on."""
        return frozenset().union(*(self._decided_by(op) for op in self._program.body))

    def depth(self, index: int) -> int:
        """How many branches on the thread can go round an operation."""
        return sum(THREAD in self._deciding(branch) for branch in self._enclosing(index))

    def splits(self, team: Team, index: int) -> list[Op]:
        """The branches that may, at some size, keep part of the team from an operation for a while."""
        flow, found = self._flow, []
        for block in self._copies[self._listing[index].span]:
            branches = (each for each in sorted(self._around(block)) if self._may_split(team, each, block))
            found += [flow.last(each) for each in branches]
        return found

    def gathers(self, team: Team, index: int) -> bool:
        """A device function may have callers in other kernels, which were not checked."""
        listing = self._listing
        is_shared = not listing.owners[index].is_kernel and len(listing.module.kernels) > 1
        return not is_shared and not self.splits(team, index)

    def exits_release_a_barrier(self) -> bool:
        """Whether threads that leave early, at some size, must be gone before the others can go on."""
        flow = self._flow
        waits = (at for at, op in self._program.find(ops.NamedBarrier) if op.threads == 0)
        branches = {branch for at in waits for branch in self._around(flow.block_of[at])}
        return any(THREAD in (causes := self._deciding(each)) and _varies(causes) for each in branches)

    def has_fixed_footprint(self, index: int) -> bool:
        """Whether the same threads touch the same bytes whenever this access runs, at any size."""
        op = self._listing[index]
        address = getattr(op, "address", None)
        choices = (self._decided_by(op), *map(self._deciding, self._enclosing(index)))
        is_masked = any(THREAD in causes and _varies(causes) for causes in choices)
        return address is not None and not is_masked and not _varies(self._of(*names(address)))

    def runs_in_step(self, index: int, other: int) -> bool:
        """Whether the same branches on sizes and data decide how often two operations run."""

        def deciders(at: int) -> set[object]:
            guard = {self._listing[at].guard} if _varies(self._decided_by(self._listing[at])) else set()
            return {each for each in self._enclosing(at) if _varies(self._deciding(each))} | guard

        return deciders(index) == deciders(other)

    def _may_split(self, team: Team, branch: int, block: int) -> bool:
        causes = self._deciding(branch)
        if THREAD not in causes and not (team is Team.CLUSTER and CTA in causes):
            return False
        if team in (Team.WARP, Team.ROLE) and not _varies(causes):
            return False
        return not (self._has_precedent(team, branch) or self._others_only_leave(team, branch, block))

    def _has_precedent(self, team: Team, branch: int) -> bool:
        """The kernel's own barriers show that this branch keeps the team together."""
        body, flow = self._program.body, self._flow
        sides = [
            flow.reach([side], lambda each: each != flow.joins[branch]) for side in flow.successors[branch]
        ]
        meeting = [
            side for side in sides if any(_gathers(team, body[at]) for b in side for at in flow.positions(b))
        ]
        # Whole-CTA barriers on two sides may be one barrier that two roles reach from different places.
        return bool(meeting) if team in (Team.WARP, Team.ROLE) else len(meeting) == 1

    def _others_only_leave(self, team: Team, branch: int, block: int) -> bool:
        """A barrier with no count does not wait for threads that have exited."""
        body, flow = self._program.body, self._flow
        sides = [flow.reach([side], lambda _: True) for side in flow.successors[branch]]
        others = [side for side in sides if block not in side]
        rest = (body[at] for side in others for each in side for at in flow.positions(each))
        is_idle = all(roles.is_arithmetic(op) or isinstance(op, ops.Branch | ops.Exit) for op in rest)
        return team is not Team.ROLE and len(others) == len(sides) - 1 and is_idle

    def _enclosing(self, index: int) -> set[int]:
        return {branch for block in self._copies[self._listing[index].span] for branch in self._around(block)}

    def _branches_around(self, block: int) -> frozenset[int]:
        found, queue = set(), list(self._flow.controllers[block])
        for branch in queue:
            if branch not in found:
                found.add(branch)
                queue += self._flow.controllers[branch]
        return frozenset(found)

    def _deciding(self, branch: int) -> Causes:
        return self._decided_by(self._flow.last(branch))

    def _decided_by(self, op: Op) -> Causes:
        return self._of(*names(op.guard, op.index if isinstance(op, ops.Branch) else None))

    def _of(self, *registers: str) -> Causes:
        return frozenset().union(*(self._causes[each] for each in registers))

    def _spread(self) -> None:
        """A register depends on its writers' inputs, and on the branches that choose among its writers."""
        program, flow = self._program, self._flow
        feeds: dict[str, set[str]] = defaultdict(set)
        for register, positions in program.writers.items():
            writers = [program.body[at] for at in positions]
            paths = [self._around(flow.block_of[at]) for at in positions]
            choosers = [flow.last(each) for each in frozenset.union(*paths) - frozenset.intersection(*paths)]
            for op in writers + choosers:
                for source in names(*op.inputs, op.guard):
                    feeds[source].add(register)
            self._causes[register] = frozenset().union(*map(_own_causes, writers))
        for name in feeds.keys() - program.writers.keys():
            self._causes[name] = self._given_causes(name)
        queue = list(self._causes)
        for source in queue:
            for register in feeds[source]:
                if not self._causes[source] <= self._causes[register]:
                    self._causes[register] |= self._causes[source]
                    queue.append(register)

    def _given_causes(self, name: str) -> Causes:
        if any(name == parameter.name for parameter in self._program.params):
            return frozenset([name])
        if name.startswith("%ntid") and "reqntid" not in self._program.directives:
            return frozenset([DATA])
        return frozenset().union(
            *(causes for stems, causes in _SPECIAL_CAUSES.items() if name.startswith(stems))
        )


def _varies(causes: Causes) -> bool:
    return bool(causes - {THREAD, CTA})


def _own_causes(op: Op) -> set[str]:
    """What a result depends on besides the operation's inputs."""
    if isinstance(op, ops.Exchange):
        return {THREAD} if op.kind in ("elect", "active_mask") else set()
    if roles.is_arithmetic(op):
        return set()
    if isinstance(op, ops.Load) and op.order is Order.WEAK and op.space is not ops.StateSpace.LOCAL:
        return {DATA} if op.space is ops.StateSpace.GLOBAL else {DATA, CTA}
    return {DATA, CTA} if isinstance(op, ops.NamedBarrier) else {DATA, CTA, THREAD}


def _gathers(team: Team, op: Op) -> bool:
    if isinstance(op, ops.NamedBarrier):
        fits = {Team.WARP: op.aligned, Team.ROLE: op.threads != 0, Team.CTA: op.threads == 0}
        return fits.get(team, False)
    if isinstance(op, ops.WarpBarrier) and op.members not in (-1, 0xFFFFFFFF):
        return False
    if team is Team.ROLE:
        return isinstance(op, ops.WarpgroupMma)
    return isinstance(op, _JOINS_A_WARP) if team is Team.WARP else isinstance(op, ops.ClusterWait)
