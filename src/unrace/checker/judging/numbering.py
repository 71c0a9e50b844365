"""Decides whether two racing stores write the same value, by giving every unknown value an identity.

A register gets a number for each thread: its value where that is known, and otherwise a hash of how it was
computed. Bit operations and float comparisons then run on the hashes as if they were data, so packing, and a
maximum written as a select, keep their meaning. Equal numbers mean equal values.

This is value numbering (Alpern, Wegman and Zadeck, 1988), done for each thread. It can miss a difference
where two hashes collide, which for a narrow type is as likely as for two random values of it.
"""

import zlib
from collections import defaultdict
from typing import Literal, NamedTuple

import numpy as np

from unrace.checker.judging.hashes import compute, digest_of, mix, moved
from unrace.checker.kernel import Kernel
from unrace.checker.rules.waves import ballots, from_lanes
from unrace.checker.special_registers import is_special, special_register
from unrace.checker.values import MASK64, Array, Unknown, Value, Varying
from unrace.hardware.warp import source_lanes
from unrace.ir import integers as arithmetic
from unrace.ir import ops
from unrace.ir.operands import Address, Operand, Vector, items_of, names_in
from unrace.ir.ops import Op
from unrace.model.threads import WARP, Indices

Verdict = Literal["same", "unknown", "different"]
# These map different inputs to one output, which the hash of a loop's variable does not show.
_MERGING = ("and", "or", "rem", "div", "shr", "bfe", "setp", "min", "max")
_PASSES = 3


class Number(NamedTuple):
    """If `vague`, threads with different numbers may still hold the same value. If `timed`, the value
    depends on when it was computed."""

    array: Array
    exact: bool = False
    vague: bool = False
    timed: bool = False


