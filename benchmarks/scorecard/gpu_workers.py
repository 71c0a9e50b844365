"""The parts of `on_gpu` that use the GPU. Each runs as a process and prints JSON lines."""

import json
import os
import sys
import time
from dataclasses import replace

from unrace import Launch, TensorSpec, load_launch
from unrace.card.forcing.rewriting import rewrite
from unrace.card.replay.repeater import Replay, Trial
from unrace.isa.ptx.geometry import resolve
from unrace.repair.listing import Listing

RUNS = 10
# Otherwise ptxas may fuse other multiplies and adds in a mutant, which changes bits with no race.
UNFUSED = ("--fmad=false",)


def bounded(launch: Launch) -> Launch:
    return replace(launch, ptx=rewrite(Listing(launch.ptx, launch.kernel)))


def compare(original: str, *mutants: str) -> None:
    """Whether each mutant ever gives other bits than the original, alone or beside a competing kernel."""
    launch = resolve(load_launch(original))
    replay = Replay(launch)
    expected = set(replay.run(Trial(bounded(launch).ptx, ptxas_options=UNFUSED), RUNS))
    if len(expected) > 1:
        sys.exit(f"{original} does not repeat its own result")
    for path in mutants:
        ptx = bounded(load_launch(path)).ptx
        trials = (Trial(ptx, condition, ptxas_options=UNFUSED) for condition in ("default", "load"))
        seen = {each for trial in trials for each in replay.run(trial, RUNS)}
        print(json.dumps([path, seen != expected]), flush=True)


def launch_once(*paths: str) -> None:
    """One cluster of each launch, under the name `subject_INDEX_`, for racecheck to watch."""
    for index, path in enumerate(paths):
        launch = resolve(load_launch(path))
        name, grid = f"subject_{index}_", launch.cluster or (1, 1, 1)
        ptx = rewrite(Listing(launch.ptx, launch.kernel), wait_limit_s=10).replace(launch.kernel, name)
        replay = Replay(replace(launch, ptx=ptx, kernel=name))
        trial = Trial(ptx, grid=grid if launch.grid[0] * launch.grid[1] > 8 else None)
        function, start = replay.function(trial), time.perf_counter()
        replay.driver.launch(function, replay.shape(trial), replay.memory.parameters)
        replay.driver.synchronize()
        print(json.dumps([path, time.perf_counter() - start]), flush=True)


def consan(name: str) -> None:
    """Run a fault program under Triton's own sanitizer, which fails a device assertion on a finding."""
    os.environ["TRITON_INSTRUMENTATION_MODE"] = "consan"
    import torch
    import triton

    from benchmarks.scorecard.sources.faults import calls

    def real(value):
        if isinstance(value, TensorSpec):
            return torch.zeros(value.shape, dtype=getattr(torch, value.dtype.name), device="cuda")
        return replace(value, base=real(value.base)) if hasattr(value, "base") else value

    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    kernel, args, meta, _ = calls()[name]
    args, start = [*map(real, args)], time.perf_counter()
    try:
        kernel[(1,)](*args, **meta)
        torch.cuda.synchronize()
        verdict = "clean"
    except RuntimeError as error:
        verdict = "hazard" if "device-side assert" in str(error) else "failed"
    print(json.dumps([name, [verdict, time.perf_counter() - start]]), flush=True)


if __name__ == "__main__":
    {job.__name__: job for job in (compare, launch_once, consan)}[sys.argv[1]](*sys.argv[2:])
