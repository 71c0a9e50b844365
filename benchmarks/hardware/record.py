"""Run the experiments on a Hopper GPU: `python -m benchmarks.hardware.record ANSWERS.json`."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.hardware import footprints, integers
from benchmarks.scorecard.corpus import assemble
from unrace.card.driver import DriverError, open_driver
from unrace.sources.cuda.shapes import Shape
from unrace.sources.cuda.tensor_maps import TiledMap

TILE_WORDS, UNTOUCHED = 4096, 0x7FFFFFFF
ROWS, COLUMNS, PITCH = 20, 40, 64  # of the int32 tensor behind the maps
_INT32 = 3
MASKS = (0xFFFFFFFF, 0xFFFF0000, 0xAAAAAAAA, 0x80000100, 0x00F0F0F0)
# Of 128 threads: those that wait, those that stay alive, and the barrier's count.
BARRIERS = ((48, 0, 64), (64, 0, 96), (64, 0, 128), (96, 0, 128), (64, 32, 96))


class Gpu:
    def __init__(self, probes: bytes) -> None:
        self.driver = open_driver()
        self.driver.use_first_device()
        self.probes = self.driver.load(probes)

    def buffer(self, data: bytes) -> int:
        self.driver.write(address := self.driver.allocate(len(data)), data)
        return address

    def run(self, kernel: str, arguments: list, ctas: int = 1, threads: int = 1, module: int = 0) -> None:
        function = self.driver.function(module or self.probes, kernel)
        words = [each if isinstance(each, bytes) else each % 2**64 for each in arguments]
        self.driver.launch(function, Shape((ctas, 1, 1), (threads, 1, 1)), words)
        self.driver.synchronize()

    def words(self, address: int, count: int, dtype: str = "<i4") -> np.ndarray:
        return np.frombuffer(self.driver.read(address, count * np.dtype(dtype).itemsize), dtype)

    def tensor_map(self, box: tuple[int, int], swizzle_code: int = 0) -> tuple[bytes, int]:
        """The tensor's cells count from 1, on through the padding and the rows that follow it."""
        address = self.buffer(np.arange(1, 1 + 64 * PITCH, dtype="<i4").tobytes())
        tiled = TiledMap(_INT32, address, (COLUMNS, ROWS), (4 * PITCH,), box, (1, 1), swizzle_code)
        return self.driver.encode(tiled), address


def elections(gpu: Gpu) -> dict:
    lanes = gpu.buffer(bytes(32))
    found = {}
    for mask in MASKS:
        gpu.run("elected_lane", [mask, lanes], threads=256)
        found[f"{mask:#010x}"] = sorted(set(gpu.words(lanes, 8).tolist()))
    return found


def load(gpu: Gpu, box: tuple[int, int], swizzle_code: int, x: int, y: int) -> dict:
    out = gpu.buffer(bytes(4 + 4 * TILE_WORDS))
    gpu.run("load_box", [gpu.tensor_map(box, swizzle_code)[0], x, y, 4 * box[0] * box[1], out])
    ended, *tile = gpu.words(out, 1 + TILE_WORDS).tolist()
    written = [index for index, word in enumerate(tile) if word != UNTOUCHED]
    return {
        "phase ends on the whole box": bool(ended),
        "zeros": tile.count(0),
        "chunks written": sorted({index // 4 for index in written}),
    }


def copies(gpu: Gpu) -> dict:
    found = {
        f"load 16x8 at {x},{y}": load(gpu, (16, 8), 0, x, y) for x, y in ((32, 16), (-8, -4), (400, 400))
    }
    for inner, code, span in ((8, 3, 128), (16, 3, 128), (8, 2, 64), (4, 1, 32)):
        found[f"load rows of {4 * inner} bytes, swizzle {span}"] = load(gpu, (inner, 16), code, 0, 0)
    tensor_map, address = gpu.tensor_map((16, 8))
    gpu.run("store_box", [tensor_map, 32, 16])
    changed = gpu.words(address, 64 * PITCH).reshape(-1, PITCH) == UNTOUCHED
    inside = int(changed[:ROWS, :COLUMNS].sum())
    found["store 16x8 at 32,16"] = {"written inside": inside, "written outside": int(changed.sum()) - inside}
    return found


def footprint(gpu: Gpu, layout: footprints.Layout) -> dict[str, list[int]]:
    """The chunks that were read, by the mask of the warps whose results they reached."""
    warps = gpu.buffer(bytes(4 * footprints.CHUNKS))
    gpu.run("wgmma_footprint", [*layout.arguments, 0, warps], footprints.CHUNKS, 128)
    masks = gpu.words(warps, footprints.CHUNKS)
    return {f"{mask:04b}": np.flatnonzero(masks == mask).tolist() for mask in np.unique(masks[masks != 0])}


def integer_results(gpu: Gpu) -> dict[str, str]:
    inputs, results = gpu.buffer(integers.INPUTS), gpu.buffer(bytes(8 * integers.THREADS))
    with ThreadPoolExecutor() as pool:
        cubins = pool.map(lambda each: assemble(integers.launch(each).ptx), integers.INSTRUCTIONS)
    found = {}
    for instruction, cubin in zip(integers.INSTRUCTIONS, cubins, strict=True):
        gpu.run("integer", [inputs, results], threads=integers.THREADS, module=gpu.driver.load(cubin))
        found[instruction] = " ".join(f"{each:x}" for each in gpu.words(results, integers.THREADS, "<u8"))
    return found


def barrier_opens(probes: bytes, case: tuple[int, int, int]) -> bool:
    """A trap ends a process's use of the GPU, so each case has its own."""
    command = [sys.executable, "-m", __spec__.name, "--barrier", *map(str, case)]
    return json.loads(
        subprocess.run(command, input=probes, stdout=subprocess.PIPE, check=True, timeout=30).stdout
    )


def try_barrier(case: list[int]) -> bool:
    gpu = Gpu(sys.stdin.buffer.read())
    try:
        gpu.run("barrier_with_exits", [*case, gpu.buffer(bytes(4))], 2, 128)
    except DriverError as error:
        if "cuCtxSynchronize" not in str(error):
            raise
        return False
    return True


def record(path: Path) -> None:
    probes = assemble(footprints.probes_ptx())
    gpu = Gpu(probes)
    experiments = {
        "gpu": lambda: gpu.driver.device().name,
        "elected lanes": lambda: elections(gpu),
        "integers": lambda: integer_results(gpu),
        "wgmma footprints": lambda: {str(each): footprint(gpu, each) for each in footprints.LAYOUTS},
        "barrier opens": lambda: {
            "{} wait, {} idle, count {}".format(*case): barrier_opens(probes, case) for case in BARRIERS
        },
        "tensor copies": lambda: copies(gpu),
    }
    answers = {}
    for name, experiment in experiments.items():
        answers[name] = experiment()
        path.write_text(_one_entry_a_line(answers))


def _one_entry_a_line(answers: dict) -> str:
    def section(value: object) -> str:
        if not isinstance(value, dict):
            return json.dumps(value)
        return (
            "{\n"
            + ",\n".join(f"  {json.dumps(key)}: {json.dumps(each)}" for key, each in value.items())
            + "\n }"
        )

    return (
        "{\n"
        + ",\n".join(f" {json.dumps(name)}: {section(each)}" for name, each in answers.items())
        + "\n}\n"
    )


if __name__ == "__main__":
    if sys.argv[1] == "--barrier":
        print(json.dumps(try_barrier([int(each) for each in sys.argv[2:]])))
    else:
        record(Path(sys.argv[1]))
