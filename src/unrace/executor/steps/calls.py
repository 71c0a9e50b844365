"""The functions that the driver provides: printf, assert, malloc and free."""

import re
import struct
from collections.abc import Callable
from itertools import count

import numpy as np

from unrace.executor.memory import allocate
from unrace.executor.simt.operands import Operands
from unrace.executor.simt.strand import Registers, Step, Strand
from unrace.executor.simt.wave import Wave
from unrace.executor.steps.addressing import Issuers, gather, locate
from unrace.executor.stops import Trapped, Undefined
from unrace.ir import ops
from unrace.ir.arithmetic.lanes import U64

_CONVERSION = re.compile(r"%([-+ #0]*(?:\d+|\*)?(?:\.(?:\d*|\*))?)(hh|h|ll|l|z|j|t)?([diuoxXcspfFeEgGaA%])")
_HEAP_BYTES = 8 << 20  # the driver's default


class _Caller:
    """One thread, which reads memory through generic addresses."""

    def __init__(self, wave: Wave, row: int, thread: int) -> None:
        self.wave, self.who = wave, Issuers(wave, np.int64(row), None, np.int64(thread))

    def read(self, address: int, size: int) -> bytes:
        return gather(
            locate(self.who, ops.StateSpace.GENERIC, np.uint64(address), size, peers=True)
        ).tobytes()

    def text(self, address: int) -> str:
        memory = self.wave.grid.memory
        if (region := memory.region_at(address)) and region.array.size < 1 << 16:
            return (
                region.array[address - region.address :]
                .tobytes()
                .partition(b"\0")[0]
                .decode(errors="replace")
            )
        letters = (self.read(at, 1) for at in count(address))
        return b"".join(iter(letters.__next__, b"\0")).decode(errors="replace") if address else "(null)"


def _printf(caller: _Caller, template: int, cursor: int) -> int:
    taken = 0

    def take(code: str) -> int | float:
        nonlocal cursor, taken
        size = struct.calcsize(code)
        cursor, taken = cursor + -cursor % size + size, taken + 1
        return struct.unpack(code, caller.read(cursor - size, size))[0]

    def convert(match: re.Match[str]) -> str:
        flags, length, kind = re.sub(r"\*", lambda _: str(take("<i")), match[1]), match[2] or "", match[3]
        if kind == "%":
            return "%"
        if kind in "fFeEgGaA":
            return float(take("<d")).hex() if kind in "aA" else f"%{flags}{kind}" % take("<d")
        if kind in "sp":
            return f"%{flags}s" % (caller.text(int(take("<Q"))) if kind == "s" else hex(int(take("<Q"))))
        bits = 64 if length.strip("h") else 32 >> len(length)
        value = int(take("<Q" if bits == 64 else "<I")) % (1 << bits)
        value -= (value >> bits - 1 << bits) * (kind in "di")
        return f"%{flags}{kind}" % (value & 0xFF if kind == "c" else value)

    caller.wave.grid.output(_CONVERSION.sub(convert, caller.text(template)))
    return taken


def _malloc(caller: _Caller, size: int) -> int:
    memory = caller.wave.grid.memory
    if size > _HEAP_BYTES:
        return 0
    block = allocate(size)
    return memory.add(f"the heap block at {block.ctypes.data:#x}", block)


def _free(caller: _Caller, address: int) -> int:
    memory = caller.wave.grid.memory
    if (name := f"the heap block at {address:#x}") in memory.named:
        memory.remove(name)
        caller.wave.grid.recent_regions.clear()
    return 0


_PROVIDED: dict[str, Callable[..., int]] = {"vprintf": _printf, "malloc": _malloc, "free": _free}


def call(op: ops.Call, operands: Operands) -> Step:
    function = _PROVIDED.get(op.callee)
    if function is None:
        raise Undefined(f"the target of this call, {op.callee}, is not a function of this module")
    readers = [operands.reader(argument, U64) for argument in op.arguments]
    targets = [operands.target(destination) for destination in op.destinations]

    def run(strand: Strand, registers: Registers) -> None:
        columns = strand.active(strand.threads[None, :], *(read(registers) for read in readers))
        results = np.zeros(strand.shape, U64)
        results[strand.own()] = [
            function(_Caller(strand.wave, row, thread), *arguments)
            for row, thread, *arguments in zip(*(column.tolist() for column in columns), strict=True)
        ]
        for target in targets:
            registers[target] = results

    return run


def trap(op: ops.Trap, operands: Operands) -> Step:
    """A failed assertion has its text, file, line and function as arguments."""
    readers = [operands.reader(argument, U64) for argument in op.arguments]

    def run(strand: Strand, registers: Registers) -> None:
        if len(readers) < 3:
            raise Trapped(f"{strand.name_first()} traps")
        caller = _Caller(strand.wave, strand.first(strand.column), strand.first(strand.threads[None, :]))
        text, file, line = (strand.first(read(registers)) for read in readers[:3])
        place = f"{caller.text(file)}:{line & 0xFFFFFFFF}"
        raise Trapped(f"the assertion `{caller.text(text)}` at {place} fails in {strand.name_first()}")

    return run
