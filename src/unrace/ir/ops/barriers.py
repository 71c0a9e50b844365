"""Operations by which threads wait for one another, or for the launch around them."""

from dataclasses import dataclass
from typing import Literal

from unrace.ir.operands import Address, Operand
from unrace.ir.ops.base import Op, Operands, Order, Scope


@dataclass(eq=False, slots=True)
class NamedBarrier(Op):
    """`threads` of 0 means the whole CTA. With a `reduction`, each thread's `vote` goes into `result`."""

    waits: bool
    aligned: bool
    reduction: Literal["popc", "and", "or"] | None
    number: Operand
    threads: Operand = 0
    vote: Operand = 0
    result: Operand = "_"


@dataclass(eq=False, slots=True)
class WarpBarrier(Op):
    members: Operand


@dataclass(eq=False, slots=True)
class ClusterArrive(Op):
    order: Order
    aligned: bool


@dataclass(eq=False, slots=True)
class ClusterWait(Op):
    aligned: bool


@dataclass(eq=False, slots=True)
class MbarrierOp(Op):
    reaches_peers: bool
    barrier: Address


@dataclass(eq=False, slots=True)
class MbarrierInit(MbarrierOp):
    count: Operand


@dataclass(eq=False, slots=True)
class MbarrierInvalidate(MbarrierOp):
    pass


@dataclass(eq=False, slots=True)
class MbarrierArrive(MbarrierOp):
    """Each thread first `expects` bytes, then `lands` bytes and makes `arrivals`. `state` gets the phase."""

    order: Order
    scope: Scope
    arrivals: Operand = 0
    expects: Operand = 0
    lands: Operand = 0
    state: Operand = "_"
    drops: bool = False
    must_not_complete: bool = False


@dataclass(eq=False, slots=True)
class MbarrierWait(MbarrierOp):
    """Tests once whether the phase has ended. `phase` is a parity, or an arrival's state."""

    order: Order
    scope: Scope
    by_parity: bool
    phase: Operand
    result: Operand


@dataclass(eq=False, slots=True)
class SetRegisters(Op):
    increases: bool
    count: int


@dataclass(eq=False, slots=True)
class GridWait(Op):
    """Blocks until the grids that this one depends on have finished."""


@dataclass(eq=False, slots=True)
class LaunchDependents(Op):
    """Lets the next grid start."""


@dataclass(eq=False, slots=True)
class TryCancel(MbarrierOp):
    """Asks for the work of a cluster that has not started. The 16-byte answer lands at `address`."""

    multicasts: bool
    address: Address


@dataclass(eq=False, slots=True)
class QueryCancel(Op):
    """Reads the answer: the first CTA's index along `axes`, or with no axes whether there is one."""

    axes: tuple[int, ...]
    destinations: Operands
    answer: Operands
