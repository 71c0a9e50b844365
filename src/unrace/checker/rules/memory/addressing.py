"""What the load and store instructions have in common: their sizes, strengths and state spaces."""

from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

from unrace.checker.arguments import WINDOW_SHIFT, WINDOWS
from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.slicing.lowering import Effect, Lowering
from unrace.checker.values import Unknown, Value
from unrace.ir.ops import Op
from unrace.ir.pointers import LOCAL, SHARED, address_of, space_of
from unrace.isa.ptx.declarations import type_bytes
from unrace.ordering.events import Strength

_SPACES = {number: name for name, number in WINDOWS.items() if name != "const"}
_STRONG = frozenset(["relaxed", "acquire", "release", "acq_rel"])


class Shape(NamedTuple):
    element_bytes: int
    elements: int

    @property
    def size(self) -> int:
        return self.element_bytes * self.elements


@cache
def shape_of(parts: tuple[str, ...]) -> Shape:
    elements = next((int(part[1]) for part in parts if part in ("v2", "v4", "v8")), 1)
    type_name = next(part for part in reversed(parts) if part[0] in "bsuf" and part[-1].isdigit())
    return Shape(type_bytes(type_name) or 1, elements)


@cache
def strength_of(parts: tuple[str, ...]) -> Strength:
    if parts[0] in ("atom", "red"):
        is_float = any(part.startswith(("f16", "f32", "f64", "bf16")) for part in parts)
        return Strength.FLOAT_SUM if is_float and "add" in parts else Strength.STRONG
    return (
        Strength.STRONG
        if _STRONG.intersection(parts)
        else Strength.VOLATILE
        if "volatile" in parts
        else Strength.WEAK
    )


def reaches_peers(instruction: Op) -> bool:
    return "shared::cluster" in instruction.parts or not space_of(instruction)


def may_use(lowering: Lowering, instruction: Op, space: str) -> bool:
    stated = space_of(instruction)
    if stated or space == "global":
        return stated in (space, "")
    return lowering.kernel.pointers.may_be(address_of(instruction), SHARED if space == "shared" else LOCAL)


def by_space(machine: Machine, instruction: Op, lanes: Lanes, address: Value) -> Iterator[tuple[str, Lanes]]:
    """The state space that each thread's address lies in."""
    if stated := space_of(instruction):
        yield "global" if stated == "const" else stated, lanes
    elif isinstance(address, Unknown):
        roots = machine.kernel.pointers.roots(address_of(instruction).base)
        if machine.kernel.pointers.may_be(address_of(instruction), SHARED):
            machine.ask_for(address)
        yield "shared" if SHARED in roots else "local" if LOCAL in roots else "global", lanes
    else:
        windows = machine.pool.memo(
            "window", lambda: partial(machine.pool.apply, lambda a: a >> WINDOW_SHIFT)
        )
        for some, (window,) in machine.spread(lanes, instruction, "an address", windows[address]):
            yield _SPACES.get(window, "global"), some


def is_polled(lowering: Lowering, position: int) -> bool:
    """Whether an instruction lies in a loop that does nothing else but wait."""
    flow, body = lowering.flow, lowering.program.body
    waits = ("try_wait", "test_wait", "volatile", "relaxed", "acquire", "cas")
    busy = {
        flow.block_of[at]
        for at, effect in lowering.effects.items()
        if effect > Effect.NONE
        and at != position
        and body[at].parts[0] not in ("fence", "membar")
        and not (
            body[at].parts[0] == body[position].parts[0] and any(part in body[at].parts for part in waits)
        )
    }
    home = flow.block_of[position]
    return home not in busy and flow.on_cycle(home, lambda block: block not in busy)
