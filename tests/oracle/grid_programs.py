"""Programs of index arithmetic, loops and barriers over a whole grid: their PTX, and every access they make.

An expression is a number, a register's name, or an operation and its operands, all of 32 unsigned bits.
"""

from itertools import count
from math import prod
from typing import NamedTuple

import numpy as np

WORDS = {"shared": 4096, "out": 1 << 17, "data": 1 << 17}
# What is loaded from global memory reaches an output, so that no read of it is idle.
SUMS = ".global .u32 sums[65536];"
_KEEP_SUM = "mov.u64 %at, sums; mad.wide.u32 %at, %me, 4, %at; st.global.u32 [%at], %r20;"
_COMPARISONS = {"lt": np.less, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal}
_OPERATIONS = {
    "add.u32": np.add,
    "sub.u32": np.subtract,
    "mul.lo.u32": np.multiply,
    "div.u32": np.floor_divide,
    "rem.u32": np.remainder,
    "min.u32": np.minimum,
    "and.b32": np.bitwise_and,
    "xor.b32": np.bitwise_xor,
    "shr.u32": np.right_shift,
}


class Access(NamedTuple):
    """Of `words` words, from word `index * words` on."""

    memory: str
    writes: bool
    words: int
    index: object


class Barrier(NamedTuple):
    pass


class If(NamedTuple):
    condition: tuple
    body: tuple
    otherwise: tuple = ()


class Loop(NamedTuple):
    counter: str
    trips: object
    body: tuple


class Program(NamedTuple):
    grid: tuple
    block: tuple
    body: tuple

    @property
    def text(self):
        """The body of a kernel, in which `%data` and `%out` are pointers and `%tile` is shared memory."""
        writer = _Writer()
        lines = [*writer.statements(self.body)]
        return f"""{{ .reg .b32 %e<{next(writer.numbers)}>, %i, %j, %me; .reg .b64 %at; .reg .pred %is;
        {" ".join(f"mov.u32 %r{at}, {name};" for at, name in enumerate(_INDICES))}
        mad.lo.u32 %t, %r1, {self.block[0]}, %r0; mad.lo.u32 %cta, %r3, {self.grid[0]}, %r2;
        mad.lo.u32 %me, %cta, 1024, %t; mov.u32 %r20, 0;\n""" + "\n".join([*lines, _KEEP_SUM, "}"])

    def faults(self):
        """How many words race, and how many lie outside their memory."""
        races = strays = 0
        for memory, entries in _Listing(self).made.items():
            word, cta, thread, epoch, writes = np.concatenate(entries, axis=1)
            strays += len(np.unique(word[word >= WORDS[memory]]))
            races += _contested((word * 1024 + cta) * 4096 + epoch, thread, writes)
            races += _contested(word, cta, writes) * (memory != "shared")
        return races, strays


_INDICES = ("%tid.x", "%tid.y", "%ctaid.x", "%ctaid.y")


def _contested(places, agents, writes):
    _, which = np.unique(places, return_inverse=True)
    least, most = np.full(len(places), 1 << 30), np.full(len(places), -1)
    np.minimum.at(least, which, agents)
    np.maximum.at(most, which, agents)
    return int(((least < most) & (np.bincount(which, writes, len(places)) > 0)).sum())


