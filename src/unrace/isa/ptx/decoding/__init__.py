"""Decodes PTX instructions to operations. To add an instruction, write its decoder and name it in DECODERS.

An opcode is taken apart once, into a function of its operands. What is not known here decodes to `Unknown`.
"""

from collections.abc import Callable
from functools import cache, partial

from unrace.ir import ops
from unrace.ir.operands import Address, Operand, Vector, items_of
from unrace.isa.ptx.decoding import (
    arithmetic,
    barriers,
    control,
    copies,
    images,
    memory,
    multimem,
    tensor_cores,
)
from unrace.isa.ptx.decoding.modifiers import Binder, Modifiers, Unsupported
from unrace.isa.ptx.syntax import Instruction
from unrace.model.errors import InputError

DECODERS: dict[str, Callable[[Modifiers], Binder]] = {
    **{name: partial(arithmetic.compute, name=name) for name in arithmetic.NAMES},
    "mov": arithmetic.move,
    "ld": memory.load,
    "ldu": partial(memory.load, uniform=True),
    "st": memory.store,
    "atom": memory.atomic,
    "red": memory.reduction,
    "ldmatrix": partial(memory.matrix_transfer, writes=False),
    "stmatrix": partial(memory.matrix_transfer, writes=True),
    "fence": memory.fence,
    "membar": partial(memory.fence, is_membar=True),
    "bar": partial(barriers.barrier, always_aligned=True),
    "barrier": partial(barriers.barrier, always_aligned=False),
    "mbarrier": barriers.mbarrier,
    "shfl": partial(barriers.exchange, kind="shuffle", modes="up|down|bfly|idx"),
    "vote": partial(barriers.exchange, kind="vote", modes="all|any|uni|ballot"),
    "match": partial(barriers.exchange, kind="match", modes="any|all"),
    "redux": partial(barriers.exchange, kind="reduce"),
    "elect": partial(barriers.exchange, kind="elect"),
    "activemask": partial(barriers.exchange, kind="active_mask"),
    "setmaxnreg": barriers.set_registers,
    "griddepcontrol": barriers.grid_dependency,
    "clusterlaunchcontrol": barriers.launch_control,
    "cp": copies.copy,
    "tensormap": copies.tensor_map,
    "mma": tensor_cores.warp_mma,
    "wmma": tensor_cores.wmma,
    "movmatrix": tensor_cores.transpose,
    "wgmma": tensor_cores.wgmma,
    "tcgen05": tensor_cores.tcgen05,
    "bra": control.branch,
    "brx": control.branch,
    "ret": partial(control.leave, returns=True),
    "exit": partial(control.leave, returns=False),
    "trap": lambda _: lambda *passed: ops.Trap(items_of(passed[0]) if passed else ()),
    "call": control.call,
    "prefetch": partial(control.hint, known="L[12]|tensormap|global|local|const|param"),
    "prefetchu": partial(control.hint, known="L1"),
    "applypriority": partial(control.hint, known="global"),
    "nanosleep": partial(control.hint, known="u32"),
    "pmevent": partial(control.hint, known="mask"),
    "brkpt": control.hint,
    "createpolicy": partial(
        control.opaque, known=r"range|fractional|cvt|global|b64|L2(?:::evict_\w+)?", meaning="cache policy"
    ),
    "discard": memory.discard,
    "multimem": multimem.multimem,
    **dict.fromkeys(("alloca", "stacksave"), partial(control.opaque, known="u32|u64", meaning="stack")),
    "stackrestore": partial(control.hint, known="u32|u64"),
    "tex": images.texture,
    "tld4": images.texture,
    "suld": partial(images.surface, action="load"),
    "sust": partial(images.surface, action="store"),
    "sured": partial(images.surface, action="reduce"),
    "istypep": partial(control.opaque, known="texref|samplerref|surfref"),
    **dict.fromkeys(("txq", "suq"), partial(control.opaque, known=r"\w+")),  # every query is of a constant
}
# Their first operand is read, though it is a register.
_NO_RESULT = (ops.Branch, ops.Hint, ops.WarpBarrier, ops.TensorFree, ops.Trap, ops.Call, ops.NamedBarrier)
_MALFORMED = (TypeError, ValueError, LookupError, StopIteration)


def decode(instruction: Instruction, source_name: str) -> ops.Op:
    """The targets of a `brx.idx` are the name of its table, which only its function can resolve."""
    parts, operands = instruction.parts, instruction.operands
    if parts[-1] == "b128":
        parts, operands = _split_wide(parts, operands)
    try:
        op = _binder(parts)(*operands)
    except _MALFORMED as error:
        place = f"{source_name}:{instruction.ptx_line}"
        raise InputError(f"{place}: {instruction.opcode} has malformed modifiers or operands") from error
    op.opcode, op.guard, op.negated = instruction.opcode, instruction.guard, instruction.negated
    op.location, op.ptx_line, op.span = instruction.location, instruction.ptx_line, instruction.span
    written, op.inputs = _written_and_read(op, operands)
    op.results = tuple([name for name in written if type(name) is str and name != "_"])
    return op


@cache
def _binder(parts: tuple[str, ...]) -> Binder:
    modifiers, opcode = Modifiers(parts[1:]), ".".join(parts)
    reason = f"there is no rule for the instruction {opcode}"
    try:
        binder = DECODERS[parts[0]](modifiers)
        if not modifiers.left:
            return binder
        reason = f"there is no rule for the modifier .{modifiers.left[0]} of {opcode}"
    except (KeyError, Unsupported):
        pass
    return lambda *_: ops.Unknown(reason)


def _written_and_read(op: ops.Op, operands: ops.Operands) -> tuple[ops.Operands, ops.Operands]:
    if isinstance(op, ops.Compute):
        return op.destinations, op.arguments
    if isinstance(op, _NO_RESULT):
        if isinstance(op, ops.Call):
            return op.destinations, op.arguments
        if not (isinstance(op, ops.NamedBarrier) and op.reduction):
            return (), operands
    elif isinstance(op, ops.TensorTransfer) and not op.writes:
        return op.registers, (op.address,)
    if not operands or isinstance(operands[0], Address | int):
        return (), operands
    return items_of(operands[0]), operands[1:]


def _split_wide(parts: tuple[str, ...], operands: ops.Operands) -> tuple[tuple[str, ...], ops.Operands]:
    """A 128-bit register becomes a pair of 64-bit ones."""

    def halves(operand: Operand) -> Operand:
        return Vector((operand + ".low", operand + ".high")) if isinstance(operand, str) else operand

    if "query_cancel" in parts:
        return parts, (*operands[:-1], *map(halves, operands[-1:]))
    wide = {"mov": 2, "ld": 2, "ldu": 2, "st": 2, "atom": 3 + ("cas" in parts)}.get(parts[0])
    if wide is None:
        return parts, operands
    return (*parts[:-1], "v2", "b64"), (*map(halves, operands[:wide]), *operands[wide:])
