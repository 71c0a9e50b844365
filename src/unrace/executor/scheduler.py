"""Who runs next. Any order would be a legal one; this one keeps the arrays large.

The code is laid out so that a block comes after those that lead to it. The strand that is furthest behind
runs until it catches up with another, and they merge. Only when nothing can run are strands split, spinning
loops given another turn, waits timed out, and further CTAs started.
"""

from collections.abc import Callable
from itertools import count
from operator import attrgetter

import numpy as np

from unrace.executor.code import Code
from unrace.executor.simt.grid import Grid
from unrace.executor.simt.strand import Patience, Signal, Strand
from unrace.executor.simt.wave import Wave
from unrace.executor.steering import InFlight
from unrace.executor.stops import MISFITS, Fault, Stopped, misfit
from unrace.hardware.tensor_memory import COLUMNS, LANES
from unrace.ir import ops

# NumPy's overhead for each call is small beside this many elements, and a few such arrays still fit in cache.
_THREADS_PER_WAVE = 16384
_BYTES_PER_WAVE = 160 << 20
# Rounds in which nobody saw anything new. Registers that still change may be a count of tries.
_HANG_ROUNDS, _HANG_ROUNDS_IF_COUNTING = 64, 20_000
_RESIDENT_THREADS_PER_SM = 2048
# Shrinking a strand costs about as much as one step for each live register, and so does growing it back.
_STEPS_BEFORE_SHRINKING = 24
_TURNS_BETWEEN_CLOCK_READINGS = 16
_BY_PC = attrgetter("pc")


