"""Spans against brute force: whatever the data, a value lies in its span."""

import random
from functools import partial

import numpy as np
import pytest

from unrace.checker.bounds.evaluation import span_of
from unrace.checker.bounds.formulas import GUARDED, recording, stated
from unrace.checker.bounds.spans import whole
from unrace.checker.rules.functions import comparison_function, integer_function
from unrace.checker.values import Pool, Sameness, Source, Unknown, Varying, with_formula
from unrace.ir.ops import Operation

THREADS, TRIALS = 32, 64
CONSTANTS = [0, 1, 2, 3, 4, 7, 8, 10, 31, 100, 255, 0x3FC, 0x7771, 2**31, 2**32 - 1, 2**32 - 4, 0xCCCCCCCD]
OPERATIONS = [
    *(
        Operation(name, (kind,))
        for name in ("add", "sub", "min", "max", "div", "rem", "shr")
        for kind in ("s32", "u32")
    ),
    *(Operation(name, ("b32",)) for name in ("and", "or", "xor", "shl")),
    *(Operation("mul", (kind,), (half,)) for kind in ("s32", "u32") for half in ("lo", "hi")),
    *(Operation(name, ("s32",), arity=1) for name in ("neg", "abs")),
    *(Operation(name, ("b32",), arity=1) for name in ("not", "popc", "clz")),
    *(Operation("cvt", ("s32", kind), arity=1) for kind in ("s8", "u8", "s16")),
    Operation("mad", ("s32",), ("lo",), arity=3),
    Operation("bfe", ("u32",), arity=3),
    Operation("prmt", ("b32",), arity=3),
]


class Expressions:
    """Each is a value of the checker's, with what it really is for some random data."""

    def __init__(self, seed):
        self.random, self.pool = random.Random(seed), Pool()
        data, threads = np.random.default_rng(seed), np.arange(THREADS, dtype=np.uint64)[None, :]
        self.made = [(self.pool.of(threads), threads), (self.pool.of(threads * 64), threads * 64)]
        for kind in ("u8", "s8", "u32"):
            span = whole(kind)
            real = data.choice(
                [span.low, span.high, *data.integers(span.low, span.high, 20), 5], (TRIALS, THREADS)
            )
            self.made.append(
                (stated(Source(kind).unknown(Sameness.NONE), span), real.astype(np.uint64) & 2**32 - 1)
            )

    def operand(self):
        constant = self.random.choice(CONSTANTS)
        return (constant, constant) if self.random.random() < 0.35 else self.random.choice(self.made[-7:])

    def apply(self, operation, function, *operands):
        values, reals = zip(*operands, strict=True)
        real = np.asarray(function(*reals), np.uint64) & 2**32 - 1
        return recording(operation, partial(self.pool.apply, function))(*values), real

    def comparison(self):
        relation = self.random.choice(["lt", "le", "gt", "ge", "eq"])
        operation = Operation("setp", (self.random.choice(["s32", "u32"]),), (relation,))
        return self.apply(
            operation, comparison_function(operation), self.random.choice(self.made), self.operand()
        )

    def grow(self):
        if self.random.random() < 0.15:
            (flag, holds), (a, one), (b, other) = self.comparison(), self.operand(), self.operand()
            self.made.append(
                (self.pool.choose(flag, a, b), np.where(holds, np.uint64(one), np.uint64(other)))
            )
            return
        operation = self.random.choice(OPERATIONS)
        operands = [self.operand() for _ in range(operation.arity)]
        if operation.name not in ("div", "rem") or np.all(operands[1][1]):
            self.made.append(self.apply(operation, integer_function(operation), *operands))


@pytest.mark.parametrize("batch", range(4))
def test_a_value_lies_in_its_span(batch):
    narrow = 0
    for seed in range(100 * batch, 100 * batch + 100):
        made = Expressions(seed)
        for _ in range(8):
            made.grow()
        flag, holds = made.comparison()
        for value, real in made.made:
            guarded = with_formula(Unknown(frozenset()), GUARDED, (value, flag))
            span = span_of(guarded, "u32", made.pool, np.arange(THREADS))
            offsets = span.offsets.array if isinstance(span.offsets, Varying) else span.offsets
            real, offsets, runs = np.broadcast_arrays(
                np.int64(real), np.int64(offsets), holds, np.ones((1, THREADS))
            )[:3]
            k, rest = np.divmod(real - span.origin - offsets, span.step or 2**40)
            fits = (span.low <= real) & (real <= span.high) & (rest == 0) & (k >= 0) & (k < span.choices)
            assert fits[runs != 0].all(), (seed, span)
            narrow += isinstance(value, Unknown) and span.choices < 2**16
    assert narrow > 200


def test_guards_inside_each_others_operands_are_evaluated_in_bounded_time():
    value = stated(Source("u8").unknown(Sameness.NONE), whole("u8"))
    for _ in range(40):
        other, flag, guarded = (Source("data").unknown(Sameness.NONE) for _ in range(3))
        other = with_formula(other, Operation("min", ("u32",)), (value, 200))
        flag = with_formula(flag, Operation("setp", ("u32",), ("le",)), (value, other))
        value = with_formula(guarded, GUARDED, (value, flag))
        if not value.formula:
            break
        span = span_of(value, "u32", Pool(), np.arange(THREADS))
        assert (span.low, span.high) == (0, 200)
