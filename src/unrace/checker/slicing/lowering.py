"""Decodes each instruction once, into table lookups, and so finds the slice.

An instruction with an effect is always lowered. Lowering it asks for the registers that it reads, which
lowers the instructions that write them, and the branches that control any of these, until nothing is left.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from operator import itemgetter
from typing import Any

from unrace.checker.simt.lanes import Lanes
from unrace.checker.simt.machine import Machine
from unrace.checker.simt.scheduler import Scheduler
from unrace.checker.simt.segments import LANES, Finish, Registers
from unrace.checker.special_registers import is_special, special_register
from unrace.checker.values import MASK64, UNDEFINED, Action, Known, Unknown, Value
from unrace.checker.varying import Tiled, Varying
from unrace.ir.operands import Address, Operand
from unrace.ir.ops import Op
from unrace.model.targets import RANK_SHIFT
from unrace.ordering.events import Event


class Effect(IntEnum):
    NONE = 0
    GLOBAL = 1  # touches only global memory
    LOCAL = 2  # touches other memory too, but involves no other warp
    SYNC = 3


@dataclass(slots=True)
class Item:
    """A step, if it has a `table`, or else the end of a segment.

    A `collective` step needs this many threads to be together. `meets` says that a warp's threads have
    ordered their memory accesses after it.
    """

    reads: tuple[int, ...]
    destination: int = -1
    table: Any = None
    key: Callable[[Registers], Any] | None = None
    finish: Finish | None = None
    emits: bool = False
    collective: int = 0
    meets: bool = False
    overwrites: bool = False
    converges: bool = False  # it checks that lanes are together, so no branch around it may be skipped
    goes_on: Callable[[], bool] = bool  # whether its `finish` always does, once the slice is complete

    def may_block(self) -> bool:
        return self.finish is not None and not self.goes_on()


class Lowering:
    """`items` holds each position's effect and then its result. `initial` is a fresh register file."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self.kernel, self.pool = machine, machine.kernel, machine.pool
        self.program, self.flow = self.kernel.program, self.kernel.flow
        self.scheduler = machine.unit(Scheduler)
        self.initial: Registers = [None]
        self.per_cta: dict[int, Callable[[Known, int], Value]] = {}
        self.items: dict[int, tuple[list[Item], list[Item]]] = defaultdict(lambda: ([], []))
        self.effects: dict[int, Effect] = {}
        self.readers: dict[str, list[int]] = defaultdict(list)
        self.wanted_registers: list[str] = []
        self.wanted_blocks: list[int] = []
        self.self_defining: set[int] = set()
        self.later: list[Callable[[], None]] = []
        self.event_slots: dict[Op, list[int]] = defaultdict(list)  # where its accesses are left
        self.wanted_spaces: list[str] = []
        self.counted_exits: set[int] = set()  # the blocks that end a loop after a fixed number of trips
        self.position = 0
        self._slots: dict[str | int, int] = {}
        self._wanted: set[str] = set()
        self._once: set[object] = set()
        self._part = 0

    @property
    def instruction(self) -> Op:
        return self.program.body[self.position]

    def at(self, position: int, *, result: bool = False) -> Op:
        self.position, self._part = position, result
        return self.instruction

    def first_time(self, what: object) -> bool:
        new = what not in self._once
        self._once.add(what)
        return new

    def wants_values_of(self, *spaces: str) -> None:
        """The slice reads these state spaces, so it must also see what is stored in them."""
        self.wanted_spaces += [space for space in sorted(spaces) if self.first_time(("values", space))]

    def temporary(self, value: Any = UNDEFINED) -> int:
        self.initial.append(value)
        return len(self.initial) - 1

    def slot(self, name: str | int) -> int:
        if name not in self._slots:
            self._slots[name] = self.temporary(name if isinstance(name, int) else UNDEFINED)
            if isinstance(name, str):
                self._bind(name, self._slots[name])
        return self._slots[name]

    def read(self, operand: Operand | None) -> int:
        """The slot that will hold the operand's value. An address is read without its offset."""
        if isinstance(operand, Address):
            operand = operand.base
        if not isinstance(operand, str):
            if operand is not None and not isinstance(operand, int):
                raise TypeError("a vector where one value belongs")
            return self.slot((operand or 0) & MASK64)
        if operand[0] == "!":
            return self.compute(self.pool.memo("not.pred", lambda: self.negate), self.read(operand[1:]))
        self.readers[operand].append(self.position)
        if operand not in self._wanted:
            self._wanted.add(operand)
            self.wanted_registers.append(operand)
        return self.slot(operand)

    def guard(self) -> int:
        return self.read(self.instruction.guard or 1)

    def add(self, item: Item, effect: Effect = Effect.NONE) -> None:
        self.items[self.position][self._part].append(item)
        self.wanted_blocks.append(self.flow.block_of[self.position])
        if effect > self.effects.get(self.position, Effect.NONE):
            self.effects[self.position] = effect

    def compute(self, table: Any, *slots: int, into: int | None = None, collective: int = 0) -> int:
        into = self.temporary() if into is None else into
        self.add(Item(slots, into, table, itemgetter(*slots), collective=collective))
        return into

    def define(self, register: Operand, table: Any, *slots: int, collective: int = 0) -> None:
        """Writes a register, in the threads that the guard lets through."""
        if not isinstance(register, str) or register == "_":
            return
        slot = self.slot(register)
        if not self.instruction.guard:
            self.compute(table, *slots, into=slot, collective=collective)
            return
        sides = self.compute(table, *slots, collective=collective), slot
        chosen, other = sides[::-1] if self.instruction.negated else sides
        self.compute(
            self.pool.memo("select", lambda: self.select), LANES, self.guard(), chosen, other, into=slot
        )

    def define_each(self, registers: Iterable[Operand], table: Any, *slots: int, collective: int = 0) -> None:
        """`table` gives a tuple, with a value for each register."""
        values = self.compute(table, *slots, collective=collective)
        for index, register in enumerate(registers):
            self.define(register, self.pool.memo(("pick", index), partial(_picker, index)), values)

    def emit(
        self,
        build: Callable[..., Iterable[Event]],
        *slots: int,
        effect: Effect = Effect.LOCAL,
        stateful: bool = False,
        first: bool = False,
        **traits: Any,
    ) -> int:
        """`build` takes the active lanes and the operands. Unless `stateful`, it sees each combination once.

        `first` puts the events before the instruction's own.
        """
        machine, instruction = self.machine, self.instruction
        active = self.active(effect)

        def events(lanes: Lanes, guard: Value, *values: Value) -> tuple[Event, ...]:
            running = active[lanes, guard] if instruction.guard else lanes
            return tuple(build(running, *values)) if running else ()

        reads = (LANES, self.guard(), *slots)
        table = Action(events) if stateful else machine.memo(events)
        item = Item(reads, self.temporary(()), table, itemgetter(*reads), emits=True, **traits)
        self.add(item, effect)
        if first:
            items = self.items[self.position][0]
            items.insert(0, items.pop())
        return item.destination

    def plan(
        self, build: Callable[..., Any], *slots: int
    ) -> tuple[Any, Callable[[Registers], Any], tuple[int, ...]]:
        """For an instruction that ends a segment: a memo of `build`, its key, and the slots in the key.

        The memo gives None where no thread is active.
        """
        active = self.active(Effect.SYNC)

        def planned(lanes: Lanes, guard: Value, *values: Value) -> Any:
            running = active[lanes, guard]
            return running and build(running, *values)

        reads = (LANES, self.guard(), *slots)
        return self.machine.memo(planned), itemgetter(*reads), reads

    def stop(
        self, finish: Finish, reads: tuple[int, ...], effect: Effect = Effect.SYNC, **traits: Any
    ) -> None:
        self.add(Item(reads, finish=finish, **traits), effect)

    def result_slot(self, register: Operand) -> int | None:
        """For an instruction whose effect also writes its result."""
        self.self_defining.add(self.position)
        return self.slot(register) if isinstance(register, str) and register != "_" else None

    def active(self, effect: Effect) -> Any:
        machine, instruction = self.machine, self.instruction
        return machine.memo(
            lambda lanes, guard: machine.active(
                lanes, guard, instruction, synchronises=effect == Effect.SYNC, insists=effect > Effect.GLOBAL
            )
        )

    def assign(self, registers: Registers, slot: int, running: Lanes, value: Value) -> None:
        whole = running is registers[LANES]
        registers[slot] = value if whole else self.pool.choose(running.predicate, value, registers[slot])

    def select(self, lanes: Lanes, condition: Value, chosen: Value, other: Value) -> Value:
        """Threads that are not running must not make the result unknown."""
        if not isinstance(condition, int | Unknown) and not lanes.is_everyone and condition.by_thread:
            condition = _narrowed(condition, lanes)
        return self.pool.choose(condition, chosen, other)

    def negate(self, predicate: Value) -> Value:
        if not isinstance(predicate, Unknown):
            return self.pool.apply(lambda flag: flag & 1 ^ 1, predicate)
        if predicate.opposite:
            return predicate.opposite
        at_least, at_most = (self.negate(bound) for bound in (predicate.at_most, predicate.at_least))
        assert not isinstance(at_least, Unknown) and not isinstance(at_most, Unknown)
        return Unknown(predicate.sources, predicate.sameness, at_least, at_most, predicate)

    def _bind(self, name: str, slot: int) -> None:
        kernel = self.kernel
        if name in self.program.writers:
            return
        if name in kernel.arguments.offsets:
            offset = self.initial[slot] = kernel.arguments.offsets[name]
            if self.program.variables[name].space == "shared":
                self.per_cta[slot] = lambda _, rank: rank << RANK_SHIFT | offset
        elif is_special(name):
            self.per_cta[slot] = lambda cluster, rank: special_register(kernel, name, cluster, rank)


def _narrowed(predicate: Varying, lanes: Lanes) -> Known:
    """A constant, if it is one in these threads."""
    if isinstance(predicate, Tiled):
        rows = predicate.rows.array[:, lanes.threads]
        if (rows != rows[:, :1]).any():
            return predicate
    seen = predicate.at(lanes.first if predicate.by_cluster else lanes.threads)
    return 1 if seen.all() else predicate if seen.any() else 0


def _picker(index: int) -> Callable[..., Any]:
    return lambda *values: values[index]
