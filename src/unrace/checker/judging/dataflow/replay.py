"""Follows data through a recorded run, in one domain.

An asynchronous operation takes effect at its issue, which is right wherever it does not race. Under a branch
on unknown data both sides run, and each write becomes a choice between the new value and the old.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from unrace.checker.arguments import WINDOW_SHIFT, WINDOWS
from unrace.checker.bounds.guards import repeats_on_data
from unrace.checker.judging.dataflow.across_lanes import Lanewise
from unrace.checker.judging.dataflow.dependences import Dependences
from unrace.checker.judging.dataflow.domain import Array, Bytes, Domain, as_bytes, as_words
from unrace.checker.judging.dataflow.memories import Memories
from unrace.checker.judging.dataflow.operands import destinations_of, operands_of
from unrace.checker.judging.dataflow.recording import Ran
from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Run
from unrace.checker.special_registers import is_special
from unrace.checker.values import MASK64, Unknown, Varying
from unrace.ir import ops
from unrace.ir.operands import Address, Scalar
from unrace.ir.ops import Op, StateSpace
from unrace.model.targets import RANK_SHIFT
from unrace.model.threads import Indices, members
from unrace.ordering.events import Access, Role, Space
from unrace.ordering.trace import Chunk

_SPACES = {number: name for name, number in WINDOWS.items() if name != "const"}


class Step(NamedTuple):
    """One operation as some threads run it. `inputs` and `known` are in the order of `operands_of`."""

    ran: Ran
    threads: Indices
    inputs: list[Array]
    known: list[Array | None]
    accesses: list[Access]


class Place(NamedTuple):
    """Where some threads' addresses lie. `starts` is None if they are unknown."""

    space: str
    owner: int
    threads: Indices
    starts: Indices | None


