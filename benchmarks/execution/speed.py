"""Times execution beside Triton's interpreter: `python -m benchmarks.execution.speed [ARCH...]`.

Both run the same kernels with the same tiles, on one core, in processor time; compiling is apart.
`--cores` times one long launch by the clock instead, on one core and on all.
"""

import json
import os
import subprocess
import sys
import time
import tracemalloc
from functools import partial
from statistics import geometric_mean

from benchmarks.execution import kernels
from benchmarks.execution.launching import prepared
from unrace.executor import execute

CASES = {
    each.__name__: each
    for each in (kernels.add, kernels.softmax, kernels.layer_norm, kernels.matmul, kernels.attention)
}


def timed(case, run, clock=time.process_time, repeats=3) -> float:
    times = []
    for _ in range(repeats):
        case.out.zero_()
        began = clock()
        run()
        times.append(clock() - began)
        assert kernels.error_of(case) <= case.tolerance
    return min(times)


def interpreted() -> dict[str, float]:
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patched(tensor, *rest):  # Triton 3.6 calls int() on arrays of one element, which NumPy 2.4 refuses.
        patch(tensor, *rest)
        tensor.__index__ = lambda self: self.handle.data.item()

    interpreter._patch_lang_tensor = patched
    cases = {name: make() for name, make in CASES.items()}
    return {
        name: timed(c, partial(c.kernel[c.grid], *c.args, **c.meta), repeats=2) for name, c in cases.items()
    }


def beside_interpreter(archs: list[str]) -> None:
    command = [sys.executable, "-m", __spec__.name, "--interpreted"]
    peer = json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"}))
    for arch in archs:
        ratios = []
        for name, make in CASES.items():
            case = make()
            run = partial(execute, *prepared(*case[:4], arch), jobs=1)
            seconds = timed(case, run)
            tracemalloc.start()
            run()
            peak = tracemalloc.get_traced_memory()[1] >> 20
            tracemalloc.stop()
            ratios.append(peer[name] / seconds)
            print(f"{arch} {name}: {seconds:.3f} s, {peak} MiB; peer {peer[name]:.2f} s, {ratios[-1]:.1f}x")
        print(f"{arch} geometric mean {geometric_mean(ratios):.1f}x", flush=True)


def on_all_cores() -> None:
    case = kernels.matmul(4096, 4096, 2048)
    launch, memory = prepared(*case[:4], "sm_90")
    for jobs in (1, None):
        seconds = timed(case, partial(execute, launch, memory, jobs=jobs), time.perf_counter, 1)
        print(
            f"4096 x 4096 x 2048 on {jobs or len(os.sched_getaffinity(0))} cores: {seconds:.2f} s", flush=True
        )


if __name__ == "__main__":
    if "--interpreted" in sys.argv:
        print(json.dumps(interpreted()))
    elif "--cores" in sys.argv:
        on_all_cores()
    else:
        beside_interpreter(sys.argv[1:] or ["sm_80", "sm_90", "sm_100"])
