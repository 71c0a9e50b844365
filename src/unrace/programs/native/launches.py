"""The program's launches, and what each may write."""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from math import prod

from unrace.checker.arguments import Allocation
from unrace.checker.kernel import Kernel
from unrace.ir.operands import Variable
from unrace.isa.ptx.geometry import resolve
from unrace.isa.ptx.parser import parse
from unrace.model.cards import Card
from unrace.model.errors import UnraceError
from unrace.model.launch import Argument, Dim3, Launch
from unrace.model.targets import MAX_THREADS
from unrace.programs.native.channel import Channel, Refusal, Status, narrow
from unrace.programs.native.graphs import Graphs
from unrace.programs.native.memory import Block, Memory
from unrace.programs.native.registry import Entry, Registry
from unrace.programs.native.reporting import Reporter
from unrace.sources.cuda.arguments import Arguments
from unrace.sources.cuda.images import how_to_get_ptx, ptx_name
from unrace.sources.cuda.shapes import Shape
from unrace.sources.cuda.tensor_maps import TensorMaps
from unrace.sources.cuda.usage import usage_of

_PREFERRED_CLUSTER = 11  # cudaLaunchAttributeID
_ATTRIBUTE_BYTES = 72


class Launches:
    def __init__(
        self,
        program: Channel,
        card: Card,
        memory: Memory,
        registry: Registry,
        maps: TensorMaps,
        graphs: Graphs,
        reporter: Reporter,
    ) -> None:
        self._program, self._card, self._memory = program, card, memory
        self._registry, self._reporter = registry, reporter
        self._maps, self._graphs = maps, graphs
        self._pushed: defaultdict[int, list[tuple[int, ...]]] = defaultdict(list)
        self._written: dict[str, set[str] | None] = {}

    def calls(self) -> Mapping[str, Callable[..., int | None]]:
        return {
            "__cudaPushCallConfiguration": lambda *words: self._pushed[self._program.thread].append(words),
            "__cudaPopCallConfiguration": self._pop,
            **dict.fromkeys(("__cudaLaunchKernel", "cudaLaunchKernel"), self._launch_plain),
            "cudaLaunchCooperativeKernel": self._launch_plain,
            "cudaLaunchKernelExC": self._launch_configured,
        }

    def _pop(self, grid: int, block: int, smem: int, stream: int) -> None:
        words = self._pushed[self._program.thread].pop()
        self._program.store("3I", grid, *_dim3(*words[:2]))
        self._program.store("3I", block, *_dim3(*words[2:4]))
        self._program.store("Q", smem, words[4])
        self._program.store("Q", stream, words[5])

    def _launch_plain(self, handle: int, xy: int, z: int, xy2: int, z2: int, values: int, smem: int) -> None:
        self._launch(handle, [Shape(_dim3(xy, z), _dim3(xy2, z2), smem)], values)

    def _launch_configured(self, config: int, handle: int, values: int) -> None:
        self._launch(handle, list(shapes_in(self._program, config)), values)

    def _launch(self, handle: int, shapes: list[Shape], values: int) -> None:
        entry = self._registry.entry(handle)
        if not prod(shapes[0].grid) or not 0 < prod(shapes[0].block) <= MAX_THREADS:
            raise Refusal(Status.cudaErrorInvalidConfiguration)
        try:
            if (ptx := self._registry.ptx(entry)) is None:
                raise UnraceError(how_to_get_ptx(self._card.sm_number))
            parameters = parse(ptx, ptx_name(ptx)).functions[entry.name].params
        except UnraceError as error:
            self._reporter.without_ptx(entry.name, str(error), self._registry.code(entry).image)
            self._memory.spoil(self._memory.behind_stored_pointers(()), entry.name)
            return
        addresses = self._program.load(f"{len(parameters)}Q", values)
        given = []
        for parameter, address in zip(parameters, addresses, strict=True):
            data = self._program.read(address, parameter.size_bytes)
            given.append(
                (parameter, usage_of(ptx, entry.name).without_padding(parameter.name, data, self._maps))
            )
        self._graphs.run(partial(self._start, entry, shapes, given))

    def _start(self, entry: Entry, shapes: list[Shape], given: list[tuple[Variable, bytes]]) -> None:
        ptx, reader = self._registry.ptx(entry) or "", Arguments(self._memory, self._maps, stream=0)
        args: dict[int | str, Argument] = {at: reader.read(*pair) for at, pair in enumerate(given)}
        card = self._card
        for shape in shapes:
            launch = shape.launch(
                ptx, entry.name, arch=card.arch, args=args, sm_count=card.sm_count, ptx_name=ptx_name(ptx)
            )
            self._reporter.launched(launch)
        blocks = {name: self._memory.block_at(start) for name, (start, _) in reader.buffers().items()}
        self._spoil_outputs(entry, launch, {name: block for name, block in blocks.items() if block})

    def _spoil_outputs(self, entry: Entry, launch: Launch, arguments: Mapping[str, Block]) -> None:
        if (key := launch.identity()) not in self._written:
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


def shapes_in(program: Channel, config: int) -> Iterator[Shape]:
    """A launch that prefers a larger cluster may get either."""
    *sizes, smem, _stream, attributes, count = program.load("6IQQQI", config)
    records = (program.load("I4x3I", attributes + _ATTRIBUTE_BYTES * at) for at in range(count))
    settings = {name: (x, y, z) for name, x, y, z in records}
    shape = Shape.configured(sizes[:3], sizes[3:], smem, settings)
    yield shape
    if all(settings.get(_PREFERRED_CLUSTER, (0,))):
        yield replace(shape, cluster=settings[_PREFERRED_CLUSTER])


def _dim3(xy: int, z: int) -> Dim3:
    return struct.unpack("<3I", struct.pack("<QI", xy, narrow(z)))


def _written_names(launch: Launch) -> set[str] | None:
    """The buffers and variables that the kernel may write, and "" if it follows a stored pointer."""
    try:
        written = Kernel(resolve(launch)).written
    except UnraceError:  # The check will say so.
        return None
    return {each.name if isinstance(each, Allocation) else "" for each in written}
