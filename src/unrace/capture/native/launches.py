"""The program's launches and tensor maps, and its questions about kernels."""

import hashlib
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from math import prod

from unrace.capture.cards import Card
from unrace.capture.cupti_arguments import MAP_BYTES, Arguments, TensorMaps
from unrace.capture.cupti_modules import how_to_get_ptx, ptx_name
from unrace.capture.native.channel import Channel, Refusal, Status, narrow
from unrace.capture.native.memory import Block, Memory
from unrace.capture.native.padding import without_padding
from unrace.capture.native.registry import Entry, Registry
from unrace.capture.native.reporting import Reporter
from unrace.errors import UnraceError
from unrace.gpu.driver import CLUSTER_DIMENSION, PROGRAMMATIC_SERIALIZATION, Shape, TiledMap
from unrace.hardware.targets import MAX_THREADS
from unrace.interpreter.arguments import Allocation
from unrace.interpreter.geometry import resolve
from unrace.interpreter.kernel import Kernel
from unrace.launch import Argument, Dim3, Launch
from unrace.ptx.parser import parse

_PREFERRED_CLUSTER = 11  # cudaLaunchAttributeID
_DYNAMIC_SMEM = 8  # cudaFuncAttribute
_ATTRIBUTE_BYTES = 72
_RESERVED_SMEM, _CTAS_PER_SM = 111, 106  # cudaDeviceAttr
_REGISTERS = 128
_PORTABLE_CLUSTER = 8
_LARGEST_BOX = 256


