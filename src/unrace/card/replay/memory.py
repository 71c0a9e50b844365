"""A launch's arguments made real: device memory with repeatable contents, and the bytes of each parameter."""

import struct
from dataclasses import dataclass, replace

import numpy as np

from unrace.card.driver import Driver
from unrace.ir.operands import Variable
from unrace.model.errors import InputError
from unrace.model.launch import Argument, Buffer, Launch, Struct, TensorMap
from unrace.repair.listing import Listing
from unrace.sources.cuda import tensor_maps

UNKNOWN_SIZE_BYTES = 256 << 20
_PERIOD_BYTES = 1_000_003 * 4  # a prime number of words, so that no two tiles of a matrix are alike
_SHIFT_BYTES = 4099 * 16  # between the contents of one buffer and the next
_FLOAT_FORMATS = {2: "<e", 4: "<f", 8: "<d"}


@dataclass
class Allocation:
    """`name` is that of the first parameter that points here."""

    name: str
    size_bytes: int
    data: bytes = b""
    address: int = 0


def filler(size_bytes: int) -> bytes:
    """Random bits that are finite and of modest size when read as FP8, FP16, BF16 or FP32."""
    halves = np.random.default_rng(0).integers(0, 1 << 16, size_bytes // 2, dtype=np.uint16)
    return (halves & 0x83BF | 0x3C00).tobytes()


def arguments_of(launch: Launch, listing: Listing) -> list[tuple[str, Variable, Argument]]:
    """Each parameter's name and value. Every buffer has a name, and no value is left out."""
    used = {name for op in listing.body for name in op.sources}
    found = []
    for position, parameter in enumerate(listing.kernel.params):
        own_name = launch.arg_names[position] if position < len(launch.arg_names) else ""
        label = own_name or f"argument {position}"
        keys = (position, parameter.name, own_name)
        value = next((launch.args[key] for key in keys if key in launch.args), None)
        if value is None and parameter.name not in used:
            value = Struct()
        elif value is None and parameter.size_bytes == 8 and parameter.type != "f64":
            value = Buffer()
        elif value is None:
            raise InputError(
                f"running {listing.kernel.name} needs the value of {label}: add --arg {position}=VALUE"
            )
        found.append((label, parameter, _named(value, label)))
    return found


def _named(value: Argument, name: str) -> Argument:
    if isinstance(value, Buffer):
        return replace(value, name=value.name or name)
    if isinstance(value, TensorMap):
        return replace(value, buffer=replace(value.buffer, name=value.buffer.name or name))
    if isinstance(value, Struct):
        fields: dict = {offset: _named(field, f"{name}+{offset}") for offset, field in value.fields.items()}
        return replace(value, fields=fields)
    return value


class Memory:
    """The buffers of one launch. Bytes that the launch does not give are `filler`."""

    def __init__(self, driver: Driver, arguments: list[tuple[str, Variable, Argument]]) -> None:
        self._driver = driver
        self._by_name: dict[str, Allocation] = {}
        for label, _, value in arguments:
            for each in value.fields.values() if isinstance(value, Struct) else (value,):
                self._reserve(label, each)
        self.allocations = list(self._by_name.values())
        self._filler = self._upload_filler()
        for slot, allocation in enumerate(self.allocations):
            allocation.address = driver.allocate(allocation.size_bytes)
            self.restore(slot)
        self.parameters = [self._pack(label, parameter, value) for label, parameter, value in arguments]

    @property
    def ranges(self) -> list[tuple[int, int]]:
        return [(each.address, each.size_bytes) for each in self.allocations]

    def filler_of(self, slot: int) -> int:
        return self._filler + slot * _SHIFT_BYTES

    def restore(self, slot: int) -> None:
        allocation = self.allocations[slot]
        if len(allocation.data) < allocation.size_bytes:
            self._driver.copy(allocation.address, self.filler_of(slot), allocation.size_bytes)
        if allocation.data:
            self._driver.write(allocation.address, allocation.data)

    def _reserve(self, label: str, value: Argument) -> None:
        if isinstance(value, TensorMap):
            buffer, reach = value.buffer, value.buffer.offset + tensor_maps.extent_bytes(value)
        elif isinstance(value, Buffer):
            guess = len(value.data) if value.data else value.offset + UNKNOWN_SIZE_BYTES
            buffer, reach = value, guess if value.size_bytes is None else 0
        else:
            return
        allocation = self._by_name.setdefault(buffer.name, Allocation(label, 0))
        allocation.data = max(allocation.data, buffer.data or b"", key=len)
        allocation.size_bytes = max(
            allocation.size_bytes, reach, buffer.size_bytes or 0, len(allocation.data)
        )

    def _upload_filler(self) -> int:
        needed = (
            max((each.size_bytes for each in self.allocations), default=0)
            + len(self.allocations) * _SHIFT_BYTES
        )
        address = self._driver.allocate(needed + _PERIOD_BYTES)
        self._driver.write(address, filler(_PERIOD_BYTES))
        for offset in range(_PERIOD_BYTES, needed, _PERIOD_BYTES):
            self._driver.copy(address + offset, address, _PERIOD_BYTES)
        return address

    def _pack(self, label: str, parameter: Variable, value: Argument) -> bytes:
        size = parameter.size_bytes
        if isinstance(value, TensorMap) and size == 8:
            # A kernel may change a map in global memory, so it is restored like any other buffer.
            encoded = self._field(value)
            self.allocations.append(
                Allocation(label, len(encoded), encoded, self._driver.allocate(len(encoded)))
            )
            self.restore(len(self.allocations) - 1)
            return struct.pack("<Q", self.allocations[-1].address)
        if isinstance(value, Buffer | TensorMap):
            value = Struct(fields={0: value})
        if isinstance(value, Struct):
            data = bytearray(value.data.ljust(size, b"\0"))
            for offset, field in value.fields.items():
                packed = self._field(field)
                data[offset : offset + len(packed)] = packed
            if len(data) > size:
                raise InputError(f"{label} takes {size} bytes, and its value has {len(data)}")
            return bytes(data)
        if isinstance(value, float) or parameter.type.startswith("f"):
            return struct.pack(_FLOAT_FORMATS[size], value)
        return (value % (1 << 8 * size)).to_bytes(size, "little")

    def _field(self, value: Buffer | TensorMap) -> bytes:
        buffer = value if isinstance(value, Buffer) else value.buffer
        address = self._by_name[buffer.name].address + buffer.offset
        if isinstance(value, Buffer):
            return struct.pack("<Q", address)
        return self._driver.encode(tensor_maps.to_driver(value, address))
