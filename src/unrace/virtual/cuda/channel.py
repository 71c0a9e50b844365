"""This end of forwarder.c: the program's memory, and what it can be told to do while it waits in a call."""

import ctypes
import os
import socket
import struct
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

CALL = struct.Struct("<35Q")
_ARGUMENTS = 20
_ORDER = struct.Struct("<5Q")
_MAP_FAILED = (1 << 64) - 1


class _Order(IntEnum):
    FINISH, READ, WRITE, MEASURE, MAP, UNMAP, RESOLVE, LIBRARY, CALL, PRINT, PROTECT, EXIT = range(12)


class Call(NamedTuple):
    """`name` and `caller` are addresses in the program. A compiled one sends its `frames` too."""

    name: int
    thread: int
    caller: int
    words: list[int]
    frames: list[int]

    @classmethod
    def unpack(cls, data: bytes) -> "Call":
        name, thread, caller, *words = CALL.unpack(data)
        return cls(name, thread, caller, words[:_ARGUMENTS], words[_ARGUMENTS:])


class Channel(ABC):
    """`before_access` hears of each stretch of another process's memory that is about to be used."""

    is_local = False

    def __init__(self, process: int) -> None:
        self.process = process
        self.before_access: Callable[[int, int], None] = lambda address, size: None
        self._texts: dict[str, int] = {}

    @abstractmethod
    def read(self, address: int, size: int) -> bytes:
        """With a `size` of -1, up to a NUL."""

    @abstractmethod
    def write(self, address: int, data: bytes) -> None: ...

    @abstractmethod
    def _obeyed(self, order: _Order, *words: int) -> int: ...

    def load(self, layout: str, address: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.read(address, struct.calcsize(f"<{layout}")))

    def store(self, layout: str, address: int, *values: object) -> None:
        """Results that the program does not want have a null address."""
        if address:
            self.write(address, struct.pack(f"<{layout}", *values))

    def string(self, address: int) -> str:
        return self.read(address, -1).decode(errors="surrogateescape")

    def text(self, text: str) -> int:
        """The address of a copy in the program, which lasts."""
        if text not in self._texts:
            self._texts[text] = self.map(len(data := text.encode() + b"\0"))
            self.write(self._texts[text], data)
        return self._texts[text]

    def map(self, size: int) -> int:
        if (address := self._obeyed(_Order.MAP, size)) == _MAP_FAILED:
            raise MemoryError
        return address

    def unmap(self, address: int, size: int) -> None:
        self._obeyed(_Order.UNMAP, address, size)

    def protect(self, address: int, size: int, protection: int) -> None:
        self._obeyed(_Order.PROTECT, address, size, protection)

    def function(self, name: str) -> int:
        """The address of one of the forwarder's functions."""
        return self._obeyed(_Order.RESOLVE, self.text(name))

    def library_at(self, address: int) -> str:
        return self.string(self._obeyed(_Order.LIBRARY, address))

    def call_back(self, function: int, *words: int) -> None:
        self._obeyed(_Order.CALL, function, *words)

    def print(self, text: str) -> None:
        sys.stdout.write(text)


class Local(Channel):
    """To the program that this process is."""

    is_local = True

    def __init__(self, library: ctypes.CDLL) -> None:
        super().__init__(os.getpid())
        self._obey = library.unrace_obey
        self._obey.restype = ctypes.c_uint64

    def read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address, size)

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def _obeyed(self, order: _Order, *words: int) -> int:
        return self._obey((ctypes.c_uint64 * 5)(order, *words))


class Remote(Channel):
    """To another process. Every method raises `ConnectionError` once that has ended."""

    def __init__(self, connection: socket.socket) -> None:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        super().__init__(struct.unpack("3i", credentials)[0])
        self._socket = connection

    def next_call(self) -> Call:
        return Call.unpack(self._receive(CALL.size))

    def finish(self, result: int) -> None:
        self._send(_Order.FINISH, result)

    def end_program(self, status: int) -> None:
        self._send(_Order.EXIT, status)

    def read(self, address: int, size: int) -> bytes:
        self.before_access(address, abs(size))
        size = self._obeyed(_Order.MEASURE, address) if size < 0 else size
        self._send(_Order.READ, address, size)
        return self._receive(size + 8)[:size]

    def write(self, address: int, data: bytes) -> None:
        self.before_access(address, len(data))
        self._send(_Order.WRITE, address, len(data))
        self._socket.sendall(data)
        self._receive(8)

    def print(self, text: str) -> None:
        """Through the program's own buffer, as CUDA does."""
        address = self.map(len(data := text.encode() + b"\0"))
        self.write(address, data)
        self._obeyed(_Order.PRINT, address)
        self.unmap(address, len(data))

    def _obeyed(self, order: _Order, *words: int) -> int:
        self._send(order, *words)
        return int.from_bytes(self._receive(8), "little")

    def _send(self, *words: int) -> None:
        self._socket.sendall(_ORDER.pack(*(*words, 0, 0, 0)[:5]))

    def _receive(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (piece := self._socket.recv(min(size - len(data), 1 << 20))):
                raise ConnectionError
            data += piece
        return bytes(data)
