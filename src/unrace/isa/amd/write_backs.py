"""`buffer_wbl2` counts in `vmcnt`, and the stores that it writes back are out only once a wait covers it.

LLVM's memory model for these targets asks for that wait. Before its pull request 178316, LLVM dropped it
where no load or store was in flight.
"""

from unrace.isa.amd.decode import AmdInstruction
from unrace.isa.amd.listing import AmdProgram
from unrace.isa.amd.opcodes import MAX_VMCNT, Kind


def is_store(instruction: AmdInstruction) -> bool:
    return instruction.opcode.startswith(("global_store", "buffer_store", "flat_store"))


def signals(instruction: AmdInstruction) -> bool:
    """Whether another workgroup could take it for a flag. An atomic on floats is none."""
    if is_store(instruction):
        return "sc1" in instruction.text.split()
    is_float = instruction.opcode.endswith(("_f32", "_f64", "f16"))
    return bool(instruction.kind & Kind.VMEM) and "_atomic_" in instruction.opcode and not is_float


def before_it_ends(program: AmdProgram, write_back: int) -> set[int]:
    """What can run while it is in flight."""
    youngest: dict[int, int] = {}
    stack = [(at, 0) for at in program.successors(write_back)]
    while stack:
        position, later = stack.pop()
        each = program.instructions[position]
        is_covered = each.vm_keeps is not None and each.vm_keeps <= later
        if not is_covered and later < youngest.get(position, MAX_VMCNT):
            youngest[position] = later
            later += bool(each.kind & Kind.VMEM and not each.kind & Kind.FLAT)
            stack += ((following, later) for following in program.successors(position))
    return set(youngest)
