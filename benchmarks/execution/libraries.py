"""Executes kernels of CUTLASS, DeepGEMM and flash-attn-4 from the scorecard's corpus, against NumPy
references.

`python -m benchmarks.execution.libraries CORPUS [NAME...]`. The launches are large, so it runs a few clusters
of each, and compares all that those write.
"""

import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np

import unrace
from unrace.executor import DeviceMemory, allocate, execute
from unrace.executor.arguments import buffers_of
from unrace.executor.programs import resolved

BF16, FP8, FP4 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
RANDOM = np.random.default_rng(0)


class Run:
    def __init__(self, path: Path) -> None:
        self.launch, self.memory = unrace.load_launch(path), DeviceMemory()
        for name, buffer in buffers_of(*resolved(self.launch)).items():
            self.memory.add(name, allocate(buffer.size_bytes or 1 << 20, buffer.data))
        values = (
            each
            for value in self.launch.args.values()
            for each in getattr(value, "fields", {0: value}).values()
        )
        self.maps = list(
            {each.buffer.name: each for each in values if isinstance(each, unrace.TensorMap)}.values()
        )

    def tensor(self, index: int, dtype) -> np.ndarray:
        tiles = self.maps[index]
        shape = tiles.shape[0] * tiles.element_bits // 8 // np.dtype(dtype).itemsize, *tiles.shape[1:]
        strides = np.dtype(dtype).itemsize, *tiles.strides_bytes
        return np.ndarray(
            shape[::-1], dtype, self.memory.arrays[tiles.buffer.name], tiles.buffer.offset, strides[::-1]
        ).squeeze()

    def filled(self, index: int, dtype) -> np.ndarray:
        """The numbers that the tensor now holds."""
        tensor = self.tensor(index, np.uint8 if dtype is FP4 else dtype)
        if dtype is FP4:
            tensor[...] = RANDOM.integers(0, 256, tensor.shape, np.uint8)
            return (
                np.stack([tensor & 15, tensor >> 4], axis=-1).view(FP4).astype("f").reshape(len(tensor), -1)
            )
        tensor[...] = np.resize(RANDOM.standard_normal(1000003, "f").astype(dtype), tensor.shape)
        return tensor

    def scales(self, index: int, rows: int, k: int, block: int) -> np.ndarray:
        """DeepGEMM packs four exponents along K in each word, and keeps the rows contiguous."""
        tensor = self.tensor(index, np.uint8)
        tensor[...] = RANDOM.integers(125, 130, tensor.shape, np.uint8)
        exponents = tensor.reshape(len(tensor), -1, 4).transpose(1, 0, 2).reshape(tensor.shape[1] // 4, -1)
        return np.exp2(exponents[:rows, : k // block] - np.float32(127)).repeat(block, axis=1)

    def output(self, index: int, dtype, ctas=(0,)) -> np.ndarray:
        tensor = self.tensor(index, dtype)
        tensor[...] = np.nan
        execute(self.launch, self.memory, ctas=ctas)
        return tensor


def product_error(result, a, b, added=None):
    written = ~np.isnan(result)
    rows, columns = (np.flatnonzero(written.any(axis=axis)) for axis in (1, 0))
    place = np.ix_(rows, columns)
    expected = a[rows].astype("f") @ b[columns].astype("f").T + (
        0 if added is None else added[place].astype("f")
    )
    return np.abs(result[place].astype("f") - expected)[written[place]].max() / np.abs(
        expected
    ).max(), written.sum()


def cutlass(run, name):
    a, b = (run.filled(index, FP8 if "fp8" in name else np.float16) for index in (0, 1))
    added = run.filled(2, BF16)
    ctas = () if "stream-k" in name else (0, np.prod(run.launch.grid) - 1)  # its CTAs wait for each other
    return product_error(run.output(3, BF16, ctas), a, b, added)


def deepgemm(run, name):
    if "prenorm" in name:
        a, b = run.filled(0, BF16), run.filled(1, np.float32)
        return product_error(run.output(2, np.float32), a, b)
    a, b = (run.filled(index, BF16 if "bf16" in name else FP8 if "fp8" in name else FP4) for index in (0, 1))
    if "bf16" not in name:
        block = 128 if "fp8" in name else 32
        a, b = (each.astype("f") * run.scales(2 + at, *each.shape, block) for at, each in enumerate((a, b)))
    return product_error(run.output(-1, BF16), a, b)


def flash_attn(run, name):
    q, k, v = (run.filled(index, BF16) for index in range(3))
    result, worst, count = run.output(3, BF16, (0, 5)), 0, 0
    for batch, head in np.argwhere(~np.isnan(result[..., 0]).all(axis=2)):
        rows = np.flatnonzero(~np.isnan(result[batch, head, :, 0]))
        scores = q[batch, head, rows].astype("f") @ k[batch, head].astype("f").T / np.sqrt(q.shape[-1])
        behind = rows[:, None] - np.arange(k.shape[2])
        if "full" not in name:
            scores[(behind < 0) | (behind > (512 if "window" in name else np.inf))] = -np.inf
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        expected = weights / weights.sum(axis=1, keepdims=True) @ v[batch, head].astype("f")
        worst = max(
            worst, np.abs(result[batch, head, rows].astype("f") - expected).max() / np.abs(expected).max()
        )
        count += expected.size
    return worst, count


CASES = {
    cutlass: ["sm90-*", "sm100-*"],
    deepgemm: ["sm*-bf16-*x*x*", "sm100-fp[48]-*x*x*", "sm*-prenorm-8192x28672"],
    flash_attn: ["sm[91]*-full.0-*", "sm[91]*-causal-64.0-*", "sm*-window", "sm103-causal"],
}
BOUND = 2**-7  # two steps of the bf16 output, as a share of the largest value

if __name__ == "__main__":
    corpus, wanted, failed = Path(sys.argv[1]), sys.argv[2:] or [""], False
    for check, patterns in CASES.items():
        for path in sorted(
            path for each in patterns for path in corpus.glob(f"{check.__name__}/{each}.json")
        ):
            if any(word in str(path) for word in wanted):
                began = time.process_time()
                try:
                    error, count = check(Run(path), path.stem)
                    failed |= not (count and error <= BOUND)
                    outcome = f"error {error:.1e} over {count} values"
                except unrace.UnraceError as stopped:
                    failed, outcome = True, str(stopped)
                print(
                    f"{check.__name__} {path.stem}: {outcome}, {time.process_time() - began:.1f} s",
                    flush=True,
                )
    sys.exit(failed)
