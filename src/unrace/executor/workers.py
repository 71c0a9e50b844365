"""Shares the rest of a long launch among forked processes, which send back what they write to global memory.

Threads would only take turns at the interpreter. It is done only where CTAs cannot see each other's work.
"""

import gc
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple, NoReturn

import numpy as np

from unrace.executor.scheduler import Scheduler
from unrace.executor.steps.control import polls
from unrace.ir import ops
from unrace.ir.arithmetic.lanes import Lanes
from unrace.model.errors import ToolError

_BYTES_IN_ALL_WORKERS = 400 << 20
_SECONDS_BETWEEN_REPORTS = 0.25


class _Report(NamedTuple):
    """Since the last one. A write is an address in its region, a cell size, and the cells' numbers and
    values.
    """

    ctas: int
    seconds: float
    regions: list[int]
    writes: list[tuple[int, int, Lanes, Lanes]]


def usable_workers(scheduler: Scheduler, jobs: int | None) -> int:
    grid, per_wave = scheduler.grid, scheduler.clusters_per_wave
    if sys.platform != "linux" or grid.is_steered or grid.clusters <= 2 * per_wave:
        return 1
    if any(map(_involves_other_ctas, scheduler.code.program.body)):
        return 1
    most = min(jobs or len(os.sched_getaffinity(0)), -(-grid.clusters // per_wave) - 1)
    return max(1, min(most, _BYTES_IN_ALL_WORKERS // (per_wave * scheduler.bytes_per_cluster)))


def _involves_other_ctas(op: ops.Op) -> bool:
    if isinstance(op, ops.Load | ops.Atomic):
        return op.space is not ops.StateSpace.SHARED and (isinstance(op, ops.Atomic) or polls(op))
    return isinstance(op, ops.Call | ops.TryCancel) or (isinstance(op, ops.BulkCopy) and bool(op.reduction))


def share_out(scheduler: Scheduler, workers: int, tick: Callable[[int, float], None]) -> None:
    """`tick` gets the CTAs done, and the processor time of all the workers."""
    grid, done, seconds = scheduler.grid, scheduler.ctas_done, 0.0
    running: dict[Any, int] = {}
    try:
        for clusters in np.array_split(grid.start_clusters(grid.clusters), workers):
            receiver, sender = Pipe(duplex=False)
            with warnings.catch_warnings():  # The child takes no lock that another thread may hold.
                warnings.simplefilter("ignore", DeprecationWarning)
                process = os.fork()
            if not process:
                _work(scheduler, clusters, [*running, receiver], sender)
            sender.close()
            running[receiver] = process
        while running:
            for ready in wait(list(running)):
                if report := _take(scheduler, ready):
                    done, seconds = done + report.ctas, seconds + report.seconds
                    tick(done, seconds)
                else:
                    _end(ready, running.pop(ready))
    finally:
        for receiver, process in running.items():
            os.kill(process, signal.SIGKILL)
            _end(receiver, process)


def _end(receiver: Any, process: int) -> None:
    receiver.close()
    with suppress(ChildProcessError):  # The program may collect its children itself.
        os.waitpid(process, 0)


def _take(scheduler: Scheduler, receiver: Any) -> _Report | None:
    """None once the worker has finished."""
    try:
        report = receiver.recv()
    except EOFError:
        raise ToolError(
            "a process that was executing a part of the launch was killed; is memory short?"
        ) from None
    if isinstance(report, Exception):
        raise report
    if report is not None:
        regions: dict[int, Any] = {
            address: scheduler.grid.memory.region_at(address) for address in report.regions
        }
        for address, size, index, values in report.writes:
            regions[address].cells(size)[0][index] = values
    return report


def _work(scheduler: Scheduler, clusters: Lanes, inherited: list[Connection], sender: Connection) -> NoReturn:
    grid, reported, last = scheduler.grid, 0, time.thread_time()

    def report(done: int) -> None:
        nonlocal reported, last
        now, journal = time.thread_time(), grid.journal or []
        if done > reported or now - last > _SECONDS_BETWEEN_REPORTS:
            writes = [
                (each.address, size, index, each.cells(size)[0][index]) for each, size, index, _ in journal
            ]
            regions = [each.address for each in grid.memory.regions if each.array.size]
            sender.send(_Report(done - reported, now - last, regions, writes))
            grid.journal, reported, last = [], done, now

    try:
        gc.disable()  # The program's own garbage has finalizers, which must run only in the parent.
        for receiver in inherited:  # So that a worker whose parent has gone finds its pipe broken.
            receiver.close()
        grid.run_only(clusters)
        grid.journal, scheduler.ctas_done = [], 0
        scheduler.run(report)
        sender.send(None)
    except Exception as error:
        sender.send(error)
    finally:
        os._exit(0)
