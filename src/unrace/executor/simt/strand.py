"""Threads of a wave that are at the same instruction, with their registers.

A strand covers a rectangle of `rows` (CTAs) and `threads` (whole warps), of which `mask` marks its own. A
register is a NumPy scalar or a 2-D array that broadcasts to the rectangle. Values are never changed in place,
so strands share them when they split, and need to merge only the registers that they no longer share.
"""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum, IntEnum, auto
from typing import Any

import numpy as np

from unrace.executor.simt.wave import Wave
from unrace.ir.arithmetic.lanes import Lanes, select
from unrace.model.threads import WARP

Registers = list[Lanes]


class Signal(Enum):
    """A step gives None to go on with the next."""

    JUMPED = auto()
    BLOCKED = auto()
    EXITED = auto()


class Patience(IntEnum):
    """What ends a wait that nobody else ends, in the order in which the scheduler tries it."""

    HELD = auto()  # the schedule is only keeping it back
    TIMES_OUT = auto()
    FOREVER = auto()


Step = Callable[["Strand", Registers], Signal | None]


class Strand:
    def __init__(
        self, wave: Wave, pc: int, registers: Registers, rows: Lanes, threads: Lanes, mask: Lanes | None
    ) -> None:
        self.wave, self.pc, self.registers = wave, pc, registers
        self.is_blocked = self.is_parked = False
        self.forced: Patience | None = None  # the scheduler has ended a wait of this kind
        self.ready: Lanes | None = None  # the threads of a blocked strand that could go on
        self.patience = Patience.FOREVER
        self.awaits: Callable[[], str] = str
        self._cover(rows, threads, mask)

    def _cover(self, rows: Lanes, threads: Lanes, mask: Lanes | None) -> None:
        self.rows, self.threads, self.shape = rows, threads, (len(rows), len(threads))
        self.column = rows[:, None]
        self.keep(mask)

    def keep(self, mask: Lanes | None) -> None:
        self.mask = None if mask is None or np.count_nonzero(mask) == mask.size else mask
        self.whole_at = 0  # the widest group of threads in which none is known to be missing
        self.steps_masked = 0  # since the mask changed; -1 once it is known that no smaller rectangle fits

    def full(self, value: Lanes) -> Lanes:
        if value.shape == self.shape:
            return value
        spread = np.empty(self.shape, value.dtype)
        spread[...] = value
        return spread

    def among(self, flags: Lanes) -> Lanes:
        """True in the strand's own threads where `flags` is."""
        return flags if self.mask is None else flags & self.mask

    def own(self) -> Lanes:
        return self.full(self.among(np.True_))

    def window(self, array: Lanes) -> Lanes:
        """The strand's rectangle of an array over the wave."""
        return array if array.shape == self.shape else array[self.column, self.threads]

    def in_wave(self, flags: Lanes = np.True_) -> Lanes:
        """Those of the strand's threads that have the flag, as an array over the wave."""
        spread = np.zeros(self.wave.live.shape, bool)
        spread[np.s_[:] if spread.shape == self.shape else (self.column, self.threads)] = self.among(flags)
        return spread

    def active(self, *values: Lanes) -> list[Lanes]:
        """Each thread's row, and its element of each value, as flat arrays."""
        rows, threads = self.own().nonzero()

        def pick(value: Lanes) -> Lanes:
            if not value.ndim:
                return np.full(len(rows), value)
            return value[rows if value.shape[0] > 1 else rows * 0, threads if value.shape[1] > 1 else 0]

        return [self.rows[rows], *map(pick, values)]

    def alike(self, *values: Lanes) -> Iterator[tuple[Lanes, list[int]]]:
        """The rows of the threads, once for each thread, in groups that have the same values."""
        rows, *columns = self.active(*values)
        table = np.array(columns, np.uint64)
        while rows.size:
            same = (table == table[:, :1]).all(axis=0)
            yield rows[same], table[:, 0].tolist()
            rows, table = rows[~same], table[:, ~same]

    def name_first(self, flags: Lanes = np.True_) -> str:
        row, thread = divmod(int(self.full(self.among(flags)).argmax()), self.shape[1])
        return self.wave.name_of(self.rows[row], self.threads[thread])

    def first(self, value: Lanes, flags: Lanes = np.True_) -> int:
        return int(self.full(value).flat[self.full(self.among(flags)).argmax()])

    def wait_for(
        self, ready: Lanes, awaits: Callable[[], str], patience: Patience = Patience.FOREVER
    ) -> Signal | None:
        """Blocks unless every thread is `ready`, or the scheduler has ended the wait."""
        if not np.count_nonzero(self.among(~ready)):
            return None
        if self.forced is patience:
            self.forced = None
            return None
        self.ready = ready if np.count_nonzero(self.among(ready)) else None
        self.awaits, self.patience = awaits, patience
        return Signal.BLOCKED

    def copy(self, mask: Lanes | None) -> "Strand":
        return Strand(self.wave, self.pc, self.registers.copy(), self.rows, self.threads, mask)

    def split(self, flags: Lanes) -> "Strand":
        """The threads in `flags` leave for a new strand. There must be some on each side."""
        other = self.copy(self.among(flags))
        self.keep(self.among(~flags))
        self.wave.strands.append(other)
        return other

    def shrink(self, live: Iterable[int]) -> None:
        """Drops the CTAs and warps in which the strand has no thread."""
        own = self.own()
        rows = np.flatnonzero(own.any(axis=1))
        threads = np.flatnonzero(own.any(axis=0).reshape(-1, WARP).any(axis=1).repeat(WARP))
        if (len(rows), len(threads)) != self.shape:

            def cut(value: Lanes) -> Lanes:
                for axis, kept in enumerate((rows, threads)[: value.ndim]):
                    value = value.take(kept, axis) if value.shape[axis] > len(kept) else value
                return value

            for slot in live:
                self.registers[slot] = cut(self.registers[slot])
            self._cover(self.rows[rows], self.threads[threads], cut(self.mask))
        self.steps_masked = -1

    def absorb(self, other: "Strand", live: list[int]) -> None:
        if not (_same(self.rows, other.rows) and _same(self.threads, other.threads)):
            rows, threads = np.union1d(self.rows, other.rows), np.union1d(self.threads, other.threads)
            self._grow(rows, threads, live)
            other._grow(rows, threads, live)
        mine, theirs, mask = self.registers, other.registers, self.mask
        assert mask is not None
        for slot in live:
            a, b = mine[slot], theirs[slot]
            if a is not b and (a.ndim or b.ndim or a.dtype is not b.dtype or a.tobytes() != b.tobytes()):
                mine[slot] = select(mask, a, b)
        self.keep(mask | other.mask)
        self.is_blocked = False
        self.is_parked &= other.is_parked

    def _grow(self, rows: Lanes, threads: Lanes, live: list[int]) -> None:
        """A new place gets a neighbour's value, which no one reads."""
        inside = np.isin(rows, self.rows)[:, None] & np.isin(threads, self.threads)
        nearest: list[Lanes] = [
            np.searchsorted(old, new) for old, new in ((self.rows, rows), (self.threads, threads))
        ]

        def spread(value: Lanes) -> Lanes:
            for axis, index in enumerate(nearest[: value.ndim]):
                value = value.take(index, axis, mode="clip") if 1 < value.shape[axis] < len(index) else value
            return value

        for slot in live:
            self.registers[slot] = spread(self.registers[slot])
        self._cover(rows, threads, inside & spread(self.among(np.True_)))


def _same(first: Any, second: Any) -> bool:
    return first is second or np.array_equal(first, second)
