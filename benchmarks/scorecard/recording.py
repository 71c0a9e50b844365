"""Recipes for functions that are written for `device="cuda"`, captured as `unrace run` captures them."""

import random
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module

from benchmarks.scorecard.corpus import Recipe, Timed, assemble, cpu_seconds
from unrace import Launch
from unrace.plumbing.importing import when_imported
from unrace.plumbing.patching import Patches
from unrace.programs import events
from unrace.programs.recorder import Plan, Recorder

CONFIGURATIONS_PER_KERNEL = 2
# Enough for the small kernels that make masks and offsets for later ones. The large ones are only captured.
EXECUTE_SECONDS = 1


def recorded(name: str, arch: str, program: Callable[[], object], *imports: str) -> Recipe:
    """`imports` are loaded first, so that they do not count as compiling."""
    return Recipe(f"{arch.replace('_', '')}-{name}", partial(_Recording().of, program, arch, imports))


def tensor(*shape: int, dtype: str = "bfloat16", grad: bool = False):
    import torch

    return torch.empty(shape, device="cuda", dtype=getattr(torch, dtype), requires_grad=grad)


def offsets(*values: int):
    import torch

    return torch.tensor(values, device="cuda", dtype=torch.int32)


def backward(result) -> None:
    output = result[0] if isinstance(result, tuple) else result
    output.backward(output.detach().new_empty(output.shape))


class _Recording:
    def __init__(self) -> None:
        self._launches: list[Launch] = []
        self._seconds: dict[str, float] = {}
        self._start = 0.0

    def of(self, program: Callable[[], object], arch: str, imports: tuple[str, ...]) -> list[Timed]:
        recorder = Recorder(Plan(arch, execute_seconds=EXECUTE_SECONDS, trust_reads=True), self._hear)
        with recorder.installed(), Patches() as patches:
            patches.callback(when_imported("triton", lambda: self._watch_triton(patches)))
            for module in ("torch", *imports):
                import_module(module)
            self._start = cpu_seconds()
            program()
            recorder.wait()
        return [(launch, self._seconds[launch.ptx]) for launch in self._launches]

    def _hear(self, event: events.Event) -> None:
        if isinstance(event, events.Unchecked):
            print(f"not captured: {event.gap.reason}", file=sys.stderr)
        if isinstance(event, events.Captured) and event.launch not in self._launches:
            launch = event.launch
            self._launches.append(launch)
            if launch.ptx not in self._seconds:
                # The CuTe DSL has run ptxas itself, and AMD code needs none.
                if not (launch.kernel.startswith("kernel_cutlass") or launch.arch.startswith("gfx")):
                    assemble(launch.ptx)
                self._seconds[launch.ptx] = cpu_seconds() - self._start
            self._start = cpu_seconds()

    def _watch_triton(self, patches: Patches) -> None:
        """Time Triton's compiler alone, and take a seeded sample of each autotuner's configurations."""
        from triton.runtime.autotuner import Autotuner

        from unrace.sources.triton.pipeline import Pipeline

        prepare, prune = Pipeline._prepare, Autotuner.prune_configs

        def timed_prepare(*args):
            self._start = cpu_seconds()
            return prepare(*args)

        def sample(tuner, kwargs):
            configs = prune(tuner, kwargs)
            chooser = random.Random(tuner.base_fn.__name__)
            return chooser.sample(configs, min(len(configs), CONFIGURATIONS_PER_KERNEL))

        patches.set(Pipeline, "_prepare", timed_prepare)
        patches.set(Autotuner, "prune_configs", sample)