class Numbering:
    """The numbers of one CTA."""

    def __init__(self, kernel: Kernel, cluster: int, rank: int) -> None:
        self.kernel, self.program, self.cluster, self.rank = kernel, kernel.program, cluster, rank
        self.thread = np.arange(kernel.threads, dtype=np.uint64)
        self.numbers: dict[str, Number] = {}
        self._data: dict[int, list[Number]] = {}

    def stored(self, position: int) -> Number | None:
        """For each thread, what a store writes at its address. None if its data cannot be named."""
        store, block = self.program.body[position], self.kernel.flow.block_of[position]
        if not _data_of(store):
            return None
        if position not in self._data:
            self._evaluate(block, type(store))
        values = self._data[position]
        if isinstance(store, ops.AsyncCopy):
            source = mix(values[0].array + (store.source.offset & MASK64))
            return values[0]._replace(array=source, exact=False)
        if isinstance(store, ops.Store | ops.RemoteStore):
            mask = arithmetic.mask_of(
                8 * (store.element_bytes if isinstance(store, ops.Store) else store.size_bytes // len(values))
            )
            arrays = [value.array & mask for value in values]
            is_zero = all(value.exact for value in values) and not any(array.any() for array in arrays)
            return _combined(arrays[0] if is_zero else mix(*arrays), values, exact=is_zero)
        if not isinstance(store, ops.MatrixTransfer):
            return _combined(self._over(WARP, mix(*(value.array for value in values))), values)
        lane = self.thread.astype(np.int64) % WARP
        rows = np.stack([self._over(WARP if store.transposed else 4, value.array) for value in values])
        holder = np.minimum(self.thread.astype(np.int64) - lane + lane % 8 * 4, len(lane) - 1)
        row = rows[np.minimum(lane // 8, len(values) - 1), holder]
        return _combined(mix(row, self.thread % 8) if store.transposed else row, values)

    def _evaluate(self, home: int, kind: type[Op]) -> None:
        """Numbers the data of every such store in a block, by walking the blocks that feed them."""
        flow, body = self.kernel.flow, self.program.body
        stores = {at: _data_of(body[at]) for at in flow.positions(home) if type(body[at]) is kind}
        cone, deciders = self._cone(
            [n for data in stores.values() for operand in data for n in names_in(operand)]
        )
        steps: dict[int, list[int]] = defaultdict(list)
        for position in sorted({*cone, *stores}):
            steps[flow.block_of[position]].append(position)
        self.numbers = {}
        leaving: dict[int, dict[str, Number]] = {}
        for block in [*range(flow.exit)] * (_PASSES if deciders else 1):
            earlier = [leaving[other] for other in flow.predecessors[block] if other in leaving]
            for register, names in deciders.items():
                self._merge(
                    register, [numbers[register] for numbers in earlier if register in numbers], names
                )
            for position in steps.get(block, ()):
                if position in stores:
                    self._data[position] = [self._read(operand) for operand in stores[position]]
                if position in cone:
                    self._execute(position)
            leaving[block] = {
                register: self.numbers[register] for register in deciders if register in self.numbers
            }

    def _merge(self, register: str, arriving: list[Number], deciders: set[str]) -> None:
        """Where paths meet, threads agree if they agree on every path and on which they took."""
        if not arriving:
            self.numbers.pop(register, None)
        elif all(number is arriving[0] for number in arriving):
            self.numbers[register] = arriving[0]
        else:
            choices = [self._read(name)._replace(vague=False) for name in sorted(deciders)]
            arrays = (number.array for number in (*arriving, *choices))
            self.numbers[register] = _combined(mix(*arrays), arriving)._replace(timed=True)

    def _cone(self, names: list[str]) -> tuple[set[int], dict[str, set[str]]]:
        """The instructions that feed these registers; and for each register that several blocks write, the
        predicates that choose among them."""
        program, block_of = self.program, self.kernel.flow.block_of
        positions: set[int] = set()
        deciders: dict[str, set[str]] = {}
        seen = set()
        while names:
            name = names.pop()
            if name in seen:
                continue
            seen.add(name)
            writers = program.writers.get(name, ())
            for position in set(writers) - positions:
                names += [*program.body[position].sources, program.body[position].guard or ""]
            positions.update(writers)
            if len({block_of[at] for at in writers}) > 1:
                deciders[name] = {predicate for at in writers for predicate in self._deciders(at)}
                names += deciders[name]
        return positions, deciders

    def _deciders(self, position: int) -> list[str]:
        """The predicates of the branches that control an instruction."""
        flow = self.kernel.flow
        branches = (
            self.program.body[flow.starts[block + 1] - 1]
            for block in flow.controllers[flow.block_of[position]]
        )
        return [branch.guard or branch.sources[0] for branch in branches]

    def _execute(self, position: int) -> None:
        op = self.program.body[position]
        targets = getattr(op, "destinations", op.results)
        for target, number in zip(targets, self._results(op, len(targets)), strict=True):
            if not isinstance(target, str):
                continue
            old = self.numbers.get(target)
            if op.guard and old:
                guard = self._read(("!" if op.negated else "") + op.guard)
                chosen = (
                    np.where(guard.array, number.array, old.array)
                    if guard.exact
                    else mix(guard.array, number.array, old.array)
                )
                number = _combined(
                    chosen,
                    [number, old, guard._replace(vague=False)],
                    exact=guard.exact and number.exact and old.exact,
                )
            self.numbers[target] = number

    def _results(self, op: Op, count: int) -> list[Number]:
        inputs = [self._read(item) for operand in op.inputs for item in items_of(operand)]
        arrays, exact = [each.array for each in inputs], all(each.exact for each in inputs)
        number = _combined(self.thread, inputs)
        match op:
            case ops.Load():
                return self._loaded(op, inputs[0], count)
            case ops.Move():
                return [number._replace(array=array, exact=exact) for array in moved(op, arrays)]
            case ops.Compute(operation):
                if operation.name in _MERGING and any(
                    n.timed and (n.array != n.array[0]).any() for n in inputs
                ):
                    number = number._replace(vague=True)
                if computed := compute(op, arrays, exact):
                    return [number._replace(array=array, exact=exact) for array in computed]
                vague = number.vague or (operation.name == "setp" and not exact and count == 1)
                number = number._replace(array=digest_of(operation, arrays), vague=vague)
                if count == 1:
                    return [number]
            case ops.Exchange(kind="shuffle") if inputs[1].exact and inputs[2].exact:
                lanes = source_lanes(op.mode, self.thread % WARP, inputs[1].array, inputs[2].array)
                source = np.minimum(
                    self.thread.astype(np.int64) // WARP * WARP + lanes % WARP, len(lanes) - 1
                )
                taken = inputs[0]._replace(array=inputs[0].array[source], vague=not inputs[0].exact)
                return [taken, Number((lanes < WARP).astype(np.uint64), exact=True)][:count]
            case ops.LaneRead() if inputs[1].exact:
                array = from_lanes(arrays[0], arrays[1], self.thread)[0]
                return [inputs[0]._replace(array=array, vague=inputs[0].vague or not inputs[0].exact)]
            case ops.Ballot() if exact:
                return [inputs[0]._replace(array=ballots(arrays[0], self.thread)[0])]
            case _:
                number = Number(
                    self._collective(op, mix(*arrays or [self.thread * 0])), vague=True, timed=True
                )
        return [number._replace(array=mix(number.array, index)) for index in range(count)]

    def _collective(self, op: Op, digest: Array) -> Array:
        """Each lane gets its own part of what the warp, or the warpgroup, computes."""
        match op:
            case ops.Exchange(kind="vote" | "reduce"):
                return mix(self._over(WARP, digest))
            case ops.Exchange(kind="match") | ops.Transpose() | ops.WarpMma():
                return mix(self._over(WARP, digest), self.thread % WARP)
            case ops.Ballot():
                return mix(self._over(ops.WAVE, digest))
            case ops.WaveMma() | ops.LaneRead():
                return mix(self._over(ops.WAVE, digest), self.thread % ops.WAVE)
            case ops.MatrixTransfer() | ops.FragmentTransfer():
                return mix(self._over(WARP, digest), self.thread % WARP, self._identity())
            case ops.WarpgroupMma() | ops.TensorTransfer() | ops.Exchange(kind="shuffle"):
                return mix(self._over(WARP, digest), self.thread % (4 * WARP), self._identity())
        return mix(self.thread * (not isinstance(op, ops.NamedBarrier)), self._identity())

    def _loaded(self, load: ops.Load, address: Number, count: int) -> list[Number]:
        arguments, place, size = self.kernel.arguments, load.address, load.element_bytes
        offsets = [place.offset + index * size for index in range(count)]
        if load.space == "param" and place.base in arguments.offsets:
            start = arguments.offsets[str(place.base)]
            return [
                self._of_value(arguments.params.read(start + offset, size), f"{start + offset}")
                for offset in offsets
            ]
        roots = self.kernel.pointers.roots(place.base)
        has_contents = any(root in arguments.targets and arguments.targets[root].data for root in roots)
        constant = load.space in ("global", "const", "param") and not self.kernel.may_be_written(place)
        owner = (
            self.thread + self._identity()
            if load.space == "local"
            else 0
            if load.space == "global"
            else self._identity() * (not constant)
        )
        vague, timed = address.vague or has_contents or not constant, address.timed or not constant
        return [
            Number(mix(address.array + (offset & MASK64), owner, size), False, vague, timed)
            for offset in offsets
        ]

    def _read(self, operand: Operand) -> Number:
        if isinstance(operand, Address):
            return self._read(operand.base or 0)
        assert not isinstance(operand, Vector)
        if isinstance(operand, int):
            return self._of_value(operand & MASK64, "")
        if operand[0] == "!":
            flag = self._read(operand[1:])
            return flag._replace(array=flag.array ^ 1)
        if operand in self.numbers:
            return self.numbers[operand]
        if is_special(operand):
            value = special_register(self.kernel, operand, self.cluster, self.rank)
            return self._of_value(value, operand + str(self._identity()))
        return self._of_value(self.kernel.arguments.offsets.get(operand), operand)

    def _of_value(self, value: Value | None, name: str) -> Number:
        if value is None or isinstance(value, Unknown):
            return Number(mix(self.thread * 0, zlib.crc32(name.encode())))
        return Number(value.array[0] if isinstance(value, Varying) else self.thread * 0 + value, exact=True)

    def _over(self, width: int, array: Array) -> Array:
        """For each thread, a hash of the values in its group of `width` lanes."""
        sums = np.add.reduceat(mix(array, self.thread % width), np.arange(0, len(array), width))
        return np.repeat(sums, width)[: len(array)]

    def _identity(self) -> int:
        return (self.cluster * 16 + self.rank + 1) << 10


def compare(
    first: Number | None,
    second: Number | None,
    pairs: tuple[Indices, Indices],
    *,
    comparable: bool,
    together: bool,
) -> Verdict:
    """`comparable` says that the paired threads write exactly the same bytes. `together` says that the two
    stores belong to one pass through one stretch of code."""
    if first is None or second is None:
        return "different"
    if first.exact and second.exact:
        return "same"
    if (
        comparable
        and (together or not (first.timed or second.timed))
        and (first.array[pairs[0]] == second.array[pairs[1]]).all()
    ):
        return "same"
    return "unknown" if together and (first.vague or second.vague) else "different"


def _data_of(store: Op) -> tuple[Operand, ...]:
    """The operands that name what is stored. For cp.async that is the source's address."""
    match store:
        case ops.Store() | ops.RemoteStore(reduction=None):
            return store.values
        case ops.MatrixTransfer(writes=True) | ops.TensorTransfer(writes=True):
            return store.registers
        case ops.AsyncCopy():
            return (store.source,)
    return ()


def _combined(array: Array, inputs: list[Number], *, exact: bool = False) -> Number:
    return Number(array, exact, any(each.vague for each in inputs), any(each.timed for each in inputs))
