"""What each address can point into, judged from the code alone."""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from unrace.ir import ops
from unrace.ir.operands import Address, Operand
from unrace.ir.ops import StateSpace
from unrace.ir.program import Program

# A root is a parameter with an offset in it, a variable, or one of these.
Root = tuple[str, int]
SHARED: Root = ("<shared>", 0)
LOCAL: Root = ("<local>", 0)
PARAM: Root = ("<param>", 0)
LOADED: Root = ("<loaded>", 0)

_WINDOWS = {"shared": SHARED, "local": LOCAL, "param": PARAM}
# The arguments through which a pointer passes on to the result.
_CARRIERS = dict.fromkeys(("add", "selp", "and", "or", "xor", "min", "max"), slice(0, 2))
_CARRIERS |= dict.fromkeys(("sub", "cvta", "mapa", "cvt"), slice(0, 1)) | {"mad": slice(2, 3)}
_MAX_STEPS_TO_A_PARAMETER = 16


class GlobalAccess(NamedTuple):
    position: int
    address: Address
    writes: bool


def global_address(op: ops.Op) -> tuple[Address, bool] | None:
    """The address that may be in global or constant memory, and whether it is written."""
    match op:
        case ops.Load(space=StateSpace.CONST):
            return op.address, False
        case ops.MemoryOp() | ops.FragmentTransfer() | ops.TensorMapEdit():
            writes = op.writes if isinstance(op, ops.FragmentTransfer) else not isinstance(op, ops.Load)
            return (op.address, writes) if op.space in (StateSpace.GLOBAL, StateSpace.GENERIC) else None
        case ops.AsyncCopy() | ops.BulkCopy(from_space=StateSpace.GLOBAL):
            return op.source, False
        case ops.TensorMapPublish() | ops.BulkCopy(to_space=StateSpace.GLOBAL):
            return op.destination, True
        case ops.TensorMapFence(acquires=Address() as address):
            return address, False
    return None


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
        if window not in self._generic_windows and not self._names_window(address, window):
            return False
        return bool(self.roots(address.base) & {window, LOADED})

    @cached_property
    def global_accesses(self) -> list[GlobalAccess]:
        kinds = (ops.Compute, ops.Move)
        positions = (at for kind, found in self.program.by_type.items() if kind not in kinds for at in found)
        found = ((at, global_address(self.program.body[at])) for at in sorted(positions))
        return [GlobalAccess(at, *access) for at, access in found if access]

    @cached_property
    def escapes(self) -> set[ops.Op]:
        """The stores that can put a generic pointer to shared or local memory into some memory."""
        stores = (op for _, op in self.program.find(ops.MemoryOp) if isinstance(op, ops.Store | ops.Atomic))
        wide = (op for op in stores if op.element_bytes == 8) if self._generic_windows else ()
        return {op for op in wide if any(self.roots(str(value)) & {SHARED, LOCAL} for value in op.values)}

    @cached_property
    def used_as_addresses(self) -> set[Root]:
        return {root for access in self.global_accesses for root in self.roots(access.address.base)}

    @cached_property
    def converted(self) -> set[Root]:
        """The roots that the code itself converts to global addresses."""
        casts = (
            op for op in self._casts if op.operation.space is StateSpace.GLOBAL and not _makes_generic(op)
        )
        found = (self.roots(str(op.arguments[0])) for op in casts)
        return {root for roots in found if len(roots) == 1 for root in roots}

    def parameter_place(self, address: Address) -> Root | None:
        """The parameter and the offset in it, if the address is a constant one in parameter space."""
        name, offset = address.base or "", address.offset
        for _ in range(_MAX_STEPS_TO_A_PARAMETER):
            if name in self.program.variables:
                return (name, offset) if self.program.variables[name].space == "param" else None
            match self.program.written_by(name):
                case [ops.Move(values=terms)] | [ops.Compute(ops.Operation("cvta" | "add"), _, terms)]:
                    source, step, *_ = (*terms, 0, 0)
                case _:
                    return None
            if isinstance(source, Address):
                step, source = source.offset, source.base or ""
            if not isinstance(source, str) or not isinstance(step, int):
                return None
            name, offset = source, offset + step
        return None

    @cached_property
    def _kept_on_chip(self) -> dict[StateSpace, list[Operand]]:
        """The 64-bit values that are stored in shared and in local memory. A load may get any of them."""
        kept: dict[StateSpace, list[Operand]] = {StateSpace.SHARED: [], StateSpace.LOCAL: []}
        for _, store in self.program.find(ops.Store):
            if store.space in kept and store.element_bytes == 8 and store.type != "f64":
                kept[store.space] += store.values
        return kept

    @cached_property
    def _casts(self) -> list[ops.Compute]:
        return [op for _, op in self.program.find(ops.Compute) if op.operation.name == "cvta"]

    @cached_property
    def _generic_windows(self) -> set[Root | None]:
        """The state spaces into which the code makes generic addresses."""
        return {_WINDOWS.get(op.operation.space) for op in self._casts if _makes_generic(op)}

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
        carriers: list[Operand] = []
        widths = ("64", "32") if self.program.splits_pointers else ("64",)
        for op in self.program.written_by(register):
            if isinstance(op, ops.Compute):
                name, types, modifiers, space = op.operation[:4]
                if _makes_generic(op) and space in (StateSpace.SHARED, StateSpace.LOCAL):
                    roots.add(_WINDOWS[space])
                elif name in _CARRIERS and (types[-1].endswith(widths) or "wide" in modifiers):
                    carriers += op.arguments[_CARRIERS[name]]
            elif isinstance(op, ops.Load) and op.element_bytes == 8:
                roots.add(self._loaded(op, register))
                carriers += self._kept_on_chip.get(op.space, [])
            elif self.program.splits_pointers:
                carriers += _upper_half(op, register)
                roots |= {LOADED} if isinstance(op, ops.Load) and op.space is not StateSpace.PARAM else set()
            elif isinstance(op, ops.Move) and op.bits == 64:
                roots |= {LOADED} if len(op.values) > 1 else set()  # put together from halves
                carriers += _upper_half(op, register)
            elif isinstance(op, ops.Exchange) and op.kind == "shuffle" and op.destinations[0] == register:
                carriers += op.arguments[:1]
        names = (each.base if isinstance(each, Address) else each for each in carriers)
        return roots, [name for name in names if isinstance(name, str)]

    def _loaded(self, load: ops.Load, register: str) -> Root:
        may_be_parameter = load.space in (StateSpace.PARAM, StateSpace.GENERIC)
        place = self.parameter_place(load.address) if may_be_parameter else None
        return (place[0], place[1] + 8 * load.destinations.index(register)) if place else LOADED


def _upper_half(op: ops.Op, register: str) -> ops.Operands:
    if isinstance(op, ops.Move) and op.destinations[-1] == register:
        return op.values[-1:]
    return (op.value,) if isinstance(op, ops.LaneRead) else ()


def _makes_generic(op: ops.Compute) -> bool:
    return op.operation.name == "cvta" and "to" not in op.operation.modifiers
