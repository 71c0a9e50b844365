"""Asynchronous copies, their tensor maps, and the groups in which asynchronous work is waited for."""

from dataclasses import dataclass
from enum import Enum, auto

from unrace.ir.operands import Address, Operand
from unrace.ir.ops.barriers import MbarrierOp
from unrace.ir.ops.base import Op, Operands, Scope, StateSpace


class Queue(Enum):
    """A kind of asynchronous work that is waited for in order."""

    COPIES = auto()
    BULK = auto()
    BULK_READS = auto()  # only the reading half of bulk copies
    WGMMA = auto()
    TENSOR_LOADS = auto()
    TENSOR_STORES = auto()
    LDS = auto()  # AMD's reads and writes of shared memory; its loads into it are COPIES


@dataclass(eq=False, slots=True)
class Commit(Op):
    """Closes a group."""

    queue: Queue


@dataclass(eq=False, slots=True)
class Drain(Op):
    """Waits until at most `keep` groups are pending. With `uncommitted`, for work in no group too."""

    queue: Queue
    keep: int = 0
    uncommitted: bool = False


@dataclass(eq=False, slots=True)
class AsyncCopy(Op):
    """cp.async. `limit` is how many bytes it reads, or a predicate that says none; the rest are zeros."""

    destination: Address
    source: Address
    size_bytes: int
    limit: Operand | None
    lockstep: int = 0  # as in MemoryOp


@dataclass(eq=False, slots=True)
class CopyArrive(MbarrierOp):
    """Arrives once the thread's earlier cp.async have finished. If it `counts`, the init allowed for it."""

    counts: bool


@dataclass(eq=False, slots=True)
class BulkCopy(Op):
    """With a `mode`, the address in global memory names a tensor map, and has the tile's coordinates."""

    to_space: StateSpace
    from_space: StateSpace
    reaches_peers: bool  # the destination may be another CTA's
    mode: str | None  # tile, tile::gather4, tile::scatter4, or a form of im2col
    paired: bool  # the barrier may be in the other CTA of the destination's pair
    reduction: str | None
    type: str | None  # of a reduction with no tensor map
    destination: Address
    source: Address
    size: Operand = 0
    barrier: Address | None = None
    multicast: Operand | None = None
    byte_mask: Operand | None = None
    im2col_offsets: Operands = ()
    multimem: bool = False  # the destination stands for memory on several GPUs


@dataclass(eq=False, slots=True)
class RemoteStore(MbarrierOp):
    """st.async and red.async: each thread's bytes count on a barrier in the CTA that they go to."""

    reduction: str | None
    type: str
    size_bytes: int
    address: Address
    values: Operands


@dataclass(eq=False, slots=True)
class TensorMapEdit(Op):
    space: StateSpace
    field: str
    address: Address
    dimension: int
    value: Operand


@dataclass(eq=False, slots=True)
class TensorMapPublish(Op):
    """A warp copies a map from shared to global memory, and releases it."""

    scope: Scope
    destination: Address
    source: Address
