"""One line of AMDGCN taken apart into its name, operands and modifiers."""

import re
from contextlib import suppress
from functools import cache, lru_cache
from typing import NamedTuple

from unrace.isa.amd.decode import registers_in

_SUFFIX = re.compile(r"_(?:e32|e64|sdwa|dpp)$")
_COMMA = re.compile(r",(?![^\[(]*[\])])")
_WORD = re.compile(r"(?:[^\s\[(]|\[[^\]]*\]|\([^)]*\)+)+")
_DECORATED = re.compile(r"(-|neg\()?(\||abs\()?(sext\()?([^|()]+)[|)]*")


class Register(NamedTuple):
    """`size` registers from number `first` on, as `decode` numbers them."""

    first: int
    size: int = 1
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False


Term = Register | int | float | str


class Statement(NamedTuple):
    """`name` is the opcode without the suffix that names its encoding. A bare modifier maps to ""."""

    name: str
    terms: tuple[Term, ...]
    modifiers: dict[str, str]

    def number(self, modifier: str, default: int = 0) -> int:
        return int(self.modifiers[modifier], 0) if modifier in self.modifiers else default

    def flags(self, modifier: str, default: int = 0) -> list[int]:
        """A list such as `op_sel:[0,1]`, padded to four entries."""
        given = [int(each) for each in re.findall(r"\d", self.modifiers.get(modifier, ""))]
        return given + [default] * (4 - len(given))


@lru_cache(maxsize=1 << 13)
def parse(text: str) -> Statement:
    opcode, _, rest = text.replace("\t", " ").partition(" ")
    if ":[" in rest or "(" in rest or " :" in rest or ": " in rest:
        words = [_WORD.findall(piece) for piece in _COMMA.split(rest)]
    else:
        words = [piece.split() for piece in rest.split(",")]
    takes_operands = not opcode.startswith(("buffer_inv", "buffer_wb"))
    terms = tuple(_term(each[0]) for each in words if each and takes_operands)
    modifiers = dict(word.partition(":")[::2] for word in words[-1][takes_operands:])
    return Statement(_name(opcode), terms, modifiers)


@cache
def _name(opcode: str) -> str:
    return _SUFFIX.sub("", opcode)


@lru_cache(maxsize=1 << 12)
def _term(word: str) -> Term:
    if (parts := _DECORATED.fullmatch(word)) and (registers := registers_in(parts[4])):
        first = (registers & -registers).bit_length() - 1
        return Register(first, registers.bit_count(), *map(bool, parts.groups()[:3]))
    with suppress(ValueError):
        return int(word, 0)
    with suppress(ValueError):
        return float(word)
    return word
