"""What each address can point into, judged from the code alone."""

from collections import defaultdict
from functools import cached_property

from unrace.ir.program import Program, items_of
from unrace.isa.ptx.syntax import Address, Instruction

# A root is a parameter with an offset in it, a variable, or one of these.
Root = tuple[str, int]
SHARED: Root = ("<shared>", 0)
LOCAL: Root = ("<local>", 0)
PARAM: Root = ("<param>", 0)
LOADED: Root = ("<loaded>", 0)

_WINDOWS = {"shared": SHARED, "local": LOCAL, "param": PARAM}
# The operands through which a pointer passes on to the result.
_CARRIERS = {
    "mov": (1,),
    "add": (1, 2),
    "sub": (1,),
    "mad": (3,),
    "selp": (1, 2),
    "and": (1, 2),
    "or": (1, 2),
}
_CARRIERS |= {"xor": (1, 2), "cvta": (1,), "mapa": (1,), "min": (1, 2), "max": (1, 2), "cvt": (1,)}
_MAX_STEPS_TO_A_PARAMETER = 16
_STORES = ("st", "atom", "red", "multimem", "tensormap")


def space_of(instruction: Instruction) -> str:
    """The first state space that the opcode names; "" for a generic address."""
    for part in instruction.parts[1:]:
        if (space := part.partition("::")[0]) in ("shared", "global", "local", "param", "const"):
            return space
    return ""


def address_of(instruction: Instruction, which: int = 0) -> Address:
    return [operand for operand in instruction.operands if isinstance(operand, Address)][which]


def global_operands(instruction: Instruction) -> list[tuple[Address, bool]]:
    """The addresses that may be in global memory, and whether each is written."""
    addresses = [operand for operand in instruction.operands if type(operand) is Address]
    name = instruction.parts[0]
    if not addresses or name in ("tcgen05", "mbarrier", "ldmatrix", "stmatrix", "clusterlaunchcontrol"):
        return []
    if name == "cp":
        if "global" not in instruction.parts or len(addresses) < 2:
            return []
        return [(addresses[0], True) if space_of(instruction) == "global" else (addresses[1], False)]
    writes = name in _STORES or "store" in instruction.parts
    return [(addresses[0], writes)] if space_of(instruction) in ("global", "") else []


class Pointers:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._roots: dict[str, frozenset[Root]] = {}

    def roots(self, name: str | None) -> frozenset[Root]:
        if name is None:
            return frozenset()
        if name not in self._roots:
            self._solve(name)
        return self._roots[name]

    def may_be(self, address: Address, window: Root) -> bool:
        """Whether a generic address can lie in shared or local memory."""
        if not self.program.has("cvta." + window[0].strip("<>")) and not self._names_window(address, window):
            return False
        return bool(self.roots(address.base) & {window, LOADED})

    @cached_property
    def global_accesses(self) -> list[tuple[int, Address, bool]]:
        """Position, address and whether it is written."""
        names = ("ld", "ldu", "cp", "wmma", "prefetch", "fence", *_STORES)
        return [
            (index, address, writes)
            for name in names
            for index in self.program.by_name.get(name, ())
            for address, writes in global_operands(self.program.body[index])
        ]

    @cached_property
    def used_as_addresses(self) -> set[Root]:
        return {root for _, address, _ in self.global_accesses for root in self.roots(address.base)}

    @cached_property
    def converted(self) -> set[Root]:
        """The roots that the code itself converts to global addresses."""
        conversions = (self.program.body[index] for index in self.program.by_name.get("cvta", ()))
        found = (self.roots(str(c.operands[-1])) for c in conversions if c.parts[1:3] == ("to", "global"))
        return {root for roots in found if len(roots) == 1 for root in roots}

    def _names_window(self, address: Address, window: Root) -> bool:
        variable = self.program.variables.get(address.base or "")
        return variable is not None and _WINDOWS.get(variable.space) == window

    def _solve(self, name: str) -> None:
        """Finds the registers that feed `name`, then spreads their roots forward until nothing changes."""
        found: dict[str, set[Root]] = {}
        feeds: dict[str, list[str]] = defaultdict(list)
        stack = [name]
        while stack:
            register = stack.pop()
            if register in found:
                continue
            if register in self._roots:
                found[register] = set(self._roots[register])
                continue
            found[register], carriers = self._origins(register)
            for carrier in carriers:
                feeds[carrier].append(register)
            stack += carriers
        stack = [register for register, roots in found.items() if roots]
        while stack:
            register = stack.pop()
            for fed in feeds[register]:
                if not found[register] <= found[fed]:
                    found[fed] |= found[register]
                    stack.append(fed)
        self._roots.update((register, frozenset(roots)) for register, roots in found.items())

    def _origins(self, register: str) -> tuple[set[Root], list[str]]:
        if variable := self.program.variables.get(register):
            return {(register, 0), _WINDOWS.get(variable.space, (register, 0))}, []
        roots: set[Root] = set()
        carriers: list[str] = []
        for index in self.program.writers.get(register, ()):
            instruction = self.program.body[index]
            name, operands = instruction.parts[0], instruction.operands
            if (
                name == "cvta"
                and "to" not in instruction.parts
                and space_of(instruction) in ("shared", "local")
            ):
                roots.add(_WINDOWS[space_of(instruction)])
            elif not instruction.opcode.endswith(("64", "128")) and "wide" not in instruction.parts:
                continue
            elif name == "ld":
                roots.add(self._loaded(instruction, register))
            elif name in _CARRIERS:
                for position in _CARRIERS[name]:
                    operand = operands[position] if position < len(operands) else 0
                    carrier = operand.base if isinstance(operand, Address) else operand
                    if isinstance(carrier, str):
                        carriers.append(carrier)
                    elif not isinstance(carrier, int):
                        roots.add(LOADED)  # put together from halves
        return roots, carriers

    def _loaded(self, load: Instruction, register: str) -> Root:
        place = self.parameter_place(address_of(load)) if space_of(load) in ("param", "") else None
        return (place[0], place[1] + 8 * items_of(load.operands[0]).index(register)) if place else LOADED

    def parameter_place(self, address: Address) -> Root | None:
        """The parameter and the offset in it, if the address is a constant one in parameter space."""
        name, offset = address.base or "", address.offset
        for _ in range(_MAX_STEPS_TO_A_PARAMETER):
            if name in self.program.variables:
                return (name, offset) if self.program.variables[name].space == "param" else None
            writers = [self.program.body[index] for index in self.program.writers.get(name, ())]
            if len(writers) != 1 or writers[0].parts[0] not in ("mov", "cvta", "add"):
                return None
            source, step, *_ = (*writers[0].operands[1:], 0, 0)
            if isinstance(source, Address):
                step, source = source.offset, source.base or ""
            if not isinstance(source, str) or not isinstance(step, int):
                return None
            name, offset = source, offset + step
        return None