class _Listing:
    """Runs every thread of the grid at once."""

    def __init__(self, program):
        cta, thread = np.meshgrid(
            np.arange(prod(program.grid)), np.arange(prod(program.block)), indexing="ij"
        )
        indices = (*np.divmod(thread, program.block[0])[::-1], *np.divmod(cta, program.grid[0])[::-1])
        self.registers = {"%cta": cta, "%t": thread} | {f"%r{at}": each for at, each in enumerate(indices)}
        self.epoch, self.made = 0 * cta, {}
        self.run(program.body, cta >= 0)

    def value(self, expression):
        match expression:
            case int():
                return 0 * self.epoch + expression
            case str():
                return self.registers[expression]
            case ("selp", chosen, other, condition):
                return np.where(self.value(condition), self.value(chosen), self.value(other))
        name, *operands = expression
        return (_OPERATIONS | _COMPARISONS)[name](*map(self.value, operands)).astype(np.int64) & 0xFFFFFFFF

    def run(self, statements, active):
        for each in statements if active.any() else ():
            match each:
                case Barrier():
                    self.epoch = self.epoch + active
                case If():
                    holds = self.value(each.condition) == 1
                    self.run(each.body, active & holds)
                    self.run(each.otherwise, active & ~holds)
                case Loop():
                    trips = self.value(each.trips)
                    for trip in range(trips[active].max()):
                        self.registers[each.counter] = self.value(trip)
                        self.run(each.body, active & (trip < trips))
                case Access():
                    first = self.value(each.index) * each.words
                    rest = (
                        self.registers["%cta"],
                        self.registers["%t"],
                        self.epoch,
                        self.value(int(each.writes)),
                    )
                    for word in range(each.words):
                        self.made.setdefault(each.memory, []).append(
                            np.stack([first + word, *rest])[:, active]
                        )


class _Writer:
    def __init__(self):
        self.numbers = count()

    def operand(self, expression):
        """Yields the instructions, and returns the operand."""
        if not isinstance(expression, tuple):
            return expression
        name, *operands = expression
        texts = []
        for each in operands[:2]:
            texts.append((yield from self.operand(each)))
        if name in _COMPARISONS:
            yield f"setp.{name}.u32 %is, {texts[0]}, {texts[1]};"
            return "%is"
        if name == "selp":
            name, texts = "selp.b32", [*texts, (yield from self.operand(operands[2]))]
        result = f"%e{next(self.numbers)}"
        yield f"{name} {result}, {', '.join(map(str, texts))};"
        return result

    def statements(self, statements):
        for each in statements:
            label = f"L{next(self.numbers)}"
            match each:
                case Barrier():
                    yield "bar.sync 0;"
                case If(body=(Access() as only,), otherwise=()):
                    yield from self.access(only, each.condition)
                case If():
                    yield from self.operand(each.condition)
                    yield f"@!%is bra {label}_ELSE;"
                    yield from self.statements(each.body)
                    yield f"bra {label}_END; {label}_ELSE:"
                    yield from self.statements(each.otherwise)
                    yield f"{label}_END:"
                case Loop():
                    trips = yield from self.operand(each.trips)
                    yield f"mov.u32 {each.counter}, 0; setp.eq.u32 %is, {trips}, 0;"
                    yield f"@%is bra {label}_END; {label}:"
                    yield from self.statements(each.body)
                    yield f"add.u32 {each.counter}, {each.counter}, 1;"
                    yield f"setp.lt.u32 %is, {each.counter}, {trips};"
                    yield f"@%is bra {label}; {label}_END:"
                case Access():
                    yield from self.access(each, None)

    def access(self, access, condition):
        index, size = (yield from self.operand(access.index)), 4 * access.words
        guard = f"@{(yield from self.operand(condition))} " if condition else ""
        if access.memory == "shared":
            space, address = "shared", "[%r9]"
            yield f"mad.lo.u32 %r9, {index}, {size}, %tile;"
        else:
            space, address = "global", "[%at]"
            yield f"mad.wide.u32 %at, {index}, {size}, %{access.memory};"
        kind = f"{space}.v{access.words}.u32" if access.words > 1 else f"{space}.u32"
        names = ["%me"] * access.words if access.writes else [f"%r{10 + at}" for at in range(access.words)]
        data = f"{{{', '.join(names)}}}" if access.words > 1 else names[0]
        yield (
            f"{guard}st.{kind} {address}, {data};"
            if access.writes
            else f"{guard}ld.{kind} {data}, {address};"
        )
        if space == "global" and not access.writes:
            yield " ".join(f"{guard}add.u32 %r20, %r20, {name};" for name in names)
