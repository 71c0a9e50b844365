"""One call of a Triton kernel, recorded at the moment of the call and made a `Launch` once it is compiled."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

from triton.runtime.errors import OutOfResources

from unrace.model.cards import REGISTERS_UNKNOWN, Card
from unrace.model.launch import Dim3, Launch
from unrace.sources.tensors import Buffers, unobserved
from unrace.sources.triton import arguments
from unrace.sources.triton.arguments import Recorded, parameters
from unrace.sources.triton.configs import Config
from unrace.sources.triton.pipeline import Build, Compiled
from unrace.sources.triton.writes import Writes

_TMEM_COLUMNS = 512


@dataclass(frozen=True)
class Call:
    """`grid` counts programs."""

    kernel: str
    source: str
    card: Card
    build: Build
    grid: Dim3
    arguments: Recorded
    config: Config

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
            cooperative=bool(metadata.get("launch_cooperative_grid")),
            config=self.config,
            ptx_name=f"{self.kernel}.{'amdgcn' if self.card.is_amd else 'ptx'}",
        )


@dataclass(frozen=True)
class Bound:
    """A call with the tensor behind each of its buffers, and the names of those that it may write."""

    call: Call
    tensors: Mapping[str, Any] = field(repr=False)
    written: frozenset[str]
    writes_indirectly: bool


def bind(
    call: Call, signature: Mapping[str, Any], values: Sequence[Any], new_buffers: Callable[[], Buffers]
) -> Bound:
    """Gives `call` its arguments, with what their tensors hold now."""
    with unobserved():
        recorded = arguments.record(signature, values, buffers := new_buffers())
    kinds = (kind for _, kind, _ in arguments.leaves(signature, values))
    pointers = [
        value
        for kind, (_, value) in zip(kinds, recorded, strict=True)
        if kind.startswith(("*", "tensordesc"))
    ]
    names = [getattr(getattr(each, "buffer", each), "name", None) for each in pointers]  # None if it is null
    writes = call.build.writes or Writes(tuple(range(len(names))), indirect=True)
    return Bound(
        replace(call, arguments=recorded),
        buffers.tensors,
        frozenset(filter(None, (names[index] for index in writes.tensors))),
        writes.indirect,
    )


class Handle:
    """Stands for the `CompiledKernel` that a launch or a warm-up returns."""

    n_regs = REGISTERS_UNKNOWN
    n_spills = 0
    n_max_threads = 1024
    function = packed_metadata = None

    def __init__(
        self, build: Build, card: Card, relaunch: Callable[[Any, Sequence[Any], int | None], None]
    ) -> None:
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
    def asm(self) -> Mapping[str, Any]:
        return self._build.listings()

    def fits(self) -> bool:
        return fits(self._build, self._card)

    def _init_handles(self) -> None:
        require_resources(self._build.compiled.result(), self._card)

    def launch_metadata(self, *_: Any) -> None:
        """Only profilers read it."""

    def run(self, *given: Any) -> None:
        """Triton's launcher takes the grid, the stream, five handles and hooks, and then the arguments."""
        self._relaunch(given[:3], given[9:], given[3])

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return lambda *values, stream=None: self._relaunch(grid, values, stream)


def require_resources(compiled: Compiled, card: Card) -> None:
    metadata = compiled.metadata
    for resource, needed, limit in (
        ("shared memory", metadata["shared"], card.smem_bytes),
        ("tensor memory", metadata.get("tmem_size") or 0, _TMEM_COLUMNS),
        ("threads", metadata["num_warps"] * card.warp_size, 1024),
    ):
        if needed > limit:
            raise OutOfResources(needed, limit, resource)


def fits(build: Build, card: Card) -> bool:
    """Waits for the compiler."""
    try:
        require_resources(build.compiled.result(), card)
    except OutOfResources:
        return False
    return True


def shortage(error: OutOfResources, card: Card) -> str:
    return f"it needs too much {error.name} for {card.arch}: {error.required}, of {error.limit}"
