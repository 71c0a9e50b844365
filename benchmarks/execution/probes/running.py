"""What a probe is, and the two ways to run one."""

import hashlib
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from unrace.executor import DeviceMemory, allocate, execute
from unrace.model.launch import Buffer, Launch, TensorMap
from unrace.sources.cuda.tensor_maps import to_driver

HEADER = ".version 8.7\n.target sm_90a\n.address_size 64\n"


@dataclass(frozen=True)
class Probe:
    """The kernel takes a buffer that starts as `data` and, if given, a map of the tensor at its start.

    Its result is the buffer from `first_result` on. With a `bound`, the results are numbers of the type
    `inexact`.
    """

    name: str
    ptx: str
    data: bytes
    first_result: int
    threads: int
    ctas: int = 1
    tensor_map: TensorMap | None = None
    inexact: str = ""
    bound: tuple[float, float] = (0, 0)  # relative (if negative, to the largest result) and absolute
    any_nan: str = ""  # a type in which all NaNs count as the same


def noise(seed: str, count: int, dtype="u1") -> np.ndarray:
    """The same on every machine and with every NumPy."""
    return np.frombuffer(
        hashlib.shake_128(seed.encode()).digest(count * np.dtype(dtype).itemsize), dtype
    ).copy()


def on_cpu(probe: Probe) -> bytes:
    memory, args = DeviceMemory(), {0: Buffer("data")}
    memory.add("data", data := allocate(len(probe.data), probe.data))
    if probe.tensor_map:
        args[1] = replace(probe.tensor_map, buffer=Buffer("data"))
    execute(Launch(probe.ptx, grid=(probe.ctas, 1, 1), block=(probe.threads, 1, 1), args=args), memory)
    return data[probe.first_result :].tobytes()


def assembled(probe: Probe) -> bytes | None:
    """None if the instruction does not exist on Hopper."""
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "probe.ptx")).write_text(probe.ptx)
        cubin = source.with_suffix(".cubin")
        failed = subprocess.run(
            ["ptxas", "-arch=sm_90a", source, "-o", cubin], capture_output=True
        ).returncode
        return None if failed else cubin.read_bytes()


def on_card(driver, probe: Probe, cubin: bytes) -> bytes:
    from unrace.sources.cuda.shapes import Shape

    driver.write(address := driver.allocate(len(probe.data)), probe.data)
    args = [address, driver.encode(to_driver(probe.tensor_map, address))] if probe.tensor_map else [address]
    driver.launch(
        driver.function(driver.load(cubin), "probe"), Shape((probe.ctas, 1, 1), (probe.threads, 1, 1)), args
    )
    driver.synchronize()
    return driver.read(address, len(probe.data))[probe.first_result :]
