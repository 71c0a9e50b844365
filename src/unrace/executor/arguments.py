"""Gives every variable of a launch an address, and packs its parameters."""

import re
import struct
import zlib
from collections.abc import Iterator, Mapping

import numpy as np

from unrace.executor.memory import Bytes, DeviceMemory, allocate
from unrace.hardware import tensor_maps
from unrace.ir.operands import Variable
from unrace.ir.program import Program
from unrace.isa.ptx.declarations import type_bytes
from unrace.isa.ptx.operands import NAME, parse_constant
from unrace.isa.ptx.parser import parse
from unrace.model import cards, targets
from unrace.model.errors import InputError
from unrace.model.launch import Argument, Buffer, Launch, Struct, TensorMap

_ADDRESS = re.compile(rf"(?:(?P<mask>0[xX]\w+)\()?(?:generic\()?(?P<name>{NAME})\)?(?P<offset>[-+]\d+)?\)?")
_CODE_START = 1 << 58
_FLOAT_FORMATS = {2: "<e", 4: "<f", 8: "<d"}


def tensor_map_bytes(tensor_map: TensorMap, address: int) -> bytes:
    """A tensor map as kernels find it in memory. `address` is that of the tensor's first element."""
    encoded = bytearray(tensor_maps.MAP_BYTES)
    for offset, size, value in tensor_maps.encode(tensor_map, address):
        encoded[offset : offset + size] = (value % 256**size).to_bytes(size, "little")
    return bytes(encoded)


def module_variables(ptx: str, ptx_name: str = "<ptx>") -> dict[str, Bytes]:
    """Fresh storage for a module's variables in global and constant memory. Keep it between launches."""
    return _storage(parse(ptx, ptx_name).variables)


def _storage(variables: Mapping[str, Variable]) -> dict[str, Bytes]:
    storage = {
        name: allocate(variable.size_bytes, variable.initial)
        for name, variable in variables.items()
        if variable.space in ("global", "const")
    }
    for name, array in storage.items():
        size = type_bytes(variables[name].type)
        values = (_linked(text, storage) % 256**size for text in variables[name].symbolic)
        data = b"".join(value.to_bytes(size, "little") for value in values)[: array.size]
        array[: len(data)] = np.frombuffer(data, np.uint8)
    return storage


def _code_address(function: str) -> int:
    """Only ever compared, and the same in every launch."""
    return _CODE_START | zlib.crc32(function.encode()) << 8


def _linked(text: str, storage: Mapping[str, Bytes]) -> int:
    """One element of an initializer: a number, or an address, or the byte of it that a mask picks."""
    match = _ADDRESS.fullmatch(text)
    if match is None:
        return parse_constant(text)
    address = storage[match["name"]].ctypes.data if match["name"] in storage else _code_address(match["name"])
    mask = int(match["mask"], 16) if match["mask"] else -1
    return (address + int(match["offset"] or 0) & mask) // (mask & -mask)


def buffers_of(launch: Launch, program: Program) -> dict[str, Buffer]:
    """By the name under which each is looked for in memory."""
    found: dict[str, Buffer] = {}
    for _, label, value in _given(launch, program):
        for _, name, field in _fields(label, value):
            buffer = field.buffer if isinstance(field, TensorMap) else field
            if buffer.data is not None or (buffer.name or name) not in found:
                found[buffer.name or name] = buffer
    return found


def _given(launch: Launch, program: Program) -> Iterator[tuple[Variable, str, Argument | None]]:
    """Each parameter, its name in the source, and its value."""
    given = {str(key): value for key, value in launch.args.items()}
    for position, param in enumerate(program.params):
        label = "".join(launch.arg_names[position : position + 1]) or param.name
        values = [given.pop(key) for key in dict.fromkeys((str(position), param.name, label)) if key in given]
        yield param, label, values[-1] if values else None
    if given:
        raise InputError(f"{program.name} has no parameter {next(iter(given))!r}")


def _fields(label: str, value: Argument | None) -> list[tuple[int, str, Buffer | TensorMap]]:
    """The offset and name of each pointer and tensor map in a parameter."""
    if isinstance(value, Struct):
        return [(start, f"{label}+{start}", field) for start, field in value.fields.items()]
    return [(0, label, value)] if isinstance(value, Buffer | TensorMap) else []


