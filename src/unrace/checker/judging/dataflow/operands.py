"""Which registers carry data into and out of each operation."""

from collections.abc import Iterable

from unrace.ir import ops
from unrace.ir.operands import Address, Operand, Scalar, Vector, items_of
from unrace.ir.ops import Op


def operands_of(op: Op) -> list[Scalar]:
    """In the order that its rule takes them. An address stands for its base, and comes first."""
    listed: Iterable[Operand | None]
    match op:
        case ops.Move():
            listed = op.values
        case ops.Compute() | ops.WaveMma():
            listed = op.arguments
        case ops.Exchange():
            listed = *op.arguments, op.members
        case ops.Store() | ops.Atomic() | ops.RemoteStore():
            listed = op.address, *op.values
        case ops.MatrixTransfer() | ops.FragmentTransfer() | ops.TensorTransfer():
            listed = op.address, *op.registers * op.writes
        case ops.AsyncCopy():
            listed = op.destination, op.source, op.size_bytes if op.limit is None else op.limit
        case ops.BulkCopy():
            listed = op.destination, op.source, op.size, *op.destination.coordinates, *op.source.coordinates
        case ops.WarpMma():
            listed = *op.a, *op.b, *op.c, *op.extras
        case ops.WarpgroupMma():
            listed = op.accumulates, op.b, *op.accumulator, op.a, *op.sparsity
        case ops.TensorMma():
            listed = op.accumulates, op.descriptor
        case _:
            listed = op.inputs
    items = (item for operand in listed if operand is not None for item in items_of(operand))
    return [
        item.base or 0 if isinstance(item, Address) else item
        for item in items
        if not isinstance(item, Vector)
    ]


def destinations_of(op: Op) -> tuple[Operand, ...]:
    """With `_` for what is discarded."""
    return op.destinations if isinstance(op, ops.Move | ops.Load | ops.Exchange) else op.results
