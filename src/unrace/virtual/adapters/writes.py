"""Which of a kernel's parameters it may write through, so that stale contents reach no later launch."""

from collections import defaultdict
from collections.abc import Iterator

from unrace.ir.operands import Address, Operand, Vector
from unrace.isa.ptx.syntax import Function, Instruction

_STORES = {"st", "red", "atom", "multimem"}
_LOCAL_SPACES = ("shared", "local", "param")


def written_parameters(kernel: Function) -> set[int]:
    """The positions of the parameters that can reach the address of a global store, on any path."""
    sources: defaultdict[str, set[str]] = defaultdict(set)
    pending: list[str] = []
    for instruction in kernel.body:
        if _writes_global(instruction):
            pending += _names(next(each for each in instruction.operands if isinstance(each, Address)))
        elif instruction.parts[0] == "call" or instruction.opcode.startswith(("st.param", "st.local")):
            pending += (name for operand in instruction.operands for name in _names(operand))
        elif instruction.operands and (instruction.parts[0] != "ld" or "param" in instruction.opcode):
            destination, *others = instruction.operands
            for name in _names(destination):
                sources[name].update(source for operand in others for source in _names(operand))
    reached = set()
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            pending += sources[name]
    return {position for position, parameter in enumerate(kernel.params) if parameter.name in reached}


def _writes_global(instruction: Instruction) -> bool:
    spaces = [part for part in instruction.parts if part.startswith((*_LOCAL_SPACES, "global"))]
    if instruction.parts[0] == "cp":
        return "prefetch" not in instruction.parts and spaces[:1] == ["global"]
    return instruction.parts[0] in _STORES and spaces in ([], ["global"])


def _names(operand: Operand) -> Iterator[str]:
    members = operand.items if isinstance(operand, Vector) else [getattr(operand, "base", operand)]
    return (member for member in members if isinstance(member, str))
