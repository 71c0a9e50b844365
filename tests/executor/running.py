"""Launches for the tests of execution: hand-written PTX, and the kernels of programs.cu."""

from functools import cache
from pathlib import Path

import numpy as np

from unrace import Buffer, Launch
from unrace.executor import DeviceMemory, allocate, execute
from unrace.sources.nvcc import compile_cuda


def bound(ptx, *values, ctas=1, threads=32, **fields):
    """A launch, its memory, and the device's copy of each array among the arguments."""
    memory, args, arrays = DeviceMemory(), {}, []
    for position, value in enumerate(values):
        args[position] = value
        if isinstance(value, np.ndarray):
            memory.add(f"arg{position}", storage := allocate(value.nbytes, value.tobytes()))
            args[position] = Buffer(f"arg{position}")
            arrays.append(storage.view(value.dtype).reshape(value.shape))
    grid = ctas if isinstance(ctas, tuple) else (ctas, 1, 1)
    return Launch(ptx, grid=grid, block=(threads, 1, 1), args=args, **fields), memory, arrays


def snippet(body, target="sm_90a", declarations=""):
    """`at` points at the thread's word of `data`. `x` is loaded from there, and stored back."""
    return f""".version 9.1\n.target {target}\n.address_size 64\n{declarations}
        .entry snippet(.param .u64 data) {{
        ld.param.u64 start, [data]; mov.u32 tid, %tid.x; mov.u32 cta, %ctaid.x;
        mad.lo.u32 index, cta, %ntid.x, tid; mad.wide.u32 at, index, 4, start; ld.global.u32 x, [at];
        {body}
        st.global.u32 [at], x; ret; }}"""


def run_snippet(
    body, data=None, *, ctas=1, threads=32, target="sm_90a", declarations="", cluster=None, **options
):
    data = np.arange(ctas * threads, dtype=np.uint32) if data is None else data
    launch, memory, (data,) = bound(
        snippet(body, target, declarations), data, ctas=ctas, threads=threads, cluster=cluster
    )
    execute(launch, memory, **options)
    return data


@cache
def programs():
    return compile_cuda(Path(__file__).with_name("programs.cu"), "sm_90a")


def run_program(kernel, *values, ctas=1, threads=128, smem=0, **options):
    launch, memory, arrays = bound(programs(), *values, ctas=ctas, threads=threads, kernel=kernel, smem=smem)
    execute(launch, memory, **options)
    return arrays
