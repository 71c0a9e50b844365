"""Matrix products, and Blackwell's tensor memory."""

from dataclasses import dataclass

from unrace.ir.operands import Address, Operand
from unrace.ir.ops.barriers import MbarrierOp
from unrace.ir.ops.base import Op, Operands


@dataclass(eq=False, slots=True)
class WarpMma(Op):
    """mma and wmma.mma: `d = a * b + c`, all in one warp's registers. `types` are in the opcode's order.

    `extras` holds the sparsity metadata and selector, and then the block scales.
    """

    is_wmma: bool
    shape: tuple[int, int, int]
    types: tuple[str, ...]
    layouts: tuple[str, ...]
    sparse: bool
    modifiers: tuple[str, ...]
    d: Operands
    a: Operands
    b: Operands
    c: Operands
    extras: Operands


@dataclass(eq=False, slots=True)
class Transpose(Op):
    """movmatrix: an 8 by 8 matrix across a warp's registers."""

    destination: Operand
    source: Operand


@dataclass(eq=False, slots=True)
class WarpgroupFence(Op):
    """Orders a warpgroup's register accesses before its next MMAs."""


@dataclass(eq=False, slots=True)
class WarpgroupMma(Op):
    """wgmma. `a` is a descriptor or a Vector of registers; `b` a descriptor. `types` are D's, A's, B's."""

    shape: tuple[int, int, int]
    types: tuple[str, ...]
    element_bytes: int
    modifiers: tuple[str, ...]
    accumulator: Operands
    a: Operand
    b: Operand
    sparsity: Operands  # metadata and selector, if it is sparse
    accumulates: Operand
    signs: Operands  # of A and B
    transposed: tuple[bool, bool]


@dataclass(eq=False, slots=True)
class TensorAllocate(Op):
    """The first column's address is stored at `address`, in shared memory."""

    paired: bool
    address: Address
    columns: Operand


@dataclass(eq=False, slots=True)
class TensorFree(Op):
    paired: bool
    address: Operand
    columns: Operand


@dataclass(eq=False, slots=True)
class TensorRelinquish(Op):
    """The CTA will allocate no more."""


@dataclass(eq=False, slots=True)
class TensorTransfer(Op):
    """tcgen05.ld and st. `second_half` is the column offset of a 16x32bx2's other half."""

    writes: bool
    shape: str
    repeats: int
    packed: bool
    reduction: tuple[str, ...]  # the modifiers of tcgen05.ld.red
    address: Address
    registers: Operands
    second_half: int | None


@dataclass(eq=False, slots=True)
class TensorMma(Op):
    """tcgen05.mma. `a` is a descriptor, or an Address in tensor memory.

    `extras` holds what follows `accumulates`: a scale for D, or a mask of zero columns.
    """

    paired: bool
    kind: str
    weight_stationary: bool
    modifiers: tuple[str, ...]
    d: Address
    a: Operand
    b: Operand
    metadata: Address | None
    descriptor: Operand
    scales: tuple[Address, ...]
    disabled_lanes: Operands
    accumulates: Operand
    extras: Operands


@dataclass(eq=False, slots=True)
class TensorCopy(Op):
    """tcgen05.cp, from the matrix that `descriptor` names."""

    paired: bool
    shape: str
    multicast: str | None
    formats: tuple[str, ...]
    address: Address
    descriptor: Operand


@dataclass(eq=False, slots=True)
class TensorShift(Op):
    """tcgen05.shift: rows of 32 bytes move down one lane."""

    paired: bool
    address: Address


@dataclass(eq=False, slots=True)
class TensorCommit(MbarrierOp):
    """Arrives once the thread's earlier MMAs and copies have finished."""

    multicast: Operand | None
