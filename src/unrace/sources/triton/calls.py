"""One call of a Triton kernel, recorded at the moment of the call and made a `Launch` once it is compiled."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from triton.runtime.errors import OutOfResources

from unrace.model.cards import REGISTERS_UNKNOWN, Card
from unrace.model.launch import Dim3, Launch
from unrace.sources.triton.arguments import Recorded, parameters
from unrace.sources.triton.configs import Config
from unrace.sources.triton.pipeline import Build, Compiled

_TMEM_COLUMNS = 512


@dataclass(frozen=True)
class Call:
    """`grid` counts programs. `is_candidate` marks a configuration that an autotuner is free to drop."""

    kernel: str
    source: str
    card: Card
    build: Build
    grid: Dim3
    arguments: Recorded
    config: Config
    is_candidate: bool

    def launch(self) -> Launch:
        """Waits for the compiler. Raises its error, or `OutOfResources` as a real launch would."""
        compiled = self.build.compiled.result()
        require_resources(compiled, self.card)
        metadata = compiled.metadata
        cluster = metadata["num_ctas"]
        grid = (self.grid[0] * cluster, self.grid[1], self.grid[2])
        laid_out = parameters(self.arguments, metadata, math.prod(grid))
        return Launch(
            ptx=compiled.text,
            kernel=metadata["name"],
            arch=self.card.arch,
            grid=grid,
            block=(metadata["num_warps"] * self.card.warp_size, 1, 1),
            cluster=(cluster, 1, 1),
            smem=metadata["shared"],
            args={position: value for position, (_, value) in enumerate(laid_out)},
            arg_names=tuple(name for name, _ in laid_out),
            sm_count=self.card.sm_count,
            dependent_launch=bool(metadata.get("launch_pdl")),
            config=self.config,
            ptx_name=f"{self.kernel}.{'amdgcn' if self.card.is_amd else 'ptx'}",
        )


class Handle:
    """Stands for the `CompiledKernel` that a launch or a warm-up returns."""

    n_regs = REGISTERS_UNKNOWN
    n_spills = 0
    n_max_threads = 1024
    function = packed_metadata = None

    def __init__(self, build: Build, card: Card, relaunch: Callable[[Any, Sequence[Any]], None]) -> None:
        self._build = build
        self._card = card
        self._relaunch = relaunch
        self.hash = build.key

    @property
    def metadata(self) -> SimpleNamespace:
        return SimpleNamespace(**self._build.compiled.result().metadata)

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def asm(self) -> dict[str, str]:
        return {"amdgcn" if self._card.is_amd else "ptx": self._build.compiled.result().text}

    def _init_handles(self) -> None:
        require_resources(self._build.compiled.result(), self._card)

    def launch_metadata(self, *_: Any) -> None:
        """Only profilers read it."""

    def run(self, *given: Any) -> None:
        """Triton's launcher takes the grid, six handles and hooks, and then the arguments."""
        self._relaunch(given[:3], given[9:])

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return lambda *values, stream=None: self._relaunch(grid, values)


def require_resources(compiled: Compiled, card: Card) -> None:
    metadata = compiled.metadata
    for resource, needed, limit in (
        ("shared memory", metadata["shared"], card.smem_bytes),
        ("tensor memory", metadata.get("tmem_size") or 0, _TMEM_COLUMNS),
        ("threads", metadata["num_warps"] * card.warp_size, 1024),
    ):
        if needed > limit:
            raise OutOfResources(needed, limit, resource)


def shortage(error: OutOfResources, card: Card) -> str:
    return f"it needs too much {error.name} for {card.arch}: {error.required}, of {error.limit}"
