"""The instruction table. To add an instruction, write its rule and name it here."""

import re
from collections.abc import Callable, Iterator
from enum import IntEnum

from unrace.checker.rules import exchanges as warps
from unrace.checker.rules import registers
from unrace.checker.rules.asynchronous import copies, tcgen05, tensor_maps, wgmma
from unrace.checker.rules.barriers import grid_control, mbarriers
from unrace.checker.rules.barriers import named as barriers
from unrace.checker.rules.memory import fences, loads, stores
from unrace.checker.slicing.lowering import Lowering
from unrace.ir.program import results_of
from unrace.isa.ptx.syntax import Address, Instruction

Rule = Callable[[Lowering, Instruction], None]


class Meeting(IntEnum):
    """What an instruction that a warp runs together does for its threads, beyond its own effect."""

    NONE = 0
    CONVERGES = 1  # earlier reads have their values, but nothing is promised about writes
    ORDERS = 2


MEETINGS = dict.fromkeys(("shfl", "vote", "elect", "match", "redux"), Meeting.CONVERGES)
MEETINGS |= dict.fromkeys(("mma", "wmma", "movmatrix"), Meeting.ORDERS)

# What an instruction does to memory and synchronisation.
EFFECTS: dict[str, Rule] = {
    "ld": loads.lower_load,
    "ldu": loads.lower_load,
    "ldmatrix": stores.lower_matrix_transfer,
    "stmatrix": stores.lower_matrix_transfer,
    "wmma": stores.lower_fragment_transfer,
    "st": stores.lower_store,
    "atom": stores.lower_atomic,
    "red": stores.lower_atomic,
    "bar": barriers.lower_barrier,
    "barrier": barriers.lower_barrier,
    "mbarrier": mbarriers.lower_mbarrier,
    "fence": fences.lower_fence,
    "membar": fences.lower_fence,
    "cp": copies.lower_copy,
    "tensormap": tensor_maps.lower_edit,
    "wgmma": wgmma.lower_wgmma,
    "tcgen05": tcgen05.lower_tcgen05,
    "setmaxnreg": grid_control.lower_register_move,
    "griddepcontrol": grid_control.lower_dependency,
    "clusterlaunchcontrol": grid_control.lower_work_request,
}
# How its result is computed, where that is more than arithmetic on registers.
RESULTS: dict[str, Rule] = {
    "ld": loads.lower_loaded_value,
    "ldu": loads.lower_loaded_value,
    "atom": stores.lower_atomic_value,
    "clusterlaunchcontrol": grid_control.lower_work_query,
    **dict.fromkeys(("shfl", "vote", "elect", "match", "redux", "activemask"), warps.lower_exchange),
}
_WITHOUT_EFFECT = frozenset(
    """abs activemask add addc alloca and applypriority bfe bfi bfind bmsk bra brev brkpt brx clz cnot
    copysign cos createpolicy cvt cvta discard div dp2a dp4a elect ex2 exit fma fns getctarank isspacep
    istypep lg2 lop3 mad mad24 madc mapa match max min mma mov movmatrix mul mul24 multimem nanosleep
    neg not or pmevent popc prefetch prefetchu prmt rcp redux rem ret rsqrt sad selp set setp shf shfl
    shl shr sin slct sqrt stackrestore stacksave sub subc suld suq sured sust szext tanh testp tex tld4
    trap txq vote xor""".split()  # noqa: SIM905
)
_PLAIN_ARITHMETIC = re.compile(
    r"(?!.*(?:sync|aligned|shared|global|bar|cta|cluster|mem)).*\.(?:[bsuf]|bf)\d+(?:x\d)?"
)


def effects(lowering: Lowering) -> Iterator[tuple[int, Rule]]:
    """Each position that may have an effect, with its rule."""
    body = lowering.program.body
    for name, positions in lowering.program.by_name.items():
        if name in EFFECTS:
            yield from ((position, EFFECTS[name]) for position in positions)
        elif name not in _WITHOUT_EFFECT:
            yield from ((position, lower_unknown) for position in positions if _could_matter(body[position]))


def lower_result(lowering: Lowering, instruction: Instruction) -> None:
    RESULTS.get(instruction.parts[0], registers.lower_value)(lowering, instruction)


def lower_unknown(lowering: Lowering, instruction: Instruction) -> None:
    reason = f"there is no rule for the instruction {instruction.opcode}"
    if instruction.parts[0] == "call":
        target = next((operand for operand in instruction.operands if isinstance(operand, str)), "")
        reason = f"this call cannot be followed: its target {target} is external, indirect or recursive"
    registers.lower_undecided(lowering, reason)


def _could_matter(instruction: Instruction) -> bool:
    """An unknown instruction that only takes registers to a register is arithmetic."""
    touches_memory = any(isinstance(operand, Address) for operand in instruction.operands)
    return (
        touches_memory or not results_of(instruction) or not _PLAIN_ARITHMETIC.fullmatch(instruction.opcode)
    )