class Arguments:
    """`addresses` places each variable in its own state space."""

    def __init__(
        self, launch: Launch, program: Program, memory: DeviceMemory, variables: dict[str, Bytes] | None
    ) -> None:
        self.launch, self.program, self.memory = launch, program, memory
        self.addresses = {each.name: _code_address(each.name) for each in self._in("function")}
        self.params = allocate(_aligned(self._place(program.params, 0), 128))
        self.shared_bytes = self._place_shared()
        self.local_bytes = _aligned(self._place(self._in("local"), 0), 16)
        self._place_globals({} if variables is None else variables)
        self._store_all()

    def _in(self, space: str) -> list[Variable]:
        return [variable for variable in self.program.variables.values() if variable.space == space]

    def _place(self, variables: list[Variable], end: int) -> int:
        for variable in variables:
            self.addresses[variable.name] = _aligned(end, variable.align)
            end = self.addresses[variable.name] + variable.size_bytes
        return end

    def _place_shared(self) -> int:
        dynamic = [variable for variable in self._in("shared") if not variable.size_bytes]
        end = self._place([each for each in self._in("shared") if each.size_bytes], targets.SHARED_START)
        start = _aligned(end, max([16, *(variable.align for variable in dynamic)]))
        self.addresses |= {variable.name: start for variable in dynamic}
        arch, smem = self.launch.arch or "", self.launch.smem
        asked, limit = end - targets.SHARED_START + (smem or 0), cards.nearest_card(arch).smem_bytes
        if asked > limit:
            raise InputError(
                f"the launch needs {asked} bytes of shared memory, and {arch} gives a CTA {limit}"
            )
        if dynamic and smem is None:
            return targets.SHARED_START + limit
        return start + smem if smem else end

    def _place_globals(self, kept: dict[str, Bytes]) -> None:
        used = self._in("global") + self._in("const")
        if any(variable.name not in kept for variable in used):
            declared = parse(self.launch.ptx, self.launch.ptx_name).variables | self.program.variables
            kept.update(_storage(declared) | kept)
        for name, array in kept.items():
            self.addresses[name] = self.memory.add(f"the variable {name}", array)

    def _store_all(self) -> None:
        for position, (param, label, value) in enumerate(_given(self.launch, self.program)):
            if value is not None:
                self._store(param, label, value)
            elif any(param.name in op.sources for op in self.program.body):
                raise InputError(
                    f"{self.program.name} cannot be executed without parameter {position} ({label})"
                )

    def _store(self, param: Variable, label: str, value: Argument) -> None:
        if isinstance(value, int | float):
            pieces = [(0, _scalar_bytes(value, param, label))]
        elif isinstance(value, TensorMap) and param.size_bytes == 8:
            home = allocate(tensor_maps.MAP_BYTES, self._field_bytes(value, label))
            pieces = [(0, self.memory.add(f"the tensor map {label}", home).to_bytes(8, "little"))]
        else:
            pieces = [(0, value.data)] if isinstance(value, Struct) else []
            pieces += [
                (start, self._field_bytes(field, name)) for start, name, field in _fields(label, value)
            ]
        for start, data in pieces:
            if not 0 <= start <= param.size_bytes - len(data):
                raise InputError(f"parameter {label} takes {param.size_bytes} bytes, and was given more")
            self.params[self.addresses[param.name] + start :][: len(data)] = np.frombuffer(data, np.uint8)

    def _field_bytes(self, field: Buffer | TensorMap, label: str) -> bytes:
        if isinstance(field, TensorMap):
            return tensor_map_bytes(field, self._pointer(field.buffer, label))
        return self._pointer(field, label).to_bytes(8, "little")

    def _pointer(self, buffer: Buffer, label: str) -> int:
        """A buffer with no storage gets a copy of its data; with no data either, any access to it
        is stray.
        """
        name = buffer.name or label
        if name not in self.memory.named:
            size = 0 if buffer.data is None else max(buffer.size_bytes or 0, len(buffer.data))
            self.memory.add(name, allocate(size, buffer.data))
        return self.memory.named[name].address + buffer.offset


def _scalar_bytes(value: int | float, param: Variable, label: str) -> bytes:
    if isinstance(value, float) and param.type[0] in "su" and value.is_integer():
        value = int(value)
    try:
        if param.type[0] == "f" or (isinstance(value, float) and param.type[0] == "b"):
            return struct.pack(_FLOAT_FORMATS[param.size_bytes], value)
        if isinstance(value, int):
            return value.to_bytes(param.size_bytes, "little", signed=value < 0)
    except (KeyError, OverflowError, struct.error):
        pass
    raise InputError(f"parameter {label} is a {param.type}, so it cannot hold {value}")


def _aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment
