"""What only a GPU can show. Every wait in these kernels ends by itself."""

import time

import pytest

import unrace
from unrace import Buffer, Launch
from unrace.card.forcing.rewriting import rewrite
from unrace.card.replay.repeater import LaunchFault, Trial
from unrace.card.replay.session import Session
from unrace.pytest_plugin.stress_fixture import stress_fixture
from unrace.repair.listing import Listing

pytestmark = pytest.mark.gpu

HEADER = ".version 8.0\n.target sm_90\n.address_size 64\n"
SLOW_WAIT = """.visible .entry slow_wait(.param .u64 flag) {
  .reg .b64 address; .reg .b32 seen, tries; .reg .pred again;
  ld.param.u64 address, [flag];
  mov.u32 tries, 0;
retry:
  nanosleep.u32 100000;
  ld.volatile.global.u32 seen, [address];
  add.u32 tries, tries, 1;
  setp.ne.u32 again, seen, 1;
  setp.lt.and.u32 again, tries, 5000, again;
  @again bra retry;
  ret;
}"""
COPY = """.visible .entry copy(.param .u64 from, .param .u64 to) {
  .reg .b64 a, b; .reg .b32 word;
  ld.param.u64 a, [from]; ld.param.u64 b, [to];
  EARLY
  ld.volatile.global.u32 word, [a];
  griddepcontrol.wait;
  st.global.u32 [b], word;
  ret;
}"""


def shared_operand(root, release="3.6.0"):
    return [root / f"tests/cases/ptx/shared-operand-triton{release}.ptx", "--smem", 24576, "--arg", "3=8"]


def test_a_wait_that_outlasts_its_bound_traps_and_the_session_goes_on():
    launch = Launch(HEADER + SLOW_WAIT, "slow_wait", block=(32, 1, 1), args={0: Buffer(data=bytes(8))})
    listing = Listing(launch.ptx)
    with Session(launch, time.monotonic() + 60, {}) as session:
        with pytest.raises(LaunchFault):
            session.run(Trial(rewrite(listing, wait_limit_s=0.02)), 1)
        assert len(session.run(Trial(rewrite(listing)), 1)) == 1


@pytest.mark.parametrize(("early", "distinct"), [("griddepcontrol.wait;", 1), ("", 2)])
def test_the_dependent_condition_shows_a_read_before_the_grid_wait(early, distinct):
    args = {0: Buffer(size_bytes=64), 1: Buffer(size_bytes=64)}
    launch = Launch(HEADER + COPY.replace("EARLY", early), block=(32, 1, 1), args=args, dependent_launch=True)
    cells = unrace.stress(launch, runs=20).cells
    assert [cell.distinct for cell in cells] == [1, 1, 1, 1, distinct], cells


def test_a_launch_is_stressed_over_conditions_and_grids(cli, root):
    racy = cli("stress", *shared_operand(root), "--grid", 528, "--waves", "-n", 20, "--view", "2=f32x64")
    print(racy.stdout)
    assert racy.code == 1 and "looks like corruption" in racy.stdout, racy
    assert cli("stress", *shared_operand(root, "3.9.0"), "--grid", 528, "-n", 20).code == 0


def test_a_saved_plan_fails_again(cli, root, tmp_path):
    found = cli("confirm", *shared_operand(root), "-n", 50, "--save", tmp_path / "plan.json")
    again = cli("confirm", "--replay", tmp_path / "plan.json", "-n", 50)
    print(found.stdout, again.stdout)
    assert (found.code, again.code) == (1, 1)
    assert "  reproduced, " in again.stdout and "plan: issue wgmma" in again.stdout


def gluon_inputs(ctas, steps=8):
    import torch

    a, b = (torch.randn(shape, device="cuda").bfloat16() for shape in ((128, 64), (steps + 1, 64, 64)))
    return a, b, torch.empty(ctas, 128, 64, device="cuda")


def gluon_call(a, b, out, ctas):
    from tests.cases.kernels import shared_operand

    shared_operand[(ctas,)](a, b, out, len(b) - 1, num_warps=8)


def gluon_reference(a, b, out):
    return (a.float() @ b[:-1].float().sum(0)).expand_as(out)


@pytest.fixture
def racy_triton():
    if pytest.importorskip("triton").__version__.startswith("3.9"):
        pytest.skip("this release has the barrier")


