"""Gives every variable and buffer of a launch an address, and the parameters their values."""

import struct
from dataclasses import dataclass, field

from unrace.checker.cells import Cells
from unrace.checker.values import Pool, Sameness, Source
from unrace.hardware import tensor_maps
from unrace.ir.integers import mask_of
from unrace.ir.operands import Variable
from unrace.ir.pointers import Pointers, Root
from unrace.ir.program import Program
from unrace.model import cards, targets
from unrace.model.errors import InputError
from unrace.model.launch import Argument, Buffer, Launch, Struct, TensorMap

# A generic address has its window in the top bits. Global memory is window 0, with a stretch for each buffer.
WINDOW_SHIFT = 60
WINDOWS = {"global": 0, "const": 0, "shared": 1, "local": 2, "param": 3}
_MAX_ZEROS = 1 << 24
BUFFER_SHIFT = 40  # AMD's buffer descriptors keep 48 bits of an address
_FLOAT_FORMATS = {2: "<e", 4: "<f", 8: "<d"}
_MAX_PARAM_BYTES = 1 << 15


@dataclass(eq=False)
class Allocation:
    name: str
    address: int
    data: bytes | None = None
    size_bytes: int | None = None
    views: dict[Root, tuple[str, Buffer]] = field(default_factory=dict)  # each argument that points into it


