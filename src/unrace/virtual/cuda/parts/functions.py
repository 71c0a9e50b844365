"""What the program is told about its kernels, and the launches that a driver refuses."""

from dataclasses import replace
from math import prod

from unrace.model.cards import REGISTERS_UNKNOWN, Card
from unrace.model.occupancy import Occupancy, occupancy
from unrace.model.targets import MAX_CLUSTER, MAX_GRID, MAX_THREADS
from unrace.sources.cuda.shapes import Shape
from unrace.virtual.cuda.calls import Int, Status, answers, require
from unrace.virtual.cuda.configs import read_config
from unrace.virtual.cuda.parts.modules import Kernel
from unrace.virtual.cuda.state import Part

_DYNAMIC_SMEM, _REQUIRED_CLUSTER, _LARGE_CLUSTERS = 8, (11, 12, 13), 14  # CUfunction_attribute
_SMEM_WITHOUT_OPT_IN = 48 << 10
_PORTABLE_CLUSTER = 8
_MAX_BLOCK = MAX_THREADS, MAX_THREADS, 64


class Functions(Part):
    @answers("cudaFuncSetAttribute cuFuncSetAttribute")
    def set_attribute(self, handle: int, attribute: Int, value: Int) -> None:
        kernel = self._state.find(handle, Kernel)
        require(attribute != _DYNAMIC_SMEM or 0 <= value <= self._card.smem_bytes - kernel.static_smem_bytes)
        kernel.settings[attribute] = value

    @answers("cuKernelSetAttribute")
    def set_kernel_attribute(self, attribute: Int, value: Int, handle: int) -> None:
        self.set_attribute(handle, attribute, value)

    @answers("cudaFuncSetCacheConfig cuFuncSetCacheConfig cuKernelSetCacheConfig")
    @answers("cudaFuncSetSharedMemConfig cuFuncLoad")
    def change_nothing(self) -> None:
        """These only tune."""

    @answers("cuFuncGetAttribute cuKernelGetAttribute")
    def attribute(self, result: int, attribute: Int, handle: int) -> None:
        self._program.store("i", result, self._attributes(self._state.find(handle, Kernel)).get(attribute, 0))

    @answers("cudaFuncGetAttributes")
    def attributes(self, result: int, handle: int) -> None:
        known = self._attributes(self._state.find(handle, Kernel))
        self._program.store(
            "3Q13i", result, *(known.get(each, 0) for each in (1, 2, 3, 0, *range(4, 14), 15, 14))
        )

    @answers("cuFuncGetParamInfo cuKernelGetParamInfo")
    def parameter(self, handle: int, position: int, offset: int, size: int) -> None:
        places = parameter_places(self._state.find(handle, Kernel))
        require(position < len(places))
        for result, value in zip((offset, size), places[position], strict=True):
            self._program.store("Q", result, value)

    @answers("cudaOccupancyMaxActiveBlocksPerMultiprocessor")
    @answers("cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags")
    @answers("cuOccupancyMaxActiveBlocksPerMultiprocessor")
    @answers("cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags")
    def resident_ctas(self, result: int, handle: int, threads: Int, smem: int) -> None:
        shape = Shape((1, 1, 1), (threads, 1, 1), smem)
        self._program.store(
            "i", result, _resident(self._card, self._state.find(handle, Kernel), shape).ctas_per_sm
        )

    @answers("cudaOccupancyMaxActiveClusters cuOccupancyMaxActiveClusters")
    def resident_clusters(self, result: int, handle: int, config: int) -> None:
        shape = read_config(self._program, config).shapes[0]
        self._program.store(
            "i", result, _resident(self._card, self._state.find(handle, Kernel), shape).clusters
        )

    @answers("cudaOccupancyMaxPotentialClusterSize cuOccupancyMaxPotentialClusterSize")
    def largest_cluster(self, result: int, handle: int) -> None:
        self._program.store("i", result, _largest_cluster(self._state.find(handle, Kernel)))

    @answers("cuOccupancyMaxPotentialBlockSize cuOccupancyMaxPotentialBlockSizeWithFlags")
    def best_block(self, grid: int, block: int, handle: int, smem_of: int, smem: int, limit: Int) -> None:
        if smem_of:
            raise NotImplementedError("give the shared memory as a number")
        kernel = self._state.find(handle, Kernel)
        threads = min(_fitting_threads(self._card, kernel), limit or MAX_THREADS)
        self._program.store(
            "i", grid, _resident(self._card, kernel, Shape((1, 1, 1), (threads, 1, 1), smem)).ctas
        )
        self._program.store("i", block, threads)

    def _attributes(self, kernel: Kernel) -> dict[int, int]:
        target = self._card.sm_number
        fixed = {
            0: _fitting_threads(self._card, kernel),
            1: kernel.static_smem_bytes,
            4: kernel.registers or REGISTERS_UNKNOWN,
            5: target,
            6: target,
        }
        return fixed | {_DYNAMIC_SMEM: _most_dynamic_smem(kernel), 9: -1} | kernel.settings


def launchable(card: Card, kernel: Kernel, shape: Shape) -> Shape:
    """With the cluster that the kernel's attributes ask for. Refuses what a driver refuses."""
    sizes = zip((*shape.grid, *shape.block), (*MAX_GRID, *_MAX_BLOCK), strict=True)
    require(all(0 < size <= limit for size, limit in sizes) and prod(shape.block) <= _most_threads(kernel))
    require(shape.smem <= _most_dynamic_smem(kernel))
    if not shape.cluster and all(required := [kernel.settings.get(each, 0) for each in _REQUIRED_CLUSTER]):
        shape = replace(shape, cluster=(required[0], required[1], required[2]))
    if cluster := shape.cluster:
        divides = all(cluster) and not any(
            ctas % size for ctas, size in zip(shape.grid, cluster, strict=True)
        )
        require(divides and prod(cluster) <= _largest_cluster(kernel), Status.INVALID_CLUSTER_SIZE)
    if shape.cooperative:
        require(prod(shape.grid) <= _resident(card, kernel, shape).ctas, Status.COOPERATIVE_LAUNCH_TOO_LARGE)
    return shape


def parameter_places(kernel: Kernel) -> list[tuple[int, int]]:
    """The offset and size of each, when they are packed into one buffer."""
    places, end = [], 0
    for parameter in kernel.function.params if kernel.function else ():
        places.append((-(-end // parameter.align) * parameter.align, parameter.size_bytes))
        end = sum(places[-1])
    return places


def _most_threads(kernel: Kernel) -> int:
    directives = kernel.function.directives if kernel.function else {}
    return prod(directives.get("reqntid") or directives.get("maxntid") or (MAX_THREADS,))


def _fitting_threads(card: Card, kernel: Kernel) -> int:
    sizes = range(_most_threads(kernel), 0, -card.warp_size)
    return next(size for size in sizes if occupancy(card, size, registers=kernel.registers).ctas)


def _most_dynamic_smem(kernel: Kernel) -> int:
    return kernel.settings.get(_DYNAMIC_SMEM, max(0, _SMEM_WITHOUT_OPT_IN - kernel.static_smem_bytes))


def _largest_cluster(kernel: Kernel) -> int:
    return MAX_CLUSTER if kernel.settings.get(_LARGE_CLUSTERS) else _PORTABLE_CLUSTER


def _resident(card: Card, kernel: Kernel, shape: Shape) -> Occupancy:
    size = max(1, prod(shape.cluster or ()))
    return occupancy(
        card,
        prod(shape.block),
        shape.smem + kernel.static_smem_bytes,
        registers=kernel.registers,
        cluster_size=size,
    )
