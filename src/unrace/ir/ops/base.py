"""What every operation has, and the operations that only compute or steer."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum, StrEnum, auto
from typing import Literal, NamedTuple

from unrace.ir.operands import Location, Operand, names_in

Operands = tuple[Operand, ...]


class StateSpace(StrEnum):
    GENERIC = ""
    GLOBAL = "global"
    SHARED = "shared"
    LOCAL = "local"
    PARAM = "param"
    CONST = "const"


class Scope(IntEnum):
    """The threads with which a strong operation can synchronise (PTX ISA 8.5), narrowest first."""

    CTA = auto()
    CLUSTER = auto()
    GPU = auto()
    SYSTEM = auto()


class Order(Enum):
    """The memory order of an operation (PTX ISA 8.4). All but WEAK are strong."""

    WEAK = auto()
    VOLATILE = auto()
    RELAXED = auto()
    ACQUIRE = auto()
    RELEASE = auto()
    ACQ_REL = auto()

    @property
    def acquires(self) -> bool:
        return self is Order.ACQUIRE or self is Order.ACQ_REL

    @property
    def releases(self) -> bool:
        return self is Order.RELEASE or self is Order.ACQ_REL


@dataclass(eq=False, slots=True)
class Op:
    """One decoded instruction. Operations compare by identity. The decoder fills in the fields here."""

    opcode: str = field(init=False)  # as written, for reports only
    guard: str | None = field(init=False)  # the predicate under which a thread runs it
    negated: bool = field(init=False)  # it runs where the guard is false
    location: Location = field(init=False)  # in the user's source
    ptx_line: int = field(init=False)  # in the PTX, or the listing
    span: tuple[int, int] = field(init=False)  # its offsets in that text
    results: tuple[str, ...] = field(init=False)  # the registers that it writes
    inputs: Operands = field(init=False)  # the operands that it reads, its guard aside

    @property
    def sources(self) -> list[str]:
        """The registers and symbols in `inputs`."""
        return [name for operand in self.inputs for name in names_in(operand)]


class Operation(NamedTuple):
    """A function of one thread's operands. `types` are in the instruction's order, the result's first.

    `space` is the state space that an address conversion names. `arity` and `results` count the carry flag
    too. `selectors` names the part of the result and of each operand that a video instruction uses.
    """

    name: str
    types: tuple[str, ...]
    modifiers: tuple[str, ...] = ()
    space: StateSpace = StateSpace.GENERIC
    arity: int = 2
    results: int = 1
    selectors: tuple[str, ...] = ()

    def has(self, modifier: str) -> bool:
        return modifier in self.modifiers

    def choice(self, *alternatives: str) -> str:
        """The one of these modifiers that it has, or the empty string."""
        return next((modifier for modifier in self.modifiers if modifier in alternatives), "")


@dataclass(eq=False, slots=True)
class Compute(Op):
    operation: Operation
    destinations: Operands
    arguments: Operands


@dataclass(eq=False, slots=True)
class Move(Op):
    """Copies each value to its destination; or packs several into one, or unpacks one, of `bits` in all."""

    bits: int
    destinations: Operands
    values: Operands


@dataclass(eq=False, slots=True)
class Exchange(Op):
    """The lanes in `members` exchange values. `mode` is the shuffle's, vote's or match's own word.

    A reduction combines with `operation`. `members` is None where there is no mask.
    """

    kind: Literal["shuffle", "vote", "elect", "match", "reduce", "active_mask"]
    mode: str
    operation: Operation | None
    destinations: Operands
    arguments: Operands
    members: Operand | None


@dataclass(eq=False, slots=True)
class Branch(Op):
    """Goes to the label that `index` picks among `targets`."""

    targets: tuple[str, ...]
    index: Operand | None = None
    picks_callee: bool = False  # it stands for an indirect call, and tries one function that might be meant


@dataclass(eq=False, slots=True)
class Exit(Op):
    """Ends the thread, or, if it only `returns`, the function."""

    returns: bool


@dataclass(eq=False, slots=True)
class Trap(Op):
    """Ends the launch with an error. A failed assertion has the `arguments` of its call."""

    arguments: Operands = ()


@dataclass(eq=False, slots=True)
class Call(Op):
    """A call that is not inlined. `callee` is a register if it is indirect.

    A "pure" target is defined in the module, and touches nothing but its own registers and stack.
    """

    callee: str
    destinations: Operands
    arguments: Operands
    target: Literal["external", "indirect", "defined", "pure"] = "defined"
    passes_scalars: bool = False  # no struct goes either way, so the operands name all that does


@dataclass(eq=False, slots=True)
class Hint(Op):
    """Changes no value that a thread can see, and orders nothing."""


@dataclass(eq=False, slots=True)
class Opaque(Op):
    """Has a result that is not defined here. `meaning` says what it is, where an execution can supply it."""

    meaning: Literal["", "cache policy", "pending count", "stack", "texture"] = ""


@dataclass(eq=False, slots=True)
class Unknown(Op):
    """An opcode or modifier that the decoder does not know. Nothing can be said of a run that reaches it."""

    reason: str
