"""NVRTC and the driver API, with no line info asked for. With `racy`, a kernel does not wait for a fill."""

import sys

import numpy as np
from cuda.bindings import driver, nvrtc

SOURCE = b'extern "C" __global__ void square(int* values) { values[threadIdx.x] *= values[threadIdx.x]; }'


def call(function, *arguments):
    status, *results = function(*arguments)
    assert not status, (function, status)
    return results[0] if results else None


program = call(nvrtc.nvrtcCreateProgram, SOURCE, b"square.cu", 0, [], [])
call(nvrtc.nvrtcCompileProgram, program, 1, [b"-arch=sm_90"])
call(nvrtc.nvrtcGetCUBIN, program, cubin := bytes(call(nvrtc.nvrtcGetCUBINSize, program)))

call(driver.cuInit, 0)
call(driver.cuCtxSetCurrent, call(driver.cuDevicePrimaryCtxRetain, 0))
kernel = call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, cubin), b"square")
first, second = (call(driver.cuStreamCreate, 1) for _ in range(2))
values, filled, seen = call(driver.cuMemAlloc, 128), call(driver.cuEventCreate, 0), np.zeros(32, "i")
call(driver.cuMemsetD32Async, values, 7, 32, first)
call(driver.cuEventRecord, filled, first)
if "racy" not in sys.argv:
    call(driver.cuStreamWaitEvent, second, filled, 0)
call(driver.cuLaunchKernel, kernel, 1, 1, 1, 32, 1, 1, 0, second, ((values,), (None,)), 0)
call(driver.cuCtxSynchronize)
call(driver.cuMemcpyDtoH, seen, values, 128)
print(seen.sum())
