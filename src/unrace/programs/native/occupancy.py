"""What the program is told about its kernels."""

from collections.abc import Callable, Mapping
from math import prod

from unrace.isa.ptx.parser import parse
from unrace.model.cards import REGISTERS_UNKNOWN, Card
from unrace.model.targets import MAX_THREADS, SHARED_START
from unrace.programs.native.channel import Channel, Refusal, Status, narrow
from unrace.programs.native.launches import shapes_in
from unrace.programs.native.registry import Registry
from unrace.sources.cuda.images import ptx_name

_DYNAMIC_SMEM, _REQUIRED_CLUSTER = 8, (11, 12, 13)  # cudaFuncAttribute
_PORTABLE_CLUSTER = 8


class Occupancy:
    def __init__(self, program: Channel, card: Card, registry: Registry) -> None:
        self._program, self._card, self._registry = program, card, registry

    def calls(self) -> Mapping[str, Callable[..., int | None]]:
        per_sm = "cudaOccupancyMaxActiveBlocksPerMultiprocessor"
        return {
            "cudaFuncSetAttribute": self._set_attribute,
            "cudaFuncGetAttributes": self._attributes,
            **dict.fromkeys((per_sm, f"{per_sm}WithFlags"), self._resident_ctas),
            "cudaOccupancyMaxActiveClusters": self._resident_clusters,
            "cudaOccupancyMaxPotentialClusterSize": lambda at: self._program.store(
                "i", at, _PORTABLE_CLUSTER
            ),
        }

    def _static_smem(self, handle: int) -> int:
        entry = self._registry.entry(handle)
        if (ptx := self._registry.ptx(entry)) is None:
            return 0
        return parse(ptx, ptx_name(ptx)).functions[entry.name].static_shared_bytes

    def _set_attribute(self, handle: int, attribute: int, value: int) -> None:
        if narrow(attribute) in _REQUIRED_CLUSTER:
            raise NotImplementedError("give the cluster's size in the launch, or with __cluster_dims__")
        if (
            narrow(attribute) == _DYNAMIC_SMEM
            and narrow(value) + self._static_smem(handle) > self._card.smem_bytes
        ):
            raise Refusal(Status.cudaErrorInvalidValue)

    def _attributes(self, result: int, handle: int) -> None:
        static, target = self._static_smem(handle), self._card.sm_number
        numbers = MAX_THREADS, REGISTERS_UNKNOWN, target, target, 0, self._card.smem_bytes - static
        self._program.store("3Q6i", result, static, 0, 0, *numbers)

    def _ctas_per_sm(self, handle: int, threads: int, smem: int) -> int:
        """Registers are left out, since only ptxas knows them."""
        card = self._card
        by_smem = (card.smem_bytes + SHARED_START) // (smem + self._static_smem(handle) + SHARED_START)
        return min(by_smem, card.threads_per_sm // max(threads, 1), card.ctas_per_sm)

    def _resident_ctas(self, result: int, handle: int, threads: int, smem: int) -> None:
        self._program.store("i", result, self._ctas_per_sm(handle, narrow(threads), smem))

    def _resident_clusters(self, result: int, handle: int, config: int) -> None:
        shape = next(shapes_in(self._program, config))
        ctas = self._card.sm_count * self._ctas_per_sm(handle, prod(shape.block), shape.smem)
        self._program.store("i", result, ctas // max(prod(shape.cluster or ()), 1))
