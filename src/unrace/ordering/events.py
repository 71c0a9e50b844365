"""What the threads of a launch do, as far as ordering is concerned. Events compare by identity."""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any, NamedTuple

from unrace.footprints.patterns import Pattern
from unrace.model.threads import WARP, ThreadMask


class Space(IntEnum):
    SHARED = auto()
    TENSOR = auto()
    MAPS = auto()
    GLOBAL = auto()


class Done(IntEnum):
    """What tells a thread that an access has finished."""

    AT_ONCE = auto()
    COPY_GROUP = auto()
    BULK_READ = auto()
    BULK_WRITE = auto()
    MMA_GROUP = auto()
    SIGNAL = auto()  # the Signal that carries it
    PIPE = auto()  # a later commit by its thread; such accesses also run in issue order
    TENSOR_LOAD = auto()
    TENSOR_STORE = auto()
    LDS_GROUP = auto()


class Role(IntEnum):
    DATA = auto()
    BARRIER_SETUP = auto()
    BARRIER_USE = auto()
    ALLOCATION = auto()


class Strength(IntEnum):
    WEAK = auto()
    VOLATILE = auto()  # races with another volatile access, but not with a strong one
    STRONG = auto()
    FLOAT_SUM = auto()  # strong, but the result depends on the order


class Reach(IntEnum):
    """The scope of a strong operation or a fence. One launch cannot tell the system's from the GPU's."""

    CTA = 0
    CLUSTER = 1
    GPU = 2


class Kind(NamedTuple):
    """The properties that an access has from its instruction. A `collective` one is its warp's as a whole."""

    space: Space
    writes: bool
    done: Done = Done.AT_ONCE
    async_proxy: bool = False
    role: Role = Role.DATA
    strength: Strength = Strength.WEAK
    collective: bool = False
    lockstep: int = 0  # on AMD, the lanes of a wave: their accesses take effect in program order
    reach: Reach = Reach.GPU  # of a strong access
    non_coherent: bool = False
    updates: bool = False  # a write that adds to what is there, and so reads it too

    @property
    def is_apart(self) -> bool:
        """Whether program order alone does not keep it in order with its own thread's accesses."""
        return self.done != Done.AT_ONCE or self.non_coherent

    @property
    def is_atomic_everywhere(self) -> bool:
        return self.strength == Strength.STRONG and self.reach == Reach.GPU


class Publishes(IntEnum):
    """What a signal hands on, besides the fact that the signaller got this far."""

    EVERYTHING = auto()  # a release: all that its threads know
    FENCED = auto()  # relaxed: only what an earlier fence released
    COPIES = auto()  # its threads' earlier cp.async
    PIPE = auto()  # its thread's earlier tcgen05 work, and all that it knows
    CARRIED = auto()  # the one asynchronous copy whose bytes it counts


class Channel(NamedTuple):
    """Something that threads signal and observe. Its `family` is "named", "cluster", "mbarrier" or "flag"."""

    family: str
    owner: int
    address: int


@dataclass(eq=False, slots=True)
class Event:
    """`origin` is the instruction. `mask` holds the threads of CTA `cta` that run it."""

    origin: Any
    cta: int
    mask: ThreadMask


@dataclass(eq=False, slots=True)
class Access(Event):
    """`owner` is the CTA whose memory it is. A `maybe` access depends on unknown data."""

    kind: Kind
    owner: int
    pattern: Pattern
    base: int
    maybe: bool = False


@dataclass(eq=False, slots=True)
class Meet(Event):
    """The threads of each warp wait for one another. Without `orders_writes` they only converge."""

    orders_writes: bool = True
    width: int = WARP
    shares_acquired: bool = False  # even so, they hand on what they know of other warps


@dataclass(eq=False, slots=True)
class Commit(Event):
    queues: tuple[Done, ...]


@dataclass(eq=False, slots=True)
class Drain(Event):
    """Wait until at most `keep` groups are pending; -1 waits for uncommitted accesses too.

    `only` narrows it to one instruction's accesses. A `maybe` wait counts only for `maybe` accesses.
    """

    queues: tuple[Done, ...]
    keep: int
    only: Any = None
    maybe: bool = False


@dataclass(eq=False, slots=True)
class ProxyFence(Event):
    """The acquiring half of a tensor-map fence names the map that it `acquires`."""

    spaces: tuple[Space, ...]
    maybe: bool = False
    acquires: Access | None = None


@dataclass(eq=False, slots=True)
class MemoryFence(Event):
    reach: Reach
    acquires: bool = True
    releases: bool = True
    sequential: bool = False
    inits_only: bool = False  # it covers only mbarrier.init
    shared_only: bool = False
    leaves_stores: bool = False  # it does not cover plain stores to global memory
    own_stores_within: int = 0  # if set, the only stores of its CTA that it releases are this many threads'


@dataclass(eq=False, slots=True)
class FlagWrite(Event):
    """A strong write that some read may observe."""

    channel: Channel
    reach: Reach
    releases: bool
    replaces: bool  # it is a store, which ends the chain of atomics before it
    accesses: tuple[Access, ...] = ()  # the write itself


@dataclass(eq=False, slots=True)
class FlagRead(Event):
    """A strong read. Unless it `observes`, its value is unused, so it may have seen no new write."""

    channel: Channel
    reach: Reach
    acquires: bool
    observes: bool = True
    is_atomic: bool = False


@dataclass(eq=False, slots=True)
class Signal(Event):
    """A contribution to a channel's current round."""

    channel: Channel
    publishes: Publishes
    use: Access | None = None  # the access to the barrier object itself
    carried: tuple[Access, ...] = ()  # the accesses whose completion it reports
    follows_round: bool = False  # an earlier round exists that it could fall into
    holds_open: bool = False  # it only delays the round, so it must precede an arrival or the expected bytes
    reach: Reach = Reach.CTA  # how far it must reach to get to the channel
    is_narrow: bool = False  # its scope does not reach that far
    twin: Access | None = None  # another barrier's use in the same instruction: to know one is to know both
    arrives: bool = False  # it lowers the pending count
    lands: bool = False  # it counts bytes


@dataclass(eq=False, slots=True)
class Flip(Event):
    """A round ends. If `unaided`, these threads ended it alone and so know that it has.

    If it `needed_bytes`, an arrival expected some.
    """

    channel: Channel
    unaided: bool = False
    needed_bytes: bool = False


@dataclass(eq=False, slots=True)
class Observe(Event):
    """A wait passes. If `follows_round`, an earlier round exists that it could mistake for this one."""

    channel: Channel
    acquires: bool = True
    use: Access | None = None
    follows_round: bool = False
    is_narrow: bool = False  # its scope leaves out the other CTAs


@dataclass(eq=False, slots=True)
class NeedsPeer(Event):
    """The threads must know that CTA `peer` has started."""

    peer: int


@dataclass(eq=False, slots=True)
class GridWait(Event):
    """The grids that this one depends on have finished."""


@dataclass(eq=False, slots=True)
class NeedsGridWait(Event):
    """A global access in a dependent launch."""
