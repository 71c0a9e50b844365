"""Proves for the whole grid that what two stores write is a function of the address, as in a halo.

Only the few operations between the inputs and the stores are numbered, for all the CTAs of a class at once.
Data may pass through shared memory by plain stores. It gives up on any other way, and under a branch on
unknown data.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from unrace.checker.judging.dataflow.across_lanes import Lanewise
from unrace.checker.judging.dataflow.dependences import Dependences
from unrace.checker.judging.dataflow.domain import Array, as_bytes
from unrace.checker.judging.dataflow.numbers import Numbers
from unrace.checker.judging.dataflow.operands import destinations_of, operands_of
from unrace.checker.judging.dataflow.recording import Ran, Recorder
from unrace.checker.outcomes import Run
from unrace.checker.special_registers import is_special
from unrace.checker.values import MASK64, Unknown, Varying
from unrace.ir import ops
from unrace.ir.operands import Scalar
from unrace.model.threads import Indices, members

_THREADS_AT_ONCE = 1 << 16
_MAX_WORK = 1 << 27  # operations times threads
_MAX_STORED = 1 << 24
_SHARED_BYTES_AT_ONCE = 1 << 23


class _GaveUp(Exception):
    pass


def agree_wherever_they_meet(dependences: Dependences, *stores: ops.Op) -> bool:
    if (
        not all(isinstance(op, ops.Store) for op in stores)
        or len({getattr(op, "size_bytes", 0) for op in stores}) > 1
    ):
        return False
    kernel, watched, shared_bytes = dependences.kernel, dependences.computing(stores), 0
    if any(map(dependences.reads_chip, watched)):
        writers = list(filter(dependences.writes_chip, kernel.program.body))
        if kernel.cluster_size > 1 or not all(map(_is_plainly_shared, writers)):
            return False
        watched, shared_bytes = dependences.computing([*stores, *writers]), kernel.arguments.shared_end
    recorder = Recorder(kernel, watched, operands_of, keeps_clusters=True)
    work = stored = 0
    found: list[tuple[Array, Array]] = []
    try:
        for run in recorder.grid():
            steps, rows = _needed(dependences, run, stores), recorder.rows[run]
            work += len(steps) * len(rows) * dependences.kernel.threads
            stored += sum(ran.mask.bit_count() for ran in steps if ran.origin in stores) * len(rows)
            if work > _MAX_WORK or stored > _MAX_STORED or not run.trace.finished:
                return False
            count = max(
                1, min(_THREADS_AT_ONCE // kernel.threads, _SHARED_BYTES_AT_ONCE // (shared_bytes or 1))
            )
            for start in range(0, len(rows), count):
                found += _Class(dependences, rows[start : start + count], shared_bytes).stored(steps)
    except _GaveUp:
        return False
    if not found:
        return False
    addresses, values = (np.concatenate(each) for each in zip(*found, strict=True))
    order = np.argsort(addresses, kind="stable")
    return not np.diff(values[order])[np.diff(addresses[order]) == 0].any()


def _is_plainly_shared(op: ops.Op) -> bool:
    if isinstance(op, ops.MatrixTransfer):
        return op.space is ops.StateSpace.SHARED and op.shape == "m8n8"
    return isinstance(op, ops.Load | ops.Store) and (op.space, op.order) == (
        ops.StateSpace.SHARED,
        ops.Order.WEAK,
    )


def _needed(dependences: Dependences, run: Run, stores: tuple[ops.Op, ...]) -> list[Ran]:
    """The stores, and what they take values from that the slice does not know."""
    wanted: dict[tuple[int, Scalar], int] = defaultdict(int)
    steps, reads_shared = [], False
    for ran in (
        event for chunk in run.trace.chunks[::-1] for event in chunk.events[::-1] if type(event) is Ran
    ):
        op = ran.origin
        is_shared = _is_plainly_shared(op)
        is_kept = op in stores or (is_shared and reads_shared and not op.results)
        if not is_kept and not any(wanted[ran.cta, name] & ran.mask for name in op.results):
            continue
        reads_shared |= is_shared
        is_input = isinstance(op, ops.Load) and dependences.is_input(op)
        is_placed = not (op in stores or is_shared) or not _is_open(ran, operands_of(op)[0])
        is_simple = (
            isinstance(op, ops.Compute | ops.Move | ops.Exchange | ops.WarpMma) or is_input or is_shared
        )
        if not is_placed or not (op in stores or (is_simple and not ran.maybe and not ran.guard_is_open)):
            raise _GaveUp
        for name in op.results:
            wanted[ran.cta, name] &= ~ran.mask
        for name in (name for name in operands_of(op) if _is_open(ran, name)):
            wanted[ran.cta, str(name).lstrip("!")] |= (
                -1 if isinstance(op, ops.Exchange | ops.WarpMma) else ran.mask
            )
        steps.append(ran)
    if any(threads and is_special(str(name)) for (_, name), threads in wanted.items()):
        raise _GaveUp
    return steps[::-1]


def _is_open(ran: Ran, name: Scalar) -> bool:
    return isinstance(name, str) and isinstance(ran.values[name], Unknown)


class _Class:
    """Some clusters of a class, whose threads lie end to end."""

    def __init__(self, dependences: Dependences, rows: Indices, shared_bytes: int) -> None:
        self.rows, self.numbers = rows, Numbers(strict_only=True)
        self.each = -(-dependences.kernel.threads // ops.WAVE) * ops.WAVE
        self.lanes = Lanewise(self.numbers, self.each * len(rows))
        self.nothing = np.zeros_like(self.lanes.thread)
        self.registers: dict[tuple[int, Scalar], Array] = {}
        # What was never written agrees with nothing.
        size = (self.numbers.rows, len(rows), shared_bytes)
        self.shared = np.random.default_rng(int(rows[0])).integers(256, size=size, dtype=np.uint8)

    def stored(self, steps: list[Ran]) -> Iterator[tuple[Array, Array]]:
        """Addresses, each with a hash of its data."""
        for ran in steps:
            op, runs = ran.origin, np.tile(np.isin(np.arange(self.each), members(ran.mask)), len(self.rows))
            inputs = [self._read(ran, name) for name in operands_of(op)]
            if isinstance(op, ops.Store) and not _is_plainly_shared(op):
                data = as_bytes([self.lanes.full(each)[:, runs] for each in inputs[1:]], op.element_bytes)
                yield (
                    inputs[0][0, runs] + (op.address.offset & MASK64),
                    self.numbers.fold(self.numbers.fold(data).T),
                )
                continue
            results = (
                self._through_shared(op, inputs, runs)
                if _is_plainly_shared(op)
                else self._results(op, inputs)
            )
            for name, result in zip(destinations_of(op), results, strict=False):
                self.registers[ran.cta, str(name)] = np.where(
                    runs, result, self.registers.get((ran.cta, str(name)), 0)
                )

    def _through_shared(self, op: ops.Op, inputs: list[Array], runs: Array) -> list[Array]:
        assert isinstance(op, ops.Load | ops.Store | ops.MatrixTransfer)
        lanes, size = self.lanes, 16 if isinstance(op, ops.MatrixTransfer) else op.size_bytes
        runs = runs & (lanes.lane < op.rows) if isinstance(op, ops.MatrixTransfer) else runs
        starts = (inputs[0][0] + (op.address.offset & MASK64)).astype(np.uint32).astype(np.int64) * runs
        if starts.max() + size > self.shared.shape[2]:
            raise _GaveUp
        owners, places = np.arange(lanes.width)[:, None] // self.each, starts[:, None] + np.arange(size)
        if isinstance(op, ops.Load):
            return lanes.words(op, self.shared[:, owners, places])
        if isinstance(op, ops.Store):
            data = as_bytes([lanes.full(each) for each in inputs[1:]], op.element_bytes)
        elif op.writes:
            data = lanes.stored_matrices(op, inputs[1:])
        else:
            return lanes.loaded_matrices(op, self.shared[:, owners, places])
        self.shared[:, owners[runs], places[runs]] = data[:, runs]
        return []

    def _results(self, op: ops.Op, inputs: list[Array]) -> list[Array]:
        if isinstance(op, ops.Load):
            starts = (op.address.offset + at * op.element_bytes & MASK64 for at in range(op.elements))
            return [self.numbers.combine(inputs[0] + start, salt=op.element_bytes) for start in starts]
        results = self.lanes.results(op, inputs, [each if len(each) == 1 else None for each in inputs])
        if results is None:
            raise _GaveUp
        return results

    def _read(self, ran: Ran, name: Scalar) -> Array:
        value = ran.values[name] if isinstance(name, str) else name & MASK64
        if isinstance(value, Unknown):
            flips = str(name).startswith("!")
            return self.registers.get((ran.cta, str(name).lstrip("!")), self.nothing) ^ flips
        if not isinstance(value, Varying):
            return self.nothing + value
        table = value.of_clusters(self.rows)
        return np.broadcast_to(
            table[:, np.arange(self.each) % table.shape[1]], (len(self.rows), self.each)
        ).reshape(1, -1)
