"""`stress` on functions. With no GPU the host runs on CPU tensors, which leaves out only the streams."""

import itertools
import os
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import unrace
from tests.card.fake_gpu import FakeGpu
from unrace.pytest_plugin.stress_fixture import stress_fixture
from unrace.report.gpu_text import render_stress

torch = pytest.importorskip("torch")
from unrace.card.stressing import shipping, tensor_bits  # noqa: E402


@pytest.fixture
def stress(monkeypatch):
    FakeGpu().install(monkeypatch)
    return lambda *args, **options: unrace.stress(*args, **{"runs": 4, "conditions": ["default"], **options})


def varying(change):
    calls = itertools.count()

    def function(x, broken=True):
        y = x * 2
        if broken:
            change(y, next(calls))
        return y

    return function


def test_inputs_that_a_call_changes_are_restored_and_the_callers_are_untouched(stress):
    base, state = torch.zeros(8), torch.zeros(3)

    def function(whole, half):
        half += 1
        state.add_(1)
        return whole.sum() + state + torch.rand(3)

    outcome = stress(function, base, base[4:], conditions=None, reference=None)
    assert outcome.stable and [(cell.runs, cell.distinct) for cell in outcome.cells] == [(4, 1)] * 5
    assert not base.any() and not state.any()
    assert stress(
        lambda a, b: (b.add_(1), a.sum())[1], base, base[4:], reference=lambda a, b: torch.tensor(4.0)
    ).stable


def test_a_corrupt_tile_is_mapped_and_the_matrix_marks_its_configuration(stress):
    function = varying(lambda y, call: y[64:128, 128:192].add_(call))
    outcome = stress(
        function, torch.ones(128, 256, dtype=torch.bfloat16), vary={"broken": [False, True]}, tile=(64, 64)
    )
    assert [(cell.config, cell.distinct) for cell in outcome.cells] == [
        ({"broken": False}, 1),
        ({"broken": True}, 4),
    ]
    found = outcome.cells[1].difference
    assert (found.cause, found.share, found.max_abs, found.max_ulps) == ("corruption", 1 / 8, 1.0, 64)
    assert found.tile_map == ("....", "..#.")
    assert "  True    4/4      <- UNSTABLE\n" in render_stress(outcome) and outcome.exit_code() == 1


def test_a_sum_in_another_order_is_told_from_corruption(stress):
    calls = itertools.count()
    outcome = stress(
        lambda x: sum(x.roll(next(calls), 0)),
        torch.randn(64, 512, generator=torch.Generator().manual_seed(0)),
    )
    assert outcome.cells[0].difference.cause == "summation order"


def test_poison_shows_unwritten_elements_of_new_and_of_given_outputs(stress):
    def fill(x, out=None):
        out = torch.empty_like(x) if out is None else out
        out[:-1] = x[:-1]
        return out

    x = torch.ones(16)
    for outcome in (stress(fill, x), stress(fill, x, torch.zeros(16), outputs=[1])):
        assert (outcome.cells[0].difference.cause, outcome.cells[0].difference.differing) == ("unwritten", 1)
    assert stress(fill, x, torch.zeros(16)).stable


def test_a_steady_wrong_answer_fails_against_the_reference(stress):
    outcome = stress(lambda x: x + 1, torch.ones(4), reference=lambda x: x + 1.01)
    assert outcome.exit_code() == 1 and "Mismatched elements: 4 / 4" in outcome.cells[0].reference_mismatch
    assert stress(lambda x: x + 1, torch.ones(4), reference=lambda x: x + 1.01, atol=0.1).stable


def test_gradients_count_as_outputs_and_do_not_pile_up(stress):
    assert stress(lambda x: (x * x).sum().backward(), torch.ones(4, requires_grad=True)).stable


def test_a_configuration_that_raises_does_not_stop_the_others(stress):
    outcome = stress(lambda x, n: x[n], make_inputs=lambda n: torch.ones(2), vary={"n": [5, 0]})
    assert "IndexError" in outcome.cells[0].failure and outcome.cells[1].distinct == 1
    assert outcome.exit_code() == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to compare"),
        ({"runs": 1}, "from 2 to"),
        ({"timeout_s": 0}, "time limit"),
        ({"vary": {"n": 4}}, "for vary"),
        ({"conditions": ["hot"]}, "no condition 'hot'"),
        ({"outputs": [3]}, r"args\[3\]"),
        ({"num_warps": 4}, "no option 'num_warps'"),
    ],
)
def test_misuse_is_named(stress, options, message):
    with pytest.raises(unrace.InputError, match=message):
        stress(lambda x: None, torch.ones(1), **options)


def test_the_fixture_fails_the_test_with_the_report(stress):
    with pytest.raises(pytest.fail.Exception, match="looks like corruption"):
        stress_fixture()(varying(lambda y, call: y.add_(call)), torch.ones(4), runs=2)


def test_a_real_child_takes_a_closure_and_its_death_is_a_failure(monkeypatch):
    monkeypatch.setattr("unrace.card.presence.has_gpu", lambda: True)
    parent = os.getpid()

    def function(x, dies):
        assert os.getpid() != parent and varying
        return os._exit(7) if dies else x + time.time() * 0

    alive, dead = unrace.stress(
        function, torch.ones(2), vary={"dies": [0, 1, 0]}, runs=2, conditions="load"
    ).cells
    assert (alive.distinct, alive.failure) == (1, "") and "status 7" in dead.failure


def test_a_triton_kernel_from_a_test_module_reaches_the_child():
    triton = pytest.importorskip("triton")
    import triton.language as tl

    @triton.autotune([triton.Config({"N": 16}), triton.Config({"N": 32})], key=[])
    @triton.jit(do_not_specialize=["n"])
    def kernel(x, n, N: tl.constexpr):
        tl.store(x + tl.arange(0, N), n)

    copy = shipping.start_host(shipping.pack({"function": kernel}))._function
    assert copy.fn is not kernel.fn and copy.fn.src == kernel.fn.src and copy.fn.params[1].do_not_specialize


@given(st.binary(min_size=1, max_size=70), st.data())
def test_every_bit_reaches_the_hash(data, choices):
    tensor = torch.tensor(list(data), dtype=torch.uint8)
    flipped = tensor.clone()
    flipped[choices.draw(st.integers(0, len(data) - 1))] ^= 1 << choices.draw(st.integers(0, 7))
    assert tensor_bits.digest(flipped) != tensor_bits.digest(tensor)
    assert tensor_bits.digest(tensor[1:]) == tensor_bits.digest(tensor[1:].clone())


def test_the_hash_tells_signed_zeros_and_swapped_words_apart():
    tensors = [
        torch.tensor(each, dtype=torch.float64)
        for each in ([0.0, 1.0], [-0.0, 1.0], [1.0, 0.0], [-0.0, -1.0])
    ]
    assert len(set(map(tensor_bits.digest, tensors))) == 4
