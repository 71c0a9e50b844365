"""Accesses to memory that lies on several GPUs (PTX ISA 9.7.9.14, 9.7.9.26 and 9.7.9.27)."""

from unrace.ir import ops
from unrace.ir.operands import Operand
from unrace.isa.ptx.decoding import copies, memory
from unrace.isa.ptx.decoding.modifiers import Binder, Modifiers, Unsupported

_PLAIN = {"ld_reduce": memory.load, "st": memory.store, "red": memory.reduction, "cp": copies.copy}
_NARROW_FLOATS = {"": "b8", "x2": "b16", "x4": "b32"}


def multimem(modifiers: Modifiers) -> Binder:
    """Each decodes as the plain instruction that touches the same bytes."""
    action = modifiers.required("|".join(_PLAIN))
    if action == "ld_reduce":
        modifiers.required(memory.UPDATE)
        modifiers.optional("acc::f(?:16|32)")
    if narrow := modifiers.optional("e(?:5m2|4m3)(?:x[24])?"):
        modifiers.left.append(_NARROW_FLOATS[narrow[4:]])
    if action != "cp":
        modifiers.optional("global")
        modifiers.left += ["global", modifiers.optional("cta|cluster|gpu|sys") or "sys"]
    elif not {"bulk", "bulk_group"} <= {*modifiers.left}:
        raise Unsupported
    plain = _PLAIN[action](modifiers)

    def bind(*operands: Operand) -> ops.Op:
        op = plain(*operands)
        if not isinstance(op, ops.MemoryOp | ops.BulkCopy):
            raise TypeError
        op.multimem = True
        return op

    return bind
