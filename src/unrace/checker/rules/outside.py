"""What reaches outside the launch: calls that are not inlined, textures, and other GPUs.

A callee may do anything (PTX ISA 9.7.12.5), so the result is incomplete, unless its code touches only its own
registers and stack. An external function of numbers is assumed to be like that. The runtime's printf, malloc
and free touch none of the kernel's memory. A multimem address (9.7.9.14) is checked as one buffer of this
GPU.

It can miss: a race on the text that printf reads, and whatever the stated assumptions leave out.
"""

from unrace.checker.rules.registers import lower_undecided
from unrace.checker.slicing.lowering import Lowering
from unrace.ir import ops
from unrace.ir.operands import Operand

_RUNTIME = ("vprintf", "malloc", "free")


def lower_call(lowering: Lowering, op: ops.Call) -> None:
    if op.target == "external" and op.callee in _RUNTIME:
        return
    if op.target == "pure" and op.passes_scalars and op.destinations:
        lowering.machine.assume(f"the recursion in {op.callee} comes to an end")
    elif op.target == "external" and _is_function_of_numbers(lowering, op):
        lowering.machine.assume(
            f"the external function {op.callee} neither synchronises nor writes memory that threads share"
        )
    else:
        kind = "recursive or too deep" if op.target in ("pure", "defined") else op.target
        lower_undecided(lowering, f"this call cannot be followed: its target {op.callee} is {kind}")


def _is_function_of_numbers(lowering: Lowering, op: ops.Call) -> bool:
    """One with no result or no argument can only be there for its effect."""
    if not (op.passes_scalars and op.destinations and op.arguments):
        return False
    return not any(_may_be_pointer(lowering, argument) for argument in op.arguments)


def _may_be_pointer(lowering: Lowering, operand: Operand, depth: int = 4) -> bool:
    for writer in lowering.program.written_by(operand) if isinstance(operand, str) else ():
        match writer:
            case ops.Move(bits=bits) if bits < 64:
                continue
            case ops.Move(values=(value,)) if depth and value not in lowering.program.variables:
                if not _may_be_pointer(lowering, value, depth - 1):
                    continue
            case ops.Load(type="f64") | ops.Compute(ops.Operation(types=("f64", *_))):
                continue
        if lowering.kernel.pointers.roots(str(operand)):
            return True
    return False


def lower_opaque(lowering: Lowering, op: ops.Opaque) -> None:
    if op.meaning == "texture" and lowering.kernel.written:
        lowering.machine.assume("textures show no memory that the kernel writes")


def lower_multimem(lowering: Lowering, op: ops.MemoryOp | ops.BulkCopy) -> None:
    """A flag that is set through one address and awaited through another would pass for a hang."""
    lowering.machine.assume("a multimem address overlaps no other buffer, and other GPUs are not checked")
    signals = isinstance(op, ops.Store | ops.Atomic) and op.order is not ops.Order.WEAK
    readers = (each for _, each in lowering.program.find(ops.Load, ops.Atomic) if each.results)
    if signals and any(each.order is not ops.Order.WEAK and not each.multimem for each in readers):
        lower_undecided(lowering, "this may set a flag on several GPUs, and they are not modelled")
