"""Values held in parts must compute what dense arrays do."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from unrace.checker.rules.functions import comparison_function, integer_function
from unrace.checker.rules.tiled_arithmetic import applied
from unrace.checker.values import Pool, where
from unrace.checker.varying import ZERO
from unrace.ir.ops import Operation

CLUSTERS, THREADS = 13, 32
PLAIN = ["add", "sub", "and", "or", "xor", "min", "max", "div", "rem", "shl", "shr"]
CONSTANTS = [
    0,
    1,
    2,
    3,
    5,
    7,
    31,
    32,
    55,
    64,
    96,
    100,
    256,
    400,
    2**31 - 40,
    2**32 - 1,
    2**32 - 32,
    2**32 - 100,
]


def dense(value, bits=32):
    array = value if isinstance(value, int) else value.array
    return np.broadcast_to(np.asarray(array, np.uint64) & (1 << bits) - 1, (CLUSTERS, THREADS))


def step(pool, operation, *operands, bits=32, operand_bits=64):
    operation = operation._replace(arity=len(operands))
    function = (comparison_function if operation.name == "setp" else integer_function)(operation)
    result = applied(pool, operation, function)(*operands)
    expected = function(*(dense(each, operand_bits).copy() for each in operands))
    assert (dense(result, bits) == expected & (1 << bits) - 1).all(), operation
    return result


@settings(max_examples=300)
@given(st.randoms(use_true_random=True), st.integers())
def test_any_sequence_of_operations_agrees_with_dense_arrays(random, _):
    pool = Pool()
    cluster, thread = pool.of(np.arange(CLUSTERS)[:, None]), pool.of(np.arange(THREADS)[None, :])
    index = step(pool, Operation("mad", ("s32",), ("lo",)), cluster, random.choice([32, 33, 64]), thread)
    values = [cluster, thread, index]
    for _ in range(14):
        a, b = random.choice(values[-3:]), random.choice([random.choice(values), random.choice(CONSTANTS)])
        kind, name = random.choice(["s32", "u32"]), random.choice([*PLAIN, "mul", "wide", "select", "cvt"])
        if name == "select":
            flag = step(pool, Operation("setp", (kind,), (random.choice(["lt", "eq", "ge", "ne"]),)), a, b)
            other = random.choice(values)
            values.append(pool.choose(flag, other, b))
            assert (dense(values[-1]) == where(dense(flag), dense(other), dense(b))).all()
        elif name == "wide":
            step(pool, Operation("mad", (kind,), ("wide",)), a, b, 1 << 50, bits=64)
        elif name == "cvt":
            wide = step(pool, Operation("cvt", (kind[0] + "64", kind)), a, bits=64)
            step(pool, Operation("shl", ("b64",)), wide, 3, bits=64)
        else:
            kind = "b32" if name in ("and", "or", "xor", "shl") else kind
            values.append(step(pool, Operation(name, (kind,), ("lo",) * (name == "mul")), a, b))


def test_a_tile_s_addresses_stay_one_row_for_the_whole_grid():
    pool = Pool()
    cluster, thread = pool.of(np.arange(CLUSTERS)[:, None]), pool.of(np.arange(THREADS)[None, :])
    first = step(pool, Operation("shl", ("b32",)), cluster, 7)
    row = step(pool, Operation("or", ("b32",)), step(pool, Operation("or", ("b32",)), first, thread), 64)
    wrapped = step(pool, Operation("rem", ("s32",)), row, 128 * CLUSTERS)
    address = step(pool, Operation("mad", ("s32",), ("wide",)), wrapped, 4096, 1 << 50, bits=64)

    assert address.kinds is ZERO and address.rows.array.shape == (1, THREADS)
