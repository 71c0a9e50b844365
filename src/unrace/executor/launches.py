"""Executes a launch: all its CTAs, a wave at a time."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np

from unrace.executor.arguments import Arguments
from unrace.executor.code import Code
from unrace.executor.memory import Bytes, DeviceMemory
from unrace.executor.simt.grid import Grid
from unrace.executor.simt.scheduler import Scheduler, seconds
from unrace.executor.steering import Schedule
from unrace.executor.stops import TooLong
from unrace.hardware import tensor_memory
from unrace.ir import ops
from unrace.ir.operands import Variable
from unrace.ir.program import Program
from unrace.isa.ptx.geometry import find_kernel, resolve
from unrace.isa.ptx.inlining import inlined
from unrace.isa.ptx.linking import linked
from unrace.isa.ptx.parser import parse
from unrace.model.launch import Dim3, Launch

# NumPy's overhead for each call is small beside this many elements, and a few such arrays still fit in cache.
_THREADS_PER_WAVE = 16384
_BYTES_PER_WAVE = 160 << 20
# The first wave also pays for warming up, so a projection must rest on this much of the limit.
_TRUSTED_SHARE = 0.02
_SAMPLE_SECONDS = 2.0


def execute(
    launch: Launch,
    memory: DeviceMemory,
    *,
    variables: dict[str, Bytes] | None = None,
    limit_seconds: float | None = None,
    progress: Callable[[int, int], object] | None = None,
    output: Callable[[str], object] | None = None,
    schedule: Schedule | None = None,
    ctas: Sequence[int] = (),
) -> None:
    """Runs the launch with real values, and changes `memory` in place. Raises `Stopped` if it cannot finish.

    `variables` keeps the module's own variables between launches. `progress` gets the CTAs done and their
    total, and `output` what the kernel prints. Past `limit_seconds`, or as soon as the pace shows that it
    will be, it raises `TooLong`. With `ctas`, only the clusters of those are run.
    """
    grid, code = _prepare(launch, memory, variables, output or sys.stdout.write, schedule)
    if ctas:
        grid.keep_clusters_of(ctas)
    total, began, reported = grid.clusters * grid.cluster_size, seconds(), -1

    def tick(done: int) -> None:
        nonlocal reported
        spent, is_new = seconds() - began, done != reported
        if progress and is_new:
            progress(done, total)
        reported = done
        if limit_seconds is not None and done < total:
            projected = spent * total / done if done and is_new else spent
            if projected > limit_seconds and spent > _TRUSTED_SHARE * limit_seconds:
                raise TooLong(projected, at_least=projected == spent)

    _run(grid, code, tick, schedule.resident_ctas if schedule else 0)


def estimate_seconds(
    launch: Launch, memory: DeviceMemory, variables: dict[str, Bytes] | None = None
) -> float:
    """Runs the first wave and undoes its writes. If even that takes seconds, the answer is a lower bound."""
    grid, code = _prepare(launch, memory, variables, lambda _: None, None)
    grid.undo, began, sampled = [], seconds(), 0

    def tick(done: int) -> None:
        nonlocal sampled
        sampled = done or grid.clusters_started * grid.cluster_size
        if done or seconds() - began > _SAMPLE_SECONDS:
            raise TooLong(0)

    try:
        with suppress(TooLong):
            _run(grid, code, tick, 0)
        return (seconds() - began) * grid.clusters * grid.cluster_size / sampled
    finally:
        for cells, index, old in reversed(grid.undo):
            cells[index] = old


def _prepare(
    launch: Launch,
    memory: DeviceMemory,
    variables: dict[str, Bytes] | None,
    output: Callable[[str], object],
    schedule: Schedule | None,
) -> tuple[Grid, Code]:
    launch, program = resolved(launch)
    code = Code(program, schedule) if schedule else _code(program)
    return Grid(launch, Arguments(launch, program, memory, variables), output), code


def resolved(launch: Launch) -> tuple[Launch, Program]:
    """The launch with what it leaves to the PTX filled in, and its kernel."""
    kernel, arch, block, cluster = _geometry(
        launch.ptx,
        launch.ptx_name,
        launch.kernel,
        launch.arch,
        launch.grid,
        launch.block,
        launch.cluster,
        launch.smem,
    )
    launch = replace(launch, kernel=kernel, arch=arch, block=block, cluster=cluster)
    return launch, _program(launch.ptx, launch.ptx_name, kernel)


@lru_cache(maxsize=1024)
def _geometry(
    ptx: str,
    ptx_name: str,
    kernel: str | None,
    arch: str | None,
    grid: Dim3,
    block: Dim3 | None,
    cluster: Dim3 | None,
    smem: int | None,
) -> tuple[str | None, str | None, Dim3 | None, Dim3 | None]:
    """Cached apart from the launch, whose buffers must not be kept."""
    resolved = resolve(Launch(ptx, kernel, arch, grid, block, cluster, smem, ptx_name=ptx_name))
    return resolved.kernel, resolved.arch, resolved.block, resolved.cluster


@lru_cache(maxsize=32)
def _program(ptx: str, ptx_name: str, kernel: str) -> Program:
    module = parse(ptx, ptx_name)
    program = inlined(module, find_kernel(module, kernel))
    if any(op.callee in module.functions or op.callee in program.writers for _, op in program.find(ops.Call)):
        program = inlined(module, linked(module, find_kernel(module, kernel)))
    functions = {name: Variable(name, "function", "b8", 0, 1) for name in module.functions}
    return replace(program, variables=program.variables | functions)


_code = lru_cache(maxsize=32)(Code)


def _run(grid: Grid, code: Code, tick: Callable[[int], None], resident_ctas: int) -> None:
    grid.is_steered = code.is_steered
    scheduler = Scheduler(
        grid, code, _clusters_per_wave(grid, code.program, len(code.operands.initial)), tick
    )
    with np.errstate(all="ignore"):
        scheduler.run(together=-(-resident_ctas // grid.cluster_size))


def _clusters_per_wave(grid: Grid, program: Program, slots: int) -> int:
    per_cta = grid.arguments.shared_bytes + grid.width * (4 * slots + grid.arguments.local_bytes)
    if ops.TensorAllocate in program.by_type:
        per_cta += 4 * tensor_memory.LANES * tensor_memory.COLUMNS
    most = max(1, min(_THREADS_PER_WAVE // grid.width, _BYTES_PER_WAVE // per_cta) // grid.cluster_size)
    waves = -(-grid.clusters // most)
    return -(-grid.clusters // waves)