class Replay:
    """Has the registers, and the plain loads and stores. `Transfers` adds the other operations on memory."""

    def __init__(self, kernel: Kernel, dependences: Dependences, domain: Domain, blank: int = 0) -> None:
        self.kernel, self.dependences, self.domain = kernel, dependences, domain
        self.lanes = Lanewise(domain, -(-kernel.threads // ops.WAVE) * ops.WAVE)
        frames = (each for each in kernel.program.variables.values() if each.space == "local")
        self.frame = max(
            (kernel.arguments.offsets[each.name] + each.size_bytes for each in frames), default=0
        )
        sizes = {"shared": kernel.arguments.shared_end, "local": self.frame * self.lanes.width}
        self.memories = Memories(domain.rows, blank, sizes)
        self.registers: dict[int, dict[str, Array]] = defaultdict(dict)
        self.nothing = np.zeros_like(self.lanes.thread)
        self.serial = 0
        self.operands = cache(operands_of)
        self._repeats = cache(lambda op: repeats_on_data(kernel, op))
        self._flags = cache(lambda mask: np.isin(self.lanes.thread, members(mask)))

    def follow(self, run: Run, watched: set[Op]) -> None:
        pending: dict[tuple[Op, int], list[Access]] = defaultdict(list)
        self.run = run
        for event in (event for chunk in self.chunks() for event in chunk.events):
            if type(event) is Ran:
                self.serial += 1
                if waiting := pending.pop((event.origin, event.cta), []):
                    pending[event.origin, event.cta] = [
                        each for each in waiting if not each.mask & event.mask
                    ]
                    waiting = [each for each in waiting if each.mask & event.mask]
                self.step(event, waiting)
            elif type(event) is Access and event.kind.space in (Space.SHARED, Space.TENSOR):
                if event.origin in watched and event.kind.role == Role.DATA:
                    pending[event.origin, event.cta].append(event)
                elif event.kind.writes:
                    self.overwritten(event)

    def chunks(self) -> Iterable[Chunk]:
        """As much of the run as matters."""
        return self.run.trace.chunks

    def step(self, ran: Ran, accesses: list[Access]) -> None:
        names = self.operands(op := ran.origin)
        known = [self.known(ran, name) for name in names]
        inputs = [self.value(ran, name, value) for name, value in zip(names, known, strict=True)]
        step = Step(ran, members(ran.mask), inputs, known, accesses)
        results = self.lanes.results(op, inputs, known)
        if results is None:
            results = self.touch_memory(step)
        for name, result in zip(destinations_of(op), results, strict=False):
            if isinstance(name, str) and name != "_":
                self.assign(ran, name, result)

    def overwritten(self, access: Access) -> None:
        """By an operation that is not watched."""
        memory, places = self.memories.under(access)
        memory[:, places] = 0

    def unfollowed(self, ran: Ran, like: Array) -> Array:
        """For data that cannot be followed: new each time, and alike only where `like` is."""
        return self.domain.combine(
            self.domain.input(like), salt=self.serial << 32 | self.run.cta_numbers[ran.cta]
        )

    def taken(self, step: Step, data: Bytes) -> Bytes:
        """Sees what is read from shared, tensor and local memory."""
        return data

    def stored(self, step: Step, place: Place, data: Bytes) -> None:
        """Sees what each of the place's threads stores."""

    def touch_memory(self, step: Step) -> list[Array]:
        op = step.ran.origin
        if isinstance(op, ops.Load):
            return self.lanes.words(
                op, self.load(step, op.space, op.address, op.size_bytes, op.reaches_peers)
            )
        if isinstance(op, ops.Store):
            data = as_bytes([self.lanes.full(each) for each in step.inputs[1:]], op.element_bytes)
            self.store(step, op.space, op.address, data, op.reaches_peers)
        whole = self.unfollowed(step.ran, self.lanes.thread * (not isinstance(op, ops.NamedBarrier)))
        return [self.domain.combine(whole, salt=index) for index in range(len(op.results))]

    def known(self, ran: Ran, name: Scalar) -> Array | None:
        value = ran.values.get(name) if isinstance(name, str) else name & MASK64
        if value is None or isinstance(value, Unknown):
            return None
        return value.at(self.lanes.thread[0]) if isinstance(value, Varying) else self.nothing + value

    def value(self, ran: Ran, name: Scalar, known: Array | None = None) -> Array:
        if known is not None:
            return self.domain.constant(known)
        assert isinstance(name, str)
        if name[0] == "!":
            return self.domain.compute(
                ops.Operation("not", ("pred",), arity=1), [self.value(ran, name[1:])], [None]
            )[0]
        if (
            name not in self.kernel.program.writers and is_special(name) and name in ran.values
        ):  # such as a clock
            return self.unfollowed(ran, self.lanes.thread)
        return self.registers[ran.cta].get(name, self.nothing)

    def assign(self, ran: Ran, name: str, value: Array) -> None:
        registers = self.registers[ran.cta]
        if ran.maybe or ran.guard_is_open:
            value = self.perhaps(ran, value, registers.get(name))
        if ran.mask.bit_count() < self.kernel.threads:
            value = np.where(self._flags(ran.mask), value, registers.get(name, self.nothing))
        registers[name] = value

    def perhaps(self, ran: Ran, new: Array, old: Array | None) -> Array:
        """What a register holds after a write that unknown data may prevent."""
        op, domain = ran.origin, self.domain
        if ran.maybe and self._repeats(op):
            new = domain.combine(new, self.unfollowed(ran, self.lanes.thread))
        if old is None:
            return new
        if ran.guard_is_open:
            new = domain.choose(self.value(ran, "!" * op.negated + op.guard), new, old)
        if not ran.maybe:
            return new
        block = self.dependences.block_of(op)
        conditions = [self.value(ran, name) for name in self.dependences.conditions(block)]
        return domain.choose(domain.combine(self.nothing, *conditions), new, old)

    def load(
        self, step: Step, space: StateSpace, address: Address, size: int, peers: bool, at: int = 0
    ) -> Bytes:
        """By row, thread and byte. `at` says which of the operands the address is."""
        data = np.zeros((self.domain.rows, self.lanes.width, size), np.uint8)
        for place in self.places(step, space, address, peers, at):
            if place.space not in ("shared", "local"):
                data[:, place.threads] = self.inputs_at(step, address, size, at)[:, place.threads]
            elif place.starts is not None:
                memory = self.memories.of(place.space, place.owner)
                data[:, place.threads] = self.taken(
                    step, memory[:, self.memories.places(place.space, place.starts, size)]
                )
            else:
                memory, places = self.reach(step, place)
                within = self.anywhere(step, self.taken(step, memory[:, places]))
                where = step.inputs[at] + self.domain.constant(self.nothing + (address.offset & MASK64))
                data[:, place.threads] = self.spread(
                    self.domain.combine(where[:, place.threads], within), size
                )
        return data

    def store(self, step: Step, space: StateSpace, address: Address, data: Bytes, peers: bool) -> None:
        ran, size = step.ran, data.shape[2]
        for place in self.places(step, space, address, peers, 0):
            self.stored(step, place, data[:, place.threads])
            if place.space not in ("shared", "local"):
                continue
            memory = self.memories.of(place.space, place.owner)
            if place.starts is None:
                self.scatter(step, place, data)
                continue
            places, new = self.memories.places(place.space, place.starts, size), data
            if ran.maybe or ran.guard_is_open:
                old = np.zeros_like(data)
                old[:, place.threads] = self.kept(memory[:, places])
                unit = min(size & -size, 4)
                words = zip(as_words(data, unit), as_words(old, unit), strict=True)
                new = as_bytes([self.lanes.full(self.perhaps(ran, *pair)) for pair in words], unit)
            memory[:, places] = new[:, place.threads]

    def kept(self, old: Bytes) -> Bytes:
        """What stays if a store that unknown data decides does not happen."""
        return old

    def scatter(self, step: Step, place: Place, data: Bytes) -> None:
        """Any byte within reach may now hold any of this."""
        domain, (memory, places) = self.domain, self.reach(step, place)
        stored = domain.loosen(domain.fold(data[:, place.threads].reshape(len(data), len(places), -1)))
        news = stored[:, :, None], self.unfollowed(step.ran, self.nothing[:, :1])[:, :, None]
        old = self.kept(memory[:, places]).astype(np.uint64)
        memory[:, places] = domain.combine(old, *news, salt=places.astype(np.uint64)).astype(np.uint8)

    def anywhere(self, step: Step, data: Bytes) -> Array:
        """For the bytes within reach of an unknown address, of which it names some."""
        return self.domain.loosen(self.domain.fold(data))

    def reach(self, step: Step, place: Place) -> tuple[Array, Indices]:
        """The memory, and what an unknown address may name: a row for each thread's stack, or one for all."""
        memory = self.memories.of(place.space, place.owner)
        if place.space == "local":
            return memory, self.memories.places("local", place.threads * self.frame, max(1, self.frame))
        if not step.accesses:
            return memory, np.arange(memory.shape[1] - 1)[None]
        theirs = (each for each in step.accesses if each.owner == place.owner)
        memory, places = self.memories.under(next(theirs, step.accesses[0]))
        return memory, np.unique(places)[None]

    def inputs_at(self, step: Step, address: Address, size: int, at: int) -> Bytes:
        """Of global memory, constants and parameters."""
        op, known, offset = step.ran.origin, step.known[at], address.offset & MASK64
        if known is None:
            data = self.spread(
                self.domain.combine(step.inputs[at] + self.domain.constant(self.nothing + offset)), size
            )
        else:
            data = self.named(known[0] + offset, size)
        is_fixed = getattr(op, "space", "") in ("param", "const") or not self.kernel.may_be_written(address)
        if is_fixed:
            return data
        is_strong = isinstance(op, ops.Load) and op.order is not ops.Order.WEAK
        return self.changeable(step.ran, data, self.lanes.thread * is_strong)

    def changeable(self, ran: Ran, data: Bytes, apart: Array) -> Bytes:
        """For global memory that the kernel also writes. Two reads of it may differ, and so may threads that
        are `apart`."""
        return data

    def named(self, addresses: Array, size: int) -> Bytes:
        """The unknown bytes at these addresses, however they are read."""
        first = addresses[None, :, None] & MASK64 - 3
        words = self.domain.input(first + np.arange(0, size, 4, dtype=np.uint64))
        data = words.astype(np.uint32).view(np.uint8)
        if size >= 4:
            return data
        return np.take_along_axis(
            data, (addresses[None, :, None] % 4 + np.arange(size, dtype=np.uint64)).astype(int) % 4, 2
        )

    def spread(self, whole: Array, size: int) -> Bytes:
        """`size` bytes for each column, which all depend on it."""
        words = self.domain.combine(whole[:, :, None], salt=np.arange(-(-size // 8), dtype=np.uint64))
        return np.ascontiguousarray(words).view(np.uint8)[:, :, :size]

    def places(self, step: Step, space: StateSpace, address: Address, peers: bool, at: int) -> list[Place]:
        cta, threads, known = step.ran.cta, step.threads, step.known[at]
        if known is None:
            guessed = (
                "shared" if step.accesses else "local" if self.dependences.is_local(space, address) else ""
            )
            owners = dict.fromkeys(each.owner for each in step.accesses if peers) or [cta]
            return [Place(space or guessed or "global", owner, threads, None) for owner in owners]
        addresses = known[0, threads] + (address.offset & MASK64)
        windows = addresses >> WINDOW_SHIFT if not space else np.full(len(threads), WINDOWS[space], np.uint64)
        ranks = (addresses >> RANK_SHIFT & 0xFF) * (peers and self.kernel.cluster_size > 1)
        keys, found = windows << 8 | ranks * (windows == WINDOWS["shared"]), []
        for key in np.unique(keys).tolist() if (keys != keys[0]).any() else [int(keys[0])]:
            name, some = _SPACES.get(key >> 8, "global"), keys == key
            starts = addresses[some].view(np.int64)
            if name == "shared":
                starts = starts & (1 << RANK_SHIFT) - 1
            elif name == "local":
                starts = (starts & 0xFFFFFFFF) + threads[some] * self.frame
            size = self.kernel.cluster_size
            owner = cta // size * size + (key & 0xFF) if name == "shared" and peers and size > 1 else cta
            found.append(Place(name, owner, threads[some], starts))
        return found
