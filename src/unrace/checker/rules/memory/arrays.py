"""Which variable in shared or local memory an address was made from, and whether it stays inside it.

Rule: pointer arithmetic may not leave its array (CUDA C++ follows C++ here). ptxas places the variables as it
likes, so what lies next to one is not defined. It can miss a stray between two parts of one variable: members
of a struct, pieces of dynamic shared memory, or arrays in one stack frame. An address that has passed through
memory is checked only against the whole allocation.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from unrace.checker.kernel import Kernel
from unrace.ir import ops
from unrace.ir.operands import Address, Operand, names_in
from unrace.model.threads import Indices
from unrace.plumbing.names import demangled

# What a register was made from: some variables, none, or (with this among them) no telling which.
Origins = frozenset[str]
_UNCLEAR = frozenset(["?"])
_KEEP_THE_ARRAY = {"cvt": slice(1), "cvta": slice(1), "mapa": slice(1), "mad": slice(2, 3)}
_KEEP_THE_ARRAY |= dict.fromkeys(("add", "sub", "and", "or", "xor"), slice(2))
_CHOOSE = ("selp", "min", "max")


class Array(NamedTuple):
    name: str
    start: int
    end: int

    def stray(self, address: int, size: int, element_bytes: int) -> str:
        """Says where an access of `size` bytes leaves it."""
        first = (
            address if address < self.start else max(address, self.end - (self.end - address) % element_bytes)
        )
        index, length = (first - self.start) // element_bytes, (self.end - self.start) // element_bytes
        if element_bytes == 1 or size % element_bytes:
            return f"byte {first - self.start} of {self.name}, which has {self.end - self.start}"
        return f"index {index} of {self.name}, which has {length} elements of {element_bytes} bytes"


class Arrays:
    """The variables of one state space, which lie between `whole.start` and `whole.end`."""

    def __init__(self, kernel: Kernel, space: str, whole: Array) -> None:
        self.program, self.whole, offsets = kernel.program, whole, kernel.arguments.offsets
        self._arrays = {
            name: Array(_plain_name(name, whole), start, start + size if size else max(start, whole.end))
            for name, variable in self.program.variables.items()
            if variable.space == space and name in offsets
            for start, size in [(offsets[name], variable.size_bytes)]
        }
        self._origins: dict[str, Origins] = {name: frozenset([name]) for name in self._arrays}

    def meant_by(self, address: Address | None) -> list[Array]:
        """An access must lie within one of these."""
        if len(self._arrays) == 1:
            return list(self._arrays.values())
        if address is None or address.base is None:
            return [self.whole]
        if address.base not in self._origins:
            self._solve(address.base)
        names = self._origins[address.base]
        return [self._arrays[name] for name in sorted(names)] if names and names != _UNCLEAR else [self.whole]

    def _solve(self, register: str) -> None:
        readers: dict[str, set[str]] = defaultdict(set)
        stack, cone = [register], set()
        while stack:
            if (name := stack.pop()) not in cone and name not in self._origins:
                cone.add(name)
                for source in (n for op in self.program.written_by(name) for n in _carriers(op)[1]):
                    readers[source].add(name)
                    stack.append(source)
        stack = sorted(cone)
        while stack:
            found = self._of_register(name := stack.pop())
            if found is not None and found != self._origins.get(name):
                self._origins[name] = found
                stack += readers[name]
        self._origins |= dict.fromkeys(cone - self._origins.keys(), _UNCLEAR)

    def _of_register(self, name: str) -> Origins | None:
        """None until something is known."""
        writers = self.program.written_by(name)
        return _either([self._of_result(op) for op in writers]) if writers else frozenset()

    def _of_result(self, op: ops.Op) -> Origins | None:
        name, carriers = _carriers(op)
        found = [self._origins.get(carrier) for carrier in carriers]
        if name in _CHOOSE:
            return _either(found + [frozenset()] * (len(found) < 2))
        if None in found:
            return None
        arrays = [each for each in found if each]
        is_difference = name == "sub" and any(map(self._origins.get, names_in(op.inputs[1])))
        return _UNCLEAR if len(arrays) > 1 or is_difference else arrays[0] if arrays else frozenset()


def first_stray(arrays: list[Array], starts: Indices, size: int) -> tuple[Array, int] | None:
    """The first piece that lies in none of them: the nearest array, and the piece's address."""
    outside = np.logical_and.reduce([(starts < each.start) | (starts + size > each.end) for each in arrays])
    if not outside.any():
        return None
    distances = np.array([np.maximum(each.start - starts, starts + size - each.end) for each in arrays])
    array, piece = np.unravel_index(distances[:, outside].argmin(), (len(arrays), int(outside.sum())))
    return arrays[array], int(starts[outside][piece])


def _either(alternatives: list[Origins | None]) -> Origins | None:
    known = {each for each in alternatives if each is not None}
    if len(known) > 1 and (frozenset() in known or _UNCLEAR in known):
        return _UNCLEAR
    return frozenset[str]().union(*known) if known else None


def _carriers(op: ops.Op) -> tuple[str, list[str]]:
    """What the operation is, and the registers through which an address passes to its result."""
    name = ""
    operands: tuple[Operand, ...] = ()
    match op:
        case ops.Move(values=(_,) as operands, destinations=(_,)):
            pass
        case ops.Exchange(kind="shuffle"):
            operands = op.arguments[:1]
        case ops.Compute(ops.Operation(name)):
            operands = op.arguments[slice(2) if name in _CHOOSE else _KEEP_THE_ARRAY.get(name, slice(0))]
        case _:
            operands = ()
    return name, [each for operand in operands for each in names_in(operand)]


def _plain_name(symbol: str, whole: Array) -> str:
    return whole.name if symbol.startswith("__local_depot") else f"`{demangled(symbol).rpartition('::')[2]}`"
