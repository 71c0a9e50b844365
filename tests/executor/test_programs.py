import numpy as np
import pytest

from tests.executor.running import run_program
from unrace.executor import Trapped

pytestmark = pytest.mark.nvcc
RANDOM = np.random.default_rng(0)


def test_cub_sorts_and_scans_each_block():
    keys = RANDOM.integers(-1000, 1000, (3, 512), np.int32)
    ordered, sums = run_program("sort_and_scan", keys, 0 * keys, ctas=3)
    assert (ordered == np.sort(keys)).all()
    assert (sums == np.sort(keys).cumsum(axis=1)).all()


def test_threads_loop_and_leave_on_their_own():
    def steps(start):
        n, count = start, 0
        while n not in (1, 9232):
            n, count = 3 * n + 1 if n % 2 else n // 2, count + 1
        return count if n == 1 else start

    (found,) = run_program("collatz", np.arange(1, 211, dtype=np.uint32), ctas=3, threads=70)
    assert found.tolist() == [steps(n) for n in range(1, 211)]


def test_one_generic_pointer_reaches_each_space_and_variables_outlive_a_launch():
    data, thread, variables = RANDOM.integers(0, 100, 136, np.int32), np.arange(128), {}
    at = data[:128] % 8
    expected = (
        np.choose(thread % 3, [(at - thread) % 8, 10 * at, data[128 + at]])
        * np.array([3, -5, 7, -11])[at % 4]
    )
    for earlier in range(2):
        assert (
            run_program("every_memory", data, variables=variables)[0][:128] == expected + 1000 * earlier
        ).all()


def test_calls_can_be_indirect_and_recursive():
    def leaves(depth):
        return sum(leaves(depth - 1 - side) if depth > side + 1 else 1 for side in (0, 1))

    (found,) = run_program("through_pointers", np.arange(64, dtype=np.int32) % 7, threads=64)
    assert found.tolist() == [2 * (n % 7) if n % 2 else leaves(n % 7) for n in range(64)]


def test_printf_formats_as_c_does():
    lines = []
    run_program("report", np.full(128, 1.5, np.float32), output=lines.append)
    assert lines == ["lane 00:   1.50 10000000000 a%\n", "lane -1:   1.50 10000000000 a%\n"]


def test_a_failed_assertion_names_its_text_line_and_thread():
    with pytest.raises(
        Trapped, match=r"`values\[threadIdx.x\] >= 0` at .*cu:\d+ fails in thread \(71, 0, 0\)"
    ):
        run_program("report", 70 - np.arange(128, dtype=np.float32), output=len)


def test_a_grid_barrier_holds_across_waves():
    data = np.arange(132 * 256, dtype=np.int32)
    _, out = run_program("rotate_after_grid_barrier", data, 0 * data, ctas=132, threads=256)
    assert (out == np.roll(2 * data, -20000)).all()


def test_a_lock_lets_one_thread_in_at_a_time():
    lock, total = run_program("add_under_lock", *np.zeros((2, 1), np.int32), ctas=4)
    assert (lock[0], total[0]) == (0, sum(range(0, 512, 16)))


def test_atomics_that_meet_each_see_a_different_value():
    values, zeros = RANDOM.integers(0, 5, 512, np.int32), np.zeros(5, np.int32)
    _, tickets, counts, sums = run_program(
        "histogram", values, 0 * values, zeros, zeros.view(np.float32), ctas=4
    )
    assert (counts == np.bincount(values)).all() and (sums == counts / 2).all()
    assert all(sorted(tickets[values == each]) == list(range(counts[each])) for each in range(5))


def test_the_double_precision_library_is_accurate():
    x = RANDOM.uniform(-9, 9, 128)
    expected = np.exp(x) * np.sin(1e6 * x) + np.round(x) / np.cbrt(x)
    assert run_program("double_functions", x)[0] == pytest.approx(expected, rel=1e-13)


def test_wmma_multiplies_in_each_shape_and_order():
    a, b = RANDOM.integers(-4, 5, (2, 32, 32)).astype(np.float16)
    expected = np.ones((3, 32, 32), np.float32)
    *_, c = run_program("warp_products", a, b, expected, threads=96)
    expected[0, :16, :16] += a[:16, :16] @ b[:16, :16]
    expected[1].T[:, :8] += a.T[:, :16] @ b.T[:16, :8]
    expected[2, :8] += a[:8, :16] @ b[:16]
    assert (c == expected).all()


def test_alloca_gives_each_thread_its_own_bytes_until_its_function_returns():
    (found,) = run_program("on_the_stack", np.arange(32, dtype=np.int32) % 6, threads=32)
    assert found.tolist() == [sum(k * k for k in [*range(n % 6), *range(n % 6 // 2)]) for n in range(32)]
