"""What an operation reads and writes: registers, constants, addresses and variables."""

from dataclasses import dataclass
from typing import NamedTuple


class Location(NamedTuple):
    file: str
    line: int


# A str names a register or a variable (`!p` if negated, `_` if discarded). Floats are held as their bits.
Scalar = str | int


class Address(NamedTuple):
    """`[base + offset]`; tensor copies add `coordinates`. `base` is None for a bare number."""

    base: str | None
    offset: int = 0
    coordinates: tuple[Scalar, ...] = ()


class Vector(NamedTuple):
    """`{a, b}`, a destination pair `d|p`, or a call's `(a, b)`."""

    items: tuple[Scalar, ...]


Operand = Scalar | Address | Vector
CARRY = "<carry>"  # the register that holds the carry flag


@dataclass(frozen=True)
class Variable:
    """A parameter or a variable in memory. An `.extern` array with no length has size 0."""

    name: str
    space: str
    type: str
    size_bytes: int
    align: int
    is_array: bool = False
    is_pointer: bool = False
    initial: bytes | None = None
    # An initializer that holds addresses, as written for each element: only the loader knows its bytes.
    symbolic: tuple[str, ...] = ()


def items_of(operand: Operand) -> tuple[Operand, ...]:
    return operand.items if isinstance(operand, Vector) else (operand,)


def names_in(operand: Operand) -> list[str]:
    """The registers and symbols that an operand mentions."""
    if isinstance(operand, str):
        return [operand.lstrip("!")]
    if isinstance(operand, int):
        return []
    items = operand.items if isinstance(operand, Vector) else (operand.base, *operand.coordinates)
    return [item for item in items if isinstance(item, str)]
