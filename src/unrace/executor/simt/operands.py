"""Where each register lives in a strand's list, and how a step reads it."""

from collections.abc import Callable

import numpy as np

from unrace.executor.simt.strand import Registers
from unrace.executor.stops import Undefined
from unrace.ir.arithmetic.lanes import BOOL, DType, Lanes, constant, read_as
from unrace.ir.operands import Address, Operand

Reader = Callable[[Registers], Lanes]
DISCARDED = 0
# Compilers pad values with registers that they never write.
UNSET = np.uint32(0)


class Operands:
    """`initial` is a fresh list of registers. `live` is the set of slots in use, one bit for each.

    A register that is live between blocks is `lasting`, and has a slot of its own. The others take turns in
    spare slots, so that a value's memory is reused soon after its last use.
    """

    def __init__(self) -> None:
        self.initial: Registers = [UNSET]
        self.lasting: dict[str, int] = {}
        self.live = 0
        self.wanted: set[str] = set()  # the results of the current operation that something reads
        self._passing: dict[str, int] = {}
        self._spare: list[int] = []
        self._constants: dict[tuple[int, DType], int] = {}

    def make_lasting(self, name: str) -> int:
        if name not in self.lasting:
            self.lasting[name] = self._new(UNSET)
        return self.lasting[name]

    def target(self, operand: Operand) -> int:
        if not isinstance(operand, str) or operand == "_":
            return DISCARDED
        slot = self.lasting.get(operand) or self._passing.get(operand)
        if slot is None:
            slot = self._passing[operand] = self._spare.pop() if self._spare else self._new(UNSET)
        return slot

    def forget(self, name: str) -> None:
        """After a value's last use."""
        self.live &= ~(1 << self.target(name))
        if name in self._passing:
            self._spare.append(self._passing.pop(name))

    def slot(self, operand: Operand, dtype: DType) -> int | None:
        """None if reading the operand takes more than looking it up."""
        if isinstance(operand, int):
            if (operand, dtype) not in self._constants:
                self._constants[operand, dtype] = self._new(constant(operand, dtype))
            return self._constants[operand, dtype]
        return self.target(operand) if isinstance(operand, str) and operand[0] != "!" else None

    def reader(self, operand: Operand, dtype: DType) -> Reader:
        slot = self.slot(operand, dtype)
        if slot is not None:
            return lambda registers: read_as(registers[slot], dtype)
        if isinstance(operand, str):
            flag = self.reader(operand[1:], BOOL)
            return lambda registers: ~flag(registers)
        if not isinstance(operand, Address):
            raise Undefined("it has a vector where one value belongs")
        base, offset = self.reader(operand.base or 0, dtype), constant(operand.offset, dtype)
        return (lambda registers: base(registers) + offset) if operand.offset else base

    def as_held(self, operand: Operand, dtype: DType) -> Reader:
        """For an operation that only moves a value: it keeps the dtype that it has."""
        slot = self.slot(operand, dtype)
        return self.reader(operand, dtype) if slot is None else lambda registers: registers[slot]

    def _new(self, value: Lanes) -> int:
        self.initial.append(value)
        return len(self.initial) - 1