class Launches:
    def __init__(
        self, program: Channel, card: Card, memory: Memory, registry: Registry, reporter: Reporter
    ) -> None:
        self._program, self._card, self._memory = program, card, memory
        self._registry, self._reporter = registry, reporter
        self._maps = TensorMaps()
        self._pushed: list[tuple[int, ...]] = []
        self._written: dict[tuple[str, str], set[str] | None] = {}

    def calls(self) -> Mapping[str, Callable[..., int | None]]:
        occupancy = "cudaOccupancyMaxActiveBlocksPerMultiprocessor"
        return {
            "__cudaPushCallConfiguration": lambda a, b, c, d, e, f: self._pushed.append((a, b, c, d, e, f)),
            "__cudaPopCallConfiguration": self._pop,
            **dict.fromkeys(("__cudaLaunchKernel", "cudaLaunchKernel"), self._launch_plain),
            "cudaLaunchCooperativeKernel": self._launch_plain,
            "cudaLaunchKernelExC": self._launch_configured,
            "cudaFuncSetAttribute": self._set_attribute,
            "cudaFuncGetAttributes": self._attributes,
            **dict.fromkeys((occupancy, f"{occupancy}WithFlags"), self._resident_ctas),
            "cudaOccupancyMaxActiveClusters": self._resident_clusters,
            "cudaOccupancyMaxPotentialClusterSize": lambda at: self._program.store(
                "i", at, _PORTABLE_CLUSTER
            ),
            "cuTensorMapEncodeTiled": self._encode_tiled,
            "cuTensorMapEncodeIm2col": self._encode_im2col,
            "cuTensorMapReplaceAddress": self._replace_address,
        }

    def _pop(self, grid: int, block: int, smem: int, stream: int) -> None:
        words = self._pushed.pop()
        self._program.store("3I", grid, *_dim3(*words[:2]))
        self._program.store("3I", block, *_dim3(*words[2:4]))
        self._program.store("Q", smem, words[4])
        self._program.store("Q", stream, words[5])

    def _launch_plain(self, handle: int, xy: int, z: int, xy2: int, z2: int, values: int, smem: int) -> None:
        self._launch(handle, [Shape(_dim3(xy, z), _dim3(xy2, z2), smem)], values)

    def _launch_configured(self, config: int, handle: int, values: int) -> None:
        self._launch(handle, list(self._shapes(config)), values)

    def _shapes(self, config: int) -> Iterator[Shape]:
        """A launch that prefers a larger cluster may get either."""
        *sizes, smem, _stream, attributes, count = self._program.load("6IQQQI", config)
        records = (self._program.load("I4x3I", attributes + _ATTRIBUTE_BYTES * at) for at in range(count))
        settings = {name: (x, y, z) for name, x, y, z in records}
        is_dependent = bool(settings.get(PROGRAMMATIC_SERIALIZATION, (0,))[0])
        grid, block = (sizes[0], sizes[1], sizes[2]), (sizes[3], sizes[4], sizes[5])
        yield Shape(grid, block, smem, settings.get(CLUSTER_DIMENSION), is_dependent)
        if all(settings.get(_PREFERRED_CLUSTER, (0,))):
            yield Shape(grid, block, smem, settings[_PREFERRED_CLUSTER], is_dependent)

    def _launch(self, handle: int, shapes: list[Shape], values: int) -> None:
        entry = self._registry.entry(handle)
        if not prod(shapes[0].grid) or not 0 < prod(shapes[0].block) <= MAX_THREADS:
            raise Refusal(Status.cudaErrorInvalidConfiguration)
        try:
            if (ptx := self._registry.ptx(entry)) is None:
                raise UnraceError(how_to_get_ptx(int(self._card.arch[3:])))
            parameters = parse(ptx, ptx_name(ptx)).functions[entry.name].params
        except UnraceError as error:
            self._reporter.without_ptx(entry.name, str(error), self._registry.code(entry).image)
            self._memory.spoil(self._memory.behind_stored_pointers(()), entry.name)
            return
        reader = Arguments(self._memory, self._maps, stream=0)
        args: dict[int | str, Argument] = {}
        for parameter, address in zip(
            parameters, self._program.load(f"{len(parameters)}Q", values), strict=True
        ):
            data = self._program.read(address, parameter.size_bytes)
            data = without_padding(ptx, entry.name, parameter.name, data, self._maps)
            args[len(args)] = reader.read(parameter, data)
        for shape in shapes:
            launch = Launch(
                ptx,
                entry.name,
                self._card.arch,
                *(shape.grid, shape.block, shape.cluster, shape.smem),
                args,
                sm_count=self._card.sm_count,
                dependent_launch=shape.dependent,
                ptx_name=ptx_name(ptx),
            )
            self._reporter.launched(launch)
        blocks = {name: self._memory.block_at(start) for name, start in reader.buffers().items()}
        self._spoil_outputs(entry, launch, {name: block for name, block in blocks.items() if block})

    def _spoil_outputs(self, entry: Entry, launch: Launch, arguments: Mapping[str, Block]) -> None:
        if (key := (launch.ptx, repr(launch))) not in self._written:
            self._written[key] = _written_names(launch)
        if (names := self._written[key]) is None:
            self._memory.spoil(self._memory.behind_stored_pointers(()), entry.name)
            return
        variables = parse(launch.ptx, launch.ptx_name).variables
        blocks = {arguments[name] for name in names & arguments.keys()}
        blocks |= {
            self._registry.variable(entry.module, name, variables[name].size_bytes)
            for name in names & variables.keys()
        }
        if names - arguments.keys() - variables.keys():
            blocks |= self._memory.behind_stored_pointers(arguments.values())
        self._memory.spoil(blocks, entry.name)

    def _static_smem(self, handle: int) -> int:
        entry = self._registry.entry(handle)
        if (ptx := self._registry.ptx(entry)) is None:
            return 0
        variables = parse(ptx, ptx_name(ptx)).functions[entry.name].variables.values()
        return sum(each.size_bytes for each in variables if each.space == "shared")

    def _set_attribute(self, handle: int, attribute: int, value: int) -> None:
        if (
            narrow(attribute) == _DYNAMIC_SMEM
            and narrow(value) + self._static_smem(handle) > self._card.smem_bytes
        ):
            raise Refusal(Status.cudaErrorInvalidValue)

    def _attributes(self, result: int, handle: int) -> None:
        static, target = self._static_smem(handle), int(self._card.arch[3:])
        numbers = MAX_THREADS, _REGISTERS, target, target, 0, self._card.smem_bytes - static
        self._program.store("3Q6i", result, static, 0, 0, *numbers)

    def _ctas_per_sm(self, handle: int, threads: int, smem: int) -> int:
        """Registers are left out, since only ptxas knows them."""
        card, reserved = self._card, self._card.attribute(_RESERVED_SMEM)
        by_smem = (card.smem_bytes + reserved) // (smem + self._static_smem(handle) + reserved)
        return min(by_smem, card.threads_per_sm // max(threads, 1), card.attribute(_CTAS_PER_SM))

    def _resident_ctas(self, result: int, handle: int, threads: int, smem: int) -> None:
        self._program.store("i", result, self._ctas_per_sm(handle, narrow(threads), smem))

    def _resident_clusters(self, result: int, handle: int, config: int) -> None:
        shape = next(self._shapes(config))
        ctas = self._card.sm_count * self._ctas_per_sm(handle, prod(shape.block), shape.smem)
        self._program.store("i", result, ctas // max(prod(shape.cluster or ()), 1))

    def _encode_tiled(self, result: int, kind: int, rank: int, address: int, *rest: int) -> None:
        shape, strides, box, steps, interleave, swizzle = rest[:6]
        if not 1 <= (rank := narrow(rank)) <= 5:
            raise Refusal(Status.cudaErrorInvalidValue)
        load = self._program.load
        sizes = load(f"{rank}Q", shape), load(f"{rank - 1}Q", strides)
        tile = load(f"{rank}I", box), load(f"{rank}I", steps)
        tiled = TiledMap(narrow(kind), address, *sizes, *tile, narrow(swizzle))
        self._write_map(result, None if narrow(interleave) else tiled)

    def _encode_im2col(self, result: int, kind: int, _rank: int, address: int, *rest: int) -> None:
        channels, pixels, _steps, interleave, swizzle = map(narrow, rest[4:9])
        tiled = TiledMap(narrow(kind), address, (), (), (channels, pixels), (), swizzle)
        self._write_map(result, None if interleave or pixels > _LARGEST_BOX else tiled)

    def _replace_address(self, result: int, address: int) -> None:
        tiled = self._maps.find(self._program.read(result, MAP_BYTES))
        self._write_map(result, tiled and replace(tiled, address=address))

    def _write_map(self, address: int, tiled: TiledMap | None) -> None:
        """A map's bytes are opaque, so any will do that tell it from the others."""
        data = hashlib.shake_128(repr(tiled).encode()).digest(MAP_BYTES)
        if tiled:
            self._maps.remember(data, tiled)
        self._program.write(address, data)


def _dim3(xy: int, z: int) -> Dim3:
    return struct.unpack("<3I", struct.pack("<QI", xy, narrow(z)))


def _written_names(launch: Launch) -> set[str] | None:
    """The buffers and variables that the kernel may write, and "" if it follows a stored pointer."""
    try:
        written = Kernel(resolve(launch)).written
    except UnraceError:  # The check will say so.
        return None
    return {each.name if isinstance(each, Allocation) else "" for each in written}
