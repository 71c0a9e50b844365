"""This end of the socket to forwarder.c: the program's calls, and its memory while it waits in one."""

import socket
import struct
from enum import IntEnum
from typing import Any

_CALL = struct.Struct("<22Q")
_ORDER = struct.Struct("<4Q")
_MAP_FAILED = (1 << 64) - 1


class _Order(IntEnum):
    FINISH, READ, WRITE, MEASURE, MOVE, MAP, UNMAP, RESOLVE = range(8)


class Status(IntEnum):
    """Spelt as in `cudaError_t`, since the program is given these names."""

    cudaSuccess = 0
    cudaErrorInvalidValue = 1
    cudaErrorMemoryAllocation = 2
    cudaErrorInvalidConfiguration = 9
    cudaErrorInvalidDevice = 101
    cudaErrorNotSupported = 801


class Refusal(Exception):
    """A call fails with this status, as it would on a GPU."""

    def __init__(self, status: Status) -> None:
        self.status = status


def narrow(word: int) -> int:
    """A 32-bit argument. The rest of its word is rubbish."""
    return word & 0xFFFFFFFF


class Channel:
    """Every method raises `ConnectionError` once the program has ended. `thread` is the caller."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self.thread = 0

    def next_call(self) -> tuple[int, ...]:
        """The function's number, and then its arguments."""
        number, self.thread, *arguments = _CALL.unpack(self._receive(_CALL.size))
        return number, *arguments

    def finish(self, result: int) -> None:
        self._socket.sendall(_ORDER.pack(_Order.FINISH, result, 0, 0))

    def read(self, address: int, size: int) -> bytes:
        self._socket.sendall(_ORDER.pack(_Order.READ, address, size, 0))
        return self._receive(size + 8)[:size]

    def write(self, address: int, data: bytes) -> None:
        self._obeyed(_Order.WRITE, address, len(data), payload=data)

    def load(self, layout: str, address: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.read(address, struct.calcsize(f"<{layout}")))

    def store(self, layout: str, address: int, *values: object) -> None:
        """Results that the program does not want have a null address."""
        if address:
            self.write(address, struct.pack(f"<{layout}", *values))

    def string(self, address: int) -> str:
        return self.read(address, self._obeyed(_Order.MEASURE, address)).decode(errors="replace")

    def move(self, target: int, source: int, size: int) -> None:
        self._obeyed(_Order.MOVE, target, size, source)

    def map(self, size: int) -> int:
        if (address := self._obeyed(_Order.MAP, 0, size)) == _MAP_FAILED:
            raise Refusal(Status.cudaErrorMemoryAllocation)
        return address

    def unmap(self, address: int, size: int) -> None:
        self._obeyed(_Order.UNMAP, address, size)

    def resolve(self, name_address: int) -> int:
        return self._obeyed(_Order.RESOLVE, name_address)

    def _obeyed(
        self, order: _Order, address: int, size: int = 0, other: int = 0, payload: bytes = b""
    ) -> int:
        self._socket.sendall(_ORDER.pack(order, address, size, other) + payload)
        return int.from_bytes(self._receive(8), "little")

    def _receive(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (piece := self._socket.recv(min(size - len(data), 1 << 20))):
                raise ConnectionError
            data += piece
        return bytes(data)