class Scheduler:
    def __init__(self, grid: Grid, code: Code) -> None:
        self.grid, self.code = grid, code
        self.waves: list[Wave] = []
        self.ctas_done = self._idle_rounds = 0
        self._news = -1
        self._registers_seen: set[int] = set()
        per_thread = 4 * len(code.operands.initial) + grid.arguments.local_bytes
        tensor_memory = 4 * LANES * COLUMNS * (ops.TensorAllocate in code.program.by_type)
        self.bytes_per_cluster = (
            grid.arguments.shared_bytes + tensor_memory + grid.width * per_thread
        ) * grid.cluster_size

    @property
    def clusters_per_wave(self) -> int:
        grid = self.grid
        most = min(
            _THREADS_PER_WAVE // (grid.width * grid.cluster_size), _BYTES_PER_WAVE // self.bytes_per_cluster
        )
        waves = -(-grid.clusters // max(1, most))
        return -(-grid.clusters // waves)

    @np.errstate(all="ignore")
    def run(
        self, tick: Callable[[int], None], *, until: Callable[[], bool] = bool, together: int = 0
    ) -> None:
        """Runs every CTA, or until it is told to stop between waves. The first `together` start before any
        runs.

        `tick` is called now and then, and when a wave ends, with the number of CTAs that have finished.
        """
        self._start_wave()
        while self.grid.clusters_started * self.grid.cluster_size < together and self._start_wave():
            pass
        for turn in count(1):
            done = self.ctas_done
            if not self._give_turn():
                self._resolve_standstill()
            if self.ctas_done != done or not turn % _TURNS_BETWEEN_CLOCK_READINGS:
                tick(self.ctas_done)
            if not self.waves and (until() or not self._start_wave()):
                return

    def _start_wave(self) -> bool:
        grid = self.grid
        clusters = grid.start_clusters(self.clusters_per_wave)
        if clusters.size:
            grid.news += 1
            self.waves.append(wave := Wave(grid, clusters))
            registers, threads = self.code.registers_for(wave), np.arange(grid.width)
            wave.strands.append(Strand(wave, 0, registers, wave.rows, threads, wave.live[:1].copy()))
        return bool(clusters.size)

    def _give_turn(self) -> bool:
        for wave in self.waves:
            strands = self._merged(wave)
            for index, strand in enumerate(strands):
                if not (strand.is_blocked or strand.is_parked):
                    ahead = strands[index + 1].pc if index + 1 < len(strands) else len(self.code.steps)
                    self._run(strand, ahead)
                    return True
        return False

    def _merged(self, wave: Wave) -> list[Strand]:
        strands = wave.strands
        strands.sort(key=_BY_PC)
        for index in range(len(strands) - 1, 0, -1):
            first, second = strands[index - 1 : index + 1]
            if first.pc == second.pc:
                first.absorb(strands.pop(index), self.code.live_at(first.pc))
        return strands

    def _run(self, strand: Strand, stop: int) -> None:
        start = pc = strand.pc
        if strand.mask is not None and strand.steps_masked >= 0:
            stop = min(stop, start + self._shrink_if_due(strand))
        steps, registers, signal = self.code.steps, strand.registers, None
        try:
            for pc in range(start, stop):
                if signal := steps[pc](strand, registers):
                    break
            else:
                pc = stop
        except Stopped as stopped:
            raise stopped.at(self.code.ops[pc]) from None
        except MISFITS as error:
            raise misfit(error).at(self.code.ops[pc]) from error
        if strand.steps_masked >= 0:
            strand.steps_masked += pc - start
        if signal is not Signal.JUMPED:
            strand.pc = pc
        if pc > start or signal is not Signal.BLOCKED:
            strand.forced = None
            self._wake(strand.wave)
        if signal is Signal.BLOCKED:
            strand.is_blocked = True
        elif signal is Signal.EXITED:
            self._retire(strand)

    def _shrink_if_due(self, strand: Strand) -> int:
        """Gives the number of steps after which to ask again."""
        if self.code.is_steered:
            return len(self.code.steps)
        live = self.code.live_at(strand.pc)
        left = _STEPS_BEFORE_SHRINKING + len(live) - strand.steps_masked
        if left > 0 and len(strand.wave.strands) > 1:
            return left
        strand.shrink(live)
        return len(self.code.steps)

    def _wake(self, wave: Wave) -> None:
        for strand in wave.strands:
            strand.is_blocked = False

    def _retire(self, strand: Strand) -> None:
        wave = strand.wave
        wave.strands.remove(strand)
        self.grid.news += 1
        if wave.strands:
            wave.live = wave.live & ~strand.in_wave()
            for notify in wave.on_exit:
                notify(strand.rows)
            return
        while self.code.is_steered and wave.unit(InFlight).land_oldest():
            pass
        self.waves.remove(wave)
        self.ctas_done = self.grid.clusters_started * self.grid.cluster_size - sum(
            each.size for each in self.waves
        )
        wave.release()

    def _resolve_standstill(self) -> None:
        strands = [strand for wave in self.waves for strand in wave.strands]
        for strand in strands:
            if strand.is_blocked and strand.ready is not None:
                self._let_ready_threads_go(strand)
                return
        self._idle_rounds = self._idle_rounds + 1 if self.grid.news == self._news else 0
        self._news = self.grid.news
        parked = [strand for strand in strands if strand.is_parked]
        for strand in parked:
            strand.is_parked = False
        if parked and self._idle_rounds < 2:
            return
        if self.code.is_steered and self._end_a_delay(strands):
            self.grid.news += 1
            return
        impatient = [
            strand for strand in strands if strand.is_blocked and strand.patience is Patience.TIMES_OUT
        ]
        for strand in impatient:
            strand.is_blocked, strand.forced = False, Patience.TIMES_OUT
        resident = sum(wave.live.size for wave in self.waves)
        if parked and resident < self.grid.sm_count * _RESIDENT_THREADS_PER_SM and self._start_wave():
            return
        if not (parked or impatient) or self._spins_forever(parked + impatient):
            raise self._hang(parked or impatient or strands)

    def _let_ready_threads_go(self, strand: Strand) -> None:
        """They run at once, or the two parts would merge again."""
        going = strand.split(strand.ready)
        strand.ready = None
        self._run(going, going.pc + 1)

    def _end_a_delay(self, strands: list[Strand]) -> bool:
        for strand in strands:
            if strand.is_blocked and strand.patience is Patience.HELD:
                strand.is_blocked, strand.forced = False, Patience.HELD
                return True
        for wave in self.waves:
            if wave.unit(InFlight).land_oldest():
                self._wake(wave)
                return True
        return False

    def _spins_forever(self, strands: list[Strand]) -> bool:
        if self._idle_rounds < _HANG_ROUNDS:
            self._registers_seen.clear()
            return False
        values = (strand.registers[slot] for strand in strands for slot in self.code.live_at(strand.pc))
        self._registers_seen.add(hash(tuple(value.tobytes() for value in values)))
        repeats = self._idle_rounds - _HANG_ROUNDS - len(self._registers_seen)
        return repeats > _HANG_ROUNDS or self._idle_rounds > _HANG_ROUNDS_IF_COUNTING

    def _hang(self, strands: list[Strand]) -> Stopped:
        strand = strands[0]
        awaited = strand.awaits() or "for memory that no running thread changes"
        return Fault(f"the launch hangs: {strand.name_first()} waits {awaited}", "hang").at(
            self.code.ops[strand.pc]
        )
