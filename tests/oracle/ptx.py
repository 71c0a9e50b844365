"""The oracle's own reader of PTX: one kernel, one shared array, and 32-bit integer arithmetic."""

import operator
import re
from functools import cache
from typing import NamedTuple

SPECIAL = ("%tid.x", "%ctaid.x", "%ntid.x")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")
_STATEMENT = re.compile(r"\s*(?:(\w+):(?!:)|(?:@(!?)(%?\w+)\s+)?([\w.:]+)([^;]*);)")
_ARITHMETIC = {
    "mov": lambda a: a,
    "not": operator.not_,
    "mad": lambda a, b, c: a * b + c,
    "selp": lambda a, b, first: a if first else b,
    "mapa": lambda address, rank: address | rank + 1 << 24,
    "div": operator.floordiv,
    "rem": operator.mod,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "and": operator.and_,
    "or": operator.or_,
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor")},
    **{f"setp.{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}


class Instruction(NamedTuple):
    line: int
    guard: str | None
    negated: bool
    opcode: str
    parts: tuple[str, ...]
    operands: tuple[str, ...]


class Program:
    """A thread's registers are a tuple, in the order of `slots`. `names` gives the symbols' values."""

    def __init__(self, ptx, names):
        self.body, self.labels, self.names = [], {}, names
        position = ptx.index("{", ptx.index(".entry")) + 1
        while found := _STATEMENT.match(ptx, position):
            label, negated, guard, opcode, operands = found.groups()
            position = found.end()
            if label:
                self.labels[label] = len(self.body)
            elif not opcode.startswith("."):
                line = ptx.count("\n", 0, position) + 1
                parts, operands = tuple(opcode.split(".")), tuple(_OPERAND.findall(operands))
                self.body.append(Instruction(line, guard, bool(negated), opcode, parts, operands))
        assert ptx[position:].strip() == "}", ptx[position:]
        declared = " ".join(re.findall(r"\.reg \.\w+([^;]*);", ptx))
        named = (*re.findall(r"%\w+(?:\.x)?", ptx), *re.findall(r"(?<= )[a-z]\w*", declared))
        registers = dict.fromkeys((*SPECIAL, *named))
        self.slots = {name: slot for slot, name in enumerate(registers)}
        self.compute = cache(self._compute)

    def start(self, *special):
        return (*special, *[0] * (len(self.slots) - len(special)))

    def value(self, registers, operand):
        if operand in self.slots:
            return registers[self.slots[operand]]
        if operand.startswith("["):
            return sum(self.value(registers, term) for term in operand[1:-1].split("+"))
        return self.names[operand] if operand in self.names else int(operand, 0)

    def assign(self, registers, name, value):
        slot = self.slots.get(name)
        return registers if slot is None else (*registers[:slot], value, *registers[slot + 1 :])

    def _compute(self, position, registers):
        """Runs on to the next instruction that does more than change registers."""
        while True:
            each = self.body[position]
            name = ".".join(each.parts[:2]) if each.parts[0] == "setp" else each.parts[0]
            position += 1
            if each.guard and bool(self.value(registers, each.guard)) == each.negated:
                continue
            if name == "bra":
                position = self.labels[each.operands[0]]
            elif name in _ARITHMETIC or each.opcode.startswith("ld.param"):
                sources = (self.value(registers, operand) for operand in each.operands[1:])
                result = _ARITHMETIC.get(name, _ARITHMETIC["mov"])(*sources)
                bits = 64 if "wide" in each.parts or each.parts[-1].endswith("64") else 32
                registers = self.assign(registers, each.operands[0], result % 2**bits)
            else:
                return position - 1, registers


def items(operand):
    """The registers of `{a, b}`, or the one that stands alone."""
    return _OPERAND.findall(operand.strip("{}"))
