"""What an operation does to an allocation, and the pairs of such uses that nothing orders."""

from typing import Literal, NamedTuple

from unrace.ir.operands import Location

NOWHERE = Location("", 0)
ALLOCATION = "a stream-ordered allocation"
Cause = Literal["streams", "dependent", "reuse"]


class View(NamedTuple):
    """Strided elements in an allocation.

    `strides` count elements. Unless it `is_exact`, only some are used.
    """

    offset_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] = (1,)
    element_bytes: int = 1
    is_exact: bool = True


class Stored(NamedTuple):
    """The allocation at `address`, for a launch that finds pointers in memory.

    `known` has the start and end of each that it reached or was given. One that `is_given` counts only
    where the launch's check knows the pointers.
    """

    address: int
    known: tuple[tuple[int, int], ...]
    is_given: bool = False


Part = View | Stored | str


class Operation(NamedTuple):
    """A kernel, a copy, one of torch's operators or the host's own access. `site` is the program's call.

    `launch` is the identity of a launch that is checked. `triggers` says that the kernel lets dependent
    launches start before it ends. If it `signals_host`, the host may learn from memory how far it has come.
    """

    name: str
    site: Location = NOWHERE
    launch: str = ""
    triggers: bool = False
    signals_host: bool = False


class Use(NamedTuple):
    """`part` is a view, or the name of a launch's buffer, whose bytes only the launch's check can tell."""

    operation: Operation
    stream: str
    part: Part
    may_write: bool


class Meeting(NamedTuple):
    """`shift_bytes` is how far the later use's allocation starts after the earlier one's.

    With the cause "dependent", only what the later kernel does before its grid wait is unordered. With
    "reuse", the earlier use's tensor was freed, and its memory handed out again.

    If `follows_callback`, a host function ran between the two, and may have told the program so.
    """

    earlier: Use
    later: Use
    cause: Cause
    shift_bytes: int = 0
    follows_callback: bool = False
