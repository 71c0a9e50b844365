"""Operations that touch memory before the thread goes on, and the fences that order them."""

from dataclasses import dataclass, field
from typing import Literal

from unrace.ir.operands import Address, Operand
from unrace.ir.ops.base import Op, Operands, Order, Scope, StateSpace


@dataclass(eq=False, slots=True)
class MemoryOp(Op):
    """Each thread touches `elements` values of `type` at its own address."""

    space: StateSpace
    reaches_peers: bool  # a shared address may name another CTA of the cluster
    order: Order
    scope: Scope  # of a strong operation
    type: str
    element_bytes: int
    elements: int
    address: Address
    # On AMD: the lanes of a wave, whose accesses take effect in program order and need no alignment.
    lockstep: int = field(default=0, kw_only=True)
    queued: bool = field(default=False, kw_only=True)  # in flight until a Drain of Queue.LDS
    multimem: bool = field(default=False, kw_only=True)  # the address stands for memory on several GPUs

    @property
    def size_bytes(self) -> int:
        return self.element_bytes * self.elements


@dataclass(eq=False, slots=True)
class Load(MemoryOp):
    destinations: Operands
    non_coherent: bool = False  # through a cache that never sees this kernel's writes
    skips_l1: bool = False


@dataclass(eq=False, slots=True)
class Store(MemoryOp):
    values: Operands


@dataclass(eq=False, slots=True)
class Atomic(MemoryOp):
    """`update` is add, min, max, and, or, xor, inc, dec, exch or cas. A reduction has no `destinations`."""

    update: str
    values: Operands
    destinations: Operands = ()

    @property
    def is_float(self) -> bool:
        return "f" in self.type


@dataclass(eq=False, slots=True)
class SurfaceAccess(Op):
    """The first coordinate runs along a row. It counts bytes if there is a `size_bytes`, and else texels."""

    action: Literal["load", "store", "reduce"]
    size_bytes: int | None
    surface: Operand
    coordinates: Operands


@dataclass(eq=False, slots=True)
class Fill(Op):
    """Zeroes `size` bytes of shared memory."""

    address: Address
    size: Operand


@dataclass(eq=False, slots=True)
class MatrixTransfer(Op):
    """ldmatrix and stmatrix. Each of a warp's first `rows` lanes gives the address of a 16-byte row."""

    writes: bool
    space: StateSpace
    shape: str
    matrices: int
    transposed: bool
    formats: tuple[str, ...]
    address: Address
    registers: Operands

    @property
    def rows(self) -> int:
        return self.matrices * (16 if self.shape == "m16n16" else 8)


@dataclass(eq=False, slots=True)
class FragmentTransfer(Op):
    """wmma.load and wmma.store: a warp moves `lines` of `length` elements, `stride` elements apart."""

    writes: bool
    space: StateSpace
    matrix: str  # a, b, c or d
    shape: tuple[int, int, int]
    row_major: bool
    type: str
    element_bits: int
    lines: int
    length: int
    address: Address
    registers: Operands
    stride: Operand


@dataclass(eq=False, slots=True)
class MemoryFence(Op):
    """A fence that is limited to mbarrier initialisations, or to shared memory, says so."""

    order: Order
    scope: Scope
    only_inits: bool = False
    only_shared: bool = False
    sequential: bool = False  # it is sequentially consistent
    leaves_stores: bool = False  # plain stores to global memory may stay in a cache
    only_waits: bool = False  # an AMD wave's wait for its own accesses, which touches no cache


@dataclass(eq=False, slots=True)
class AsyncProxyFence(Op):
    """Orders the generic and the async proxy in `space`; GENERIC means in all."""

    space: StateSpace


@dataclass(eq=False, slots=True)
class TensorMapFence(Op):
    """Releases edits to every tensor map, or acquires the one at `acquires`."""

    scope: Scope
    acquires: Address | None = None