def test_a_function_is_stressed_around_one_wave(racy_triton):
    from unrace.report.gpu_text import render_stress

    options = {"outputs": [2], "reference": gluon_reference, "atol": 0.01, "runs": 10}
    outcome = unrace.stress(gluon_call, make_inputs=gluon_inputs, waves="ctas", **options)
    print(render_stress(outcome))
    assert outcome.exit_code() == 1 and not outcome.cells[0].is_faulty
    assert any(cell.difference and cell.difference.cause == "corruption" for cell in outcome.cells)


def test_atomics_look_like_summation_order_and_a_matmul_is_stable():
    import torch

    x, rows = torch.randn(1 << 14, 64, device="cuda"), torch.randint(512, (1 << 14,), device="cuda")

    def function(x, atomic):
        return x.new_zeros(512, 64).index_add_(0, rows, x) if atomic else x.T @ x

    cells = unrace.stress(function, x, vary={"atomic": [False, True]}, runs=10).cells
    assert {cell.distinct for cell in cells[:5]} == {1}, cells
    assert cells[5].difference.cause == "summation order", cells[5]


def test_the_switch_repairs_a_kernel_that_is_already_loaded(racy_triton):
    import torch

    inputs = gluon_inputs(528, 32)

    def wrong_launches():
        results = ((gluon_call(*inputs, 528), inputs[2].clone())[1] for _ in range(100))
        return sum(not torch.allclose(each, gluon_reference(*inputs), atol=0.01, rtol=0) for each in results)

    before = wrong_launches()
    with unrace.fix_triton() as switch:
        during = wrong_launches()
    print(before, during, switch.changes)
    assert (before > 0, during, wrong_launches() > 0) == (True, 0, True)


def test_a_programs_first_unstable_launch_is_named(cli, root, tmp_path, racy_triton):
    (tmp_path / "program.py").write_text(
        "from tests.card.test_on_hardware import *\n"
        "inputs = gluon_inputs(528, 32)\n"
        "gluon_call(*inputs, 528)\n"
        "print(inputs[2].softmax(-1).sum().item())\n"
    )
    outcome = cli("stress", tmp_path / "program.py", "-n", 2)
    print(outcome.stdout)
    assert outcome.code == 1 and "shared_operand on a grid of 528x1x1, in parameter 2" in outcome.stdout, (
        outcome
    )


def test_the_fixture_takes_a_compiled_function_and_a_kernel_of_this_module():
    import torch
    import triton
    import triton.language as tl

    @triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=[])
    @triton.jit
    def add_one(x, BLOCK: tl.constexpr):
        places = x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(places, tl.load(places) + 1)

    def function(x):
        add_one[lambda meta: (x.numel() // meta["BLOCK"],)](x)
        return torch.compile(lambda y: y.sin().sum(-1))(x)

    outcome = stress_fixture()(function, torch.ones(64, 256, device="cuda"), runs=4)
    assert [cell.distinct for cell in outcome.cells] == [1] * 5


def test_the_switch_works_under_an_autotuner_and_in_a_cuda_graph(racy_triton):
    import torch
    import triton

    from tests.cases.kernels import shared_operand

    a, b, out = gluon_inputs(528, 32)
    tuned = triton.autotune([triton.Config({}, num_warps=8, maxnreg=each) for each in (96, 128)], key=[])(
        shared_operand
    )
    graph = torch.cuda.CUDAGraph()
    with unrace.fix_triton():
        tuned[(528,)](a, b, out, 32)
        with torch.cuda.graph(graph):
            tuned[(527,)](a, b, out, 32)
    out[:-1].zero_()
    graph.replay()
    torch.testing.assert_close(out, gluon_reference(a, b, out), atol=0.01, rtol=0)


def test_a_launch_recorded_in_a_graph_is_captured_and_the_graph_still_runs(root, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(root), prepend=":")
    (tmp_path / "program.py").write_text(
        "import torch\n"
        "from tests.card.test_on_hardware import gluon_call, gluon_inputs\n"
        "inputs, graph = gluon_inputs(2), torch.cuda.CUDAGraph()\n"
        "gluon_call(*inputs, 1)\n"
        "with torch.cuda.graph(graph):\n"
        "    gluon_call(*inputs, 2)\n"
        "graph.replay()\n"
        "torch.cuda.synchronize()\n"
    )
    report = unrace.run(tmp_path / "program.py", kernels=["shared_operand"])
    assert not report.failures and sorted(each.coverage.ctas_total for each in report) == [1, 2]
