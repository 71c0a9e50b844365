"""The syntax tree of a PTX module. Names are already resolved: those from inner scopes are made unique."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Location(NamedTuple):
    file: str
    line: int


class Address(NamedTuple):
    """`[base + offset]`; tensor copies add `coordinates`. `base` is None for a bare number."""

    base: str | None
    offset: int = 0
    coordinates: tuple["str | int", ...] = ()


class Vector(NamedTuple):
    """`{a, b}`, a destination pair `d|p`, or a call's `(a, b)`."""

    items: tuple["str | int", ...]


# A str names a register, variable, label or function (`!p` if negated). Floats are held as their bits.
Operand = str | int | Address | Vector


@dataclass(slots=True, eq=False)
class Instruction:
    """`opcode` is the whole dotted name and `parts` its pieces. `span` is its place in the module's text."""

    opcode: str
    parts: tuple[str, ...]
    operands: tuple[Operand, ...]
    guard: str | None
    negated: bool
    ptx_line: int
    location: Location
    span: tuple[int, int]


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


@dataclass(eq=False)
class Function:
    """A kernel or device function. `labels` maps to indices in `body`; `branch_tables` serve `brx.idx`.

    `directives` holds the likes of `reqntid` and `maxnreg`. `body_start` is the text offset after its `{`.
    """

    name: str
    is_kernel: bool
    ptx_line: int
    params: list[Variable] = field(default_factory=list)
    returns: list[Variable] = field(default_factory=list)
    directives: dict[str, tuple[int, ...]] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    body: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    branch_tables: dict[str, tuple[str, ...]] = field(default_factory=dict)
    body_start: int = 0

    @property
    def static_shared_bytes(self) -> int:
        return sum(each.size_bytes for each in self.variables.values() if each.space == "shared")


@dataclass(eq=False)
class Module:
    """`text` is the source with its BOM dropped and line ends made LF. `functions` all have bodies."""

    name: str
    text: str
    version: str = ""
    target: str = ""
    variables: dict[str, Variable] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)

    @property
    def kernels(self) -> list[Function]:
        return [function for function in self.functions.values() if function.is_kernel]