class Arguments:
    """`offsets` places each variable in its own state space. `targets` says which allocation a root is in.

    `global_cells` holds the tensor maps that are passed by pointer.
    """

    def __init__(self, launch: Launch, program: Program, pointers: Pointers, pool: Pool) -> None:
        self.launch, self.program, self.pointers = launch, program, pointers
        self.params, self.global_cells = Cells(pool), Cells(pool)
        self.offsets: dict[str, int] = {}
        self.allocations: dict[int, Allocation] = {}
        self.targets: dict[Root, Allocation] = {}
        self.labels: dict[str, str] = {}
        self.maps_in_params: set[int] = set()
        self.map_roots: set[Root] = set()
        self.given = self._by_position()
        self._named: dict[str, Allocation] = {}
        self._place_params()
        self.shared_end = self._place_variables()

    def allocation_at(self, address: int) -> Allocation | None:
        return self.allocations.get(address >> BUFFER_SHIFT)

    def is_in_bounds(self, start: int, end: int) -> bool:
        """True as well where the buffer's size is not given."""
        allocation = self.allocation_at(start)
        if allocation is None or allocation.size_bytes is None:
            return True
        return allocation.address <= start and end <= allocation.address + allocation.size_bytes

    def param_at(self, offset: int) -> Variable | None:
        params = self.program.params
        return next((p for p in params if 0 <= offset - self.offsets[p.name] < p.size_bytes), None)

    def missing(self, param: Variable, what: str = "") -> str:
        """The message for a parameter that the check depends on and was not given."""
        position = self.program.params.index(param)
        subject = f"{self.program.name} needs parameter {position} ({self.labels[param.name]})"
        if what or param.is_array:
            return f"{subject}, {what or 'a struct'}: give it in a saved launch, with --launch FILE"
        return f"{subject}: add --arg {position}=VALUE"

    def _by_position(self) -> dict[int, Argument]:
        params, names = self.program.params, self.launch.arg_names
        positions: dict[int | str, int] = {}
        for position, param in enumerate(params):
            self.labels[param.name] = (
                names[position] if position < len(names) and names[position] else param.name
            )
            positions |= dict.fromkeys(
                [position, str(position), param.name, self.labels[param.name]], position
            )
        for key in self.launch.args:
            if key not in positions:
                have = f"its parameters are 0 to {len(params) - 1}" if params else "it has none"
                raise InputError(f"{self.program.name} has no parameter {key!r}; {have}")
        return {positions[key]: value for key, value in self.launch.args.items()}

    def _place_params(self) -> None:
        end = 0
        for position, param in enumerate(self.program.params):
            offset = self.offsets[param.name] = _aligned(end, param.align)
            end = offset + param.size_bytes
            if end > _MAX_PARAM_BYTES:
                raise InputError(f"the parameters of {self.program.name} take over {_MAX_PARAM_BYTES} bytes")
            if position in self.given:
                self._store(param, self.given[position])
                continue
            source = Source(f"parameter {position}", missing=self.missing(param))
            for start in range(0, param.size_bytes, 8):
                size, root = min(8, param.size_bytes - start), (param.name, start)
                if size == 8 and (param.is_pointer or self._is_address(root)):
                    self.params.write(offset + start, 8, self._pointer(root, Buffer()))
                else:
                    self.params.write(offset + start, size, source.unknown(Sameness.CTA))

    def _is_address(self, root: Root) -> bool:
        """A 64-bit scalar that is only added to a stated pointer is an offset, not another pointer."""
        if root not in self.pointers.used_as_addresses:
            return False
        stated = {(p.name, 0) for p in self.program.params if p.is_pointer} | self.pointers.converted
        return root in stated or any(
            root in roots and not roots & stated
            for roots in (
                self.pointers.roots(address.base) for _, address, _ in self.pointers.global_accesses
            )
        )

    def _store(self, param: Variable, value: Argument) -> None:
        offset, size = self.offsets[param.name], param.size_bytes
        problem = f"parameter {self.labels[param.name]} takes {size} bytes, so it cannot hold"
        if isinstance(value, int | float):
            self.params.write_bytes(offset, _scalar_bytes(value, param, problem))
            return
        if isinstance(value, TensorMap) and size == 8:
            home = self._pointer((param.name, 0), Buffer())
            self._store_map(self.global_cells, home, value, (param.name, -1))
            self.params.write(offset, 8, home)
            return
        whole = value if isinstance(value, Struct) else Struct(fields={0: value})
        if len(whole.data) > size:
            raise InputError(f"{problem} a struct of {len(whole.data)}")
        self.params.write_bytes(offset, whole.data)
        for start, member in whole.fields.items():
            if not 0 <= start <= size - (8 if isinstance(member, Buffer) else tensor_maps.MAP_BYTES):
                raise InputError(f"{problem} a {type(member).__name__} at offset {start}")
            if isinstance(member, Buffer):
                self.params.write(offset + start, 8, self._pointer((param.name, start), member))
            else:
                self._store_map(self.params, offset + start, member, (param.name, start))
                self.maps_in_params.add(offset + start)

    def _store_map(self, cells: Cells, address: int, tensor_map: TensorMap, root: Root) -> None:
        sizes_fit = (
            1 <= len(tensor_map.box) <= tensor_maps.MAX_RANK and max(tensor_map.box) <= tensor_maps.MAX_PIXELS
        )
        if not sizes_fit or min(tensor_map.box) < 1 or tensor_map.element_bits not in (4, 6, 8, 16, 32, 64):
            raise InputError(
                f"the tensor map for {self.labels[root[0]]} has an impossible box or element size"
            )
        if tensor_map.swizzle_bytes not in (0, 32, 64, 96, 128):
            raise InputError(f"the tensor map for {self.labels[root[0]]} has an impossible swizzle")
        self.map_roots.add(root)
        cells.write_bytes(address, bytes(tensor_maps.MAP_BYTES))
        for offset, size, value in tensor_maps.encode(tensor_map, self._pointer(root, tensor_map.buffer)):
            cells.write(address + offset, size, value & mask_of(8 * size))

    def _pointer(self, root: Root, buffer: Buffer) -> int:
        allocation = self._named.get(buffer.name)
        if allocation is None:
            number = len(self.allocations) + 1
            name = buffer.name or self.labels.get(root[0], root[0])
            # The middle of the stretch, so that an address below the buffer is still nearest to it.
            address = (2 * number + 1) << BUFFER_SHIFT - 1
            allocation = self.allocations[number] = Allocation(name, address)
            if buffer.name:
                self._named[buffer.name] = allocation
        if buffer.data is not None:
            allocation.data = buffer.data
        if buffer.size_bytes is not None:
            allocation.size_bytes = buffer.size_bytes
        allocation.views[root] = self.labels.get(root[0], root[0]), buffer
        self.targets[root] = allocation
        return allocation.address + buffer.offset

    def _place_variables(self) -> int:
        ends = {"shared": targets.SHARED_START, "local": 0}
        variables = [v for v in self.program.variables.values() if v.space != "param"]
        dynamic = [v for v in variables if v.space == "shared" and not v.size_bytes]
        for variable in variables:
            if variable.space not in ends:
                contents = Buffer(size_bytes=variable.size_bytes or None, data=_first_contents(variable))
                self.offsets[variable.name] = self._pointer((variable.name, 0), contents)
            elif variable not in dynamic:
                self.offsets[variable.name] = _aligned(ends[variable.space], variable.align)
                ends[variable.space] = self.offsets[variable.name] + variable.size_bytes
        start = _aligned(ends["shared"], max([16, *(variable.align for variable in dynamic)]))
        self.offsets |= {variable.name: start for variable in dynamic}
        self.assumes_shared_size = bool(dynamic) and self.launch.smem is None
        arch = self.launch.arch or ""
        limit, static = cards.nearest_card(arch).smem_bytes, ends["shared"] - targets.SHARED_START
        if cards.has_rules(arch) and static + (self.launch.smem or 0) > limit:
            asked = static + (self.launch.smem or 0)
            raise InputError(
                f"the launch needs {asked} bytes of shared memory, and {arch} gives a CTA {limit}"
            )
        if self.assumes_shared_size:
            return targets.SHARED_START + limit
        return start + self.launch.smem if self.launch.smem else ends["shared"]


def _scalar_bytes(value: int | float, param: Variable, problem: str) -> bytes:
    size = param.size_bytes
    if isinstance(value, float) and param.type[0] in "su":
        if not value.is_integer():
            raise InputError(f"{problem} {value}: it is an integer")
        value = int(value)
    try:
        if isinstance(value, float) or param.type[0] == "f":
            return struct.pack(_FLOAT_FORMATS[size], value)
        return value.to_bytes(size, "little", signed=value < 0)
    except (KeyError, OverflowError, struct.error):
        raise InputError(f"{problem} {value}") from None


def _aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def _first_contents(variable: Variable) -> bytes | None:
    """An initialiser may leave out its trailing zeros."""
    return variable.initial and variable.initial.ljust(min(variable.size_bytes, _MAX_ZEROS), b"\0")
