"""What the 64 lanes of an AMD wave do together."""

from dataclasses import dataclass

from unrace.ir.operands import Operand
from unrace.ir.ops.base import Move, Op, Operands

WAVE = 64


@dataclass(eq=False, slots=True)
class Ballot(Op):
    """Every lane gets 64 bits: the predicate of each lane of its wave."""

    destination: Operand
    predicate: Operand


@dataclass(eq=False, slots=True)
class LaneRead(Op):
    """Each lane gets the `value` of lane `lane` of its wave."""

    destination: Operand
    value: Operand
    lane: Operand


@dataclass(eq=False, slots=True)
class WaveMma(Op):
    """An MFMA: each lane gets its part of what the wave computes from all its lanes' `arguments`."""

    destinations: Operands
    arguments: Operands
    side: int = 0  # of the result, if it is one square matrix of 16 or 32 rows in the usual layout
    split: tuple[int, int] = (0, 0)  # then, how many of the arguments belong to A, and to B; the rest are C


@dataclass(eq=False, slots=True)
class WaveTranspose(Op):
    """Each 16 lanes hold a matrix of 16 columns, row after row, in `words`. Each lane gets a column."""

    element_bytes: int
    destinations: Operands
    words: Operands


@dataclass(eq=False, slots=True)
class Shadow(Op):
    """The value if it is known, and else a mark. Unlike an unknown value, a mark can fill just some lanes."""

    destination: Operand
    value: Operand


@dataclass(eq=False, slots=True)
class Unshadow(Move):
    """A copy. If the value is unknown, and its `shadow` has no mark in the `active` lanes, that serves."""

    shadow: Operand
    active: Operand


@dataclass(eq=False, slots=True)
class WaveMeet(Op):
    """What one lane knows to have finished, its whole wave knows."""
