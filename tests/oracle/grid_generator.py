"""From a seed to a program for a whole grid. It is correct, or has a fault in only a few words."""

from math import prod
from random import Random

from tests.oracle.grid_programs import Access, Barrier, If, Loop, Program

_GRIDS = ((1, 1), (5, 1), (24, 1), (7, 5), (4, 16), (61, 1))
_BLOCKS = ((32, 1), (64, 1), (48, 1), (8, 8), (16, 6))
_MOST_TRIPS = 12


def generate(seed):
    random = Random(seed)
    author = _Author(random, random.choice(_GRIDS), random.choice(_BLOCKS))
    body, faulty = (), []
    for _ in range(10):
        at = random.randint(0, len(body))
        longer = author.program((*body[:at], author.statement((), is_uniform=True), *body[at:]))
        if words := sum(longer.faults()):
            faulty.append((words, longer))
        else:
            body = longer.body
    is_faulty = faulty and random.random() < 0.5
    return min(faulty, key=lambda each: each[0])[1] if is_faulty else author.program(body)


def _sum(first, factor, second):
    return "add.u32", ("mul.lo.u32", first, factor), second


class _Author:
    def __init__(self, random, grid, block):
        self.random, self.grid, self.block = random, grid, block
        self.ctas, self.threads = prod(grid), prod(block)
        self.tile = self.permuted("%cta", self.ctas, ("%r2", "%r3"), grid)
        self.pitch = self.threads * self.pick(1, 2, _MOST_TRIPS)

    def program(self, body):
        return Program(self.grid, self.block, body)

    def pick(self, *choices):
        return self.random.choice(choices)

    def permuted(self, number, size, axes, shape):
        return self.pick(
            number,
            number,
            ("sub.u32", size - 1, number),
            ("xor.b32", number, self.pick(1, 7)),
            ("xor.b32", number, ("and.b32", ("shr.u32", number, 3), 3)),
            ("rem.u32", _sum(number, self.pick(1, 11), self.random.randrange(size)), size),
            _sum(axes[0], shape[1], axes[1]),
        )

    def condition(self, counters, *, is_uniform):
        subjects = [("%cta", self.ctas), ("%r2", self.grid[0]), ("%r3", self.grid[1])]
        if not is_uniform:
            everyone = _sum("%cta", self.threads, "%t"), self.ctas * self.threads
            subjects += [("%t", self.threads), ("%r0", self.block[0]), everyone, everyone]
        subject, size = self.pick(*subjects, *((each, 6) for each in counters))
        if self.random.random() < 0.3:
            size = self.pick(2, 3, 8)
            subject = "rem.u32", subject, size
        return self.pick("lt", "lt", "ge", "eq", "ne"), subject, self.random.randint(0, size)

    def index(self, memory, counters):
        index = self.permuted("%t", self.threads, ("%r0", "%r1"), self.block)
        if self.random.random() < 0.15:
            index = self.pick(
                ("shr.u32", index, 1), ("add.u32", index, 1), ("min.u32", index, self.threads - 2)
            )
        if counters and self.random.random() < 0.8:
            counter = self.pick(*counters)
            stage = self.pick(counter, ("and.b32", counter, 1), ("rem.u32", ("add.u32", counter, 2), 3))
            index = _sum(stage, self.threads, index)
        if memory != "shared":
            own = self.random.random() < 0.85
            index = _sum(self.tile if own else ("div.u32", "%cta", self.pick(1, 2)), self.pitch, index)
        if self.random.random() < 0.3:
            slip = "add.u32", index, self.pick(1, self.threads, self.pitch, 4095)
            slip = "selp", slip, index, ("eq", "%t", self.random.randrange(self.threads))
            index = "selp", slip, index, ("eq", "%cta", self.random.randrange(self.ctas))
        return index

    def trips(self, counters, *, is_uniform):
        varying = ["%cta", "%r2", *counters, *["%t"] * (not is_uniform)]
        some = "rem.u32", ("add.u32", self.pick(*varying), self.pick(0, 3)), self.pick(2, 5, _MOST_TRIPS)
        return self.pick(some, some, self.random.randint(1, 5), *["%cta"] * (not counters and is_uniform))

    def statement(self, counters, *, is_uniform, depth=0):
        """Where all the threads of a CTA run it, it `is_uniform`."""
        kinds = ["access"] * 4 + ["barrier"] * 2 * is_uniform
        kinds += ["if", "if", "loop", "loop"][: 4 if len(counters) < 2 else 2] * (depth < 3)
        kind, stays_uniform = self.pick(*kinds), is_uniform and self.random.random() < 0.6
        if kind == "barrier":
            return Barrier()
        if kind == "access":
            memory = self.pick("shared", "shared", "out", "out", "data")
            return Access(
                memory, self.pick(True, False), self.pick(1, 1, 1, 1, 2, 4), self.index(memory, counters)
            )

        def body(counters, *sizes):
            some = range(self.pick(*sizes))
            return tuple(self.statement(counters, is_uniform=stays_uniform, depth=depth + 1) for _ in some)

        if kind == "if":
            return If(
                self.condition(counters, is_uniform=stays_uniform),
                body(counters, 1, 2),
                body(counters, 0, 0, 1),
            )
        counter = ("%i", "%j")[len(counters)]
        return Loop(
            counter, self.trips(counters, is_uniform=stays_uniform), body((*counters, counter), 1, 2, 3, 4)
        )
