"""What went wrong, still in terms of events."""

from dataclasses import dataclass
from enum import StrEnum

from unrace.model.threads import Indices, ThreadMask
from unrace.ordering.events import Event
from unrace.ordering.trace import Position, Trace


class Rule(StrEnum):
    RACE = "race"  # two conflicting accesses are in no order
    FENCE = "fence"  # they are in order, but in two proxies with no fence between
    PEER_NOT_STARTED = "peer-not-started"  # a peer's memory is touched before the peer is known to run
    BEFORE_GRID_WAIT = "before-grid-wait"  # a global access can precede griddepcontrol.wait
    RELEASED_EARLY = "released-early"  # a flag announces a bulk store that has not landed
    STALE_READ = "stale-read"  # a non-coherent load follows a write to its bytes
    WAIT_MAY_BE_LAPPED = "wait-may-be-lapped"  # the next phase can end before a wait has passed
    MAY_SEE_EARLIER_ROUND = "may-see-earlier-round"  # a wait can pass on an earlier phase
    MAY_JOIN_EARLIER_ROUND = "may-join-earlier-round"  # an arrival can count towards an earlier round
    ROUND_MAY_END_EARLY = "round-may-end-early"  # a phase can end before its bytes are expected
    BARRIER_OVERWRITTEN = "barrier-overwritten"  # an mbarrier's bytes were used for data
    OUTLIVES_OWNER = "outlives-owner"  # an access can outlast the CTA whose memory it touches
    ONLY_A_COMMIT_IS_LEFT = "only-a-commit-is-left"  # the same, of a commit whose work is known to be over


class Relaxation(StrEnum):
    """A more lenient reading of the trace than the manual's."""

    ACQUIRE = "every read of a flag acquires it"
    SCOPE = "every scope is the whole GPU"
    MBARRIER_SCOPE = "the scopes of mbarrier operations cover the cluster"


@dataclass(eq=False, slots=True)
class Fault:
    """`second` ran at `position` with nothing to order it after `first`.

    `rule` is what was broken. The masks hold the threads at fault. `issuer_knows` says that the threads
    that issued `first` had seen it finish.
    """

    rule: Rule
    first: Event | None
    second: Event
    trace: Trace
    position: Position
    first_mask: ThreadMask = 0
    second_mask: ThreadMask = 0
    issuer_knows: bool = False
    ordered_if: Relaxation | None = None  # under which these very accesses would not race
    is_one_of_many: bool = False  # the rest of its trace was not read
    pairs: Indices | None = None  # between clusters: the numbers of all pairs that overlap in the same way


class TooLarge(Exception):
    """The trace has more distinct accesses than the check can hold."""


class TooManyFaults(Exception):
    """A crowd races, each with every other. The trace is worth reading only up to `position`."""

    def __init__(self, position: Position) -> None:
        self.position = position
