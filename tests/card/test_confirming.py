"""`confirm` and `stress` on launches, against a stand-in GPU whose kernel fails when the test says so."""

import itertools
import json
import re

import pytest

import unrace
from tests.card.fake_gpu import FakeGpu, floats
from unrace import Buffer, Launch

EXCHANGE = """.version 8.0
.target sm_90
.address_size 64
.visible .entry exchange(.param .u64 out) .reqntid 128 {
  .shared .align 4 .b8 tile[512];
  .reg .b32 t, own, other, value; .reg .b64 address; .reg .pred low;
  mov.u32 t, %tid.x;
  mov.u32 own, tile;
  mad.lo.u32 other, t, -4, own;
  mad.lo.u32 own, t, 4, own;
  st.shared.u32 [own], t;
  // between
  ld.shared.u32 value, [other+508];
  ld.param.u64 address, [out];
  mad.wide.u32 address, t, 4, address;
  st.global.u32 [address], value;
  ret;
}
"""


def longest_sleep(ptx):
    return max(map(int, re.findall(r"nanosleep.u32 (\d+)", ptx)), default=0)


@pytest.fixture
def gpu(monkeypatch):
    """Its kernel is wrong in the second row if `gpu.fails(ptx, config)`."""

    def exchange(ptx, config, out):
        floats(out, 128)[:] = 1
        floats(out, 128)[64:] += gpu.fails(ptx, config)

    gpu = FakeGpu(exchange=exchange).install(monkeypatch)
    gpu.fails = lambda ptx, _: "bar.sync" not in ptx and longest_sleep(ptx) >= 4000
    return gpu


def launch(between="", **options):
    return Launch(EXCHANGE.replace("// between", between), args={0: Buffer(size_bytes=4096)}, **options)


@pytest.fixture
def saved(tmp_path):
    unrace.save_launch(launch(), tmp_path / "my launch.json")
    return tmp_path / "my launch.json"


def test_the_plan_that_fails_is_shrunk_and_leaves_the_repair_alone(gpu):
    (found,) = unrace.confirm(launch(), runs=5, views={0: "f32x64"}).confirmations
    assert (found.wrong, found.runs, found.plain_wrong, found.repaired_wrong) == (5, 5, 0, 0)
    (action,) = found.plan
    assert (action.verb, action.opcode, action.amount) == ("delay", "st.shared.u32", 4000)
    assert action.threads.warps.bit_count() == 1
    assert (found.difference.shape, found.difference.tile_map) == ((2, 64), ("." * 64, "#" * 64))


def test_a_race_that_always_goes_wrong_is_told_by_the_repaired_kernel(gpu):
    gpu.fails = lambda ptx, _: "bar.sync" not in ptx
    (found,) = unrace.confirm(launch(), runs=5).confirmations
    assert (found.wrong, found.plain_wrong, found.plan) == (5, 5, ())


def test_a_plan_that_upsets_the_repaired_kernel_too_proves_nothing(gpu, cli, saved):
    gpu.fails = lambda ptx, _: longest_sleep(ptx) > 0
    outcome = cli("confirm", saved, "-n", 2, "--save", saved.with_name("plans.json"))
    assert (
        outcome.code == 1
        and "not reproduced on Fake H100" in outcome.stdout
        and "hazard: 0 of 1" in outcome.stdout
    )
    assert not saved.with_name("plans.json").exists()


def test_a_launch_that_dies_under_a_plan_is_reproduced(gpu):
    def dies(ptx, _):
        gpu.is_dead = "bar.sync" not in ptx and longest_sleep(ptx) > 0
        return False

    gpu.fails = dies
    (found,) = unrace.confirm(launch(), runs=3).confirmations
    assert (found.reproduced, found.fault, found.repaired_wrong) == (True, "unspecified launch failure", 0)


def test_a_saved_plan_replays_and_a_damaged_one_is_named(gpu, cli, saved):
    plans = saved.with_name("plans.json")
    first = cli("confirm", saved, "-n", 4, "--save", plans)
    assert (
        "reproduced, 4 of 4 on Fake H100; plain repeats: 0\n  plan: sleep 4 us before st.shared"
        in first.stdout
    )
    assert cli("confirm", plans, "--replay", "-n", 4).stdout == first.stdout
    table = json.loads(cli("confirm", plans, "--replay", "-n", 4, "--format", "json").stdout)
    assert (
        table["schema"],
        table["confirmations"][0]["wrong"],
        table["report"]["results"][0]["verdict"],
    ) == (1, 4, "hazard")
    text = plans.read_text()
    for old, new, message in [
        ('"amount": 4000', '"amount": 4000000', "at most 1000000"),
        ('"delay"', '"skip"', "one of delay"),
        ('"opcode": "st.shared.u32"', '"opcode": "bar.sync"', "which has none"),
        ('"schema": 1', '"schema": 2', "schema 2"),
    ]:
        plans.write_text(text.replace(old, new, 1))
        outcome = cli("confirm", plans, "--replay")
        assert outcome.code == 2 and message in outcome.stderr
    assert "is an input" in cli("confirm", saved, "--save", saved).stderr


def test_a_clean_launch_is_not_run(gpu):
    outcome = unrace.confirm(launch("bar.sync 0;"))
    assert (outcome.report.exit_code(), outcome.confirmations, gpu.launched) == (0, (), [])


@pytest.mark.parametrize("command", ["confirm", "stress"])
def test_a_launch_that_could_block_is_refused(gpu, cli, tmp_path, command):
    hanging = launch("setp.lt.u32 low, t, 64; @low bar.sync 1, 128; @!low bar.sync 2, 128;")
    unrace.save_launch(hanging, tmp_path / "hang.json")
    outcome = cli(command, tmp_path / "hang.json")
    assert outcome.code == 2 and "could block the GPU for ever: hang" in outcome.stdout + outcome.stderr
    assert gpu.launched == []


@pytest.mark.parametrize("arguments", [("confirm",), ("stress",)])
def test_with_no_gpu_the_commands_say_so(cli, saved, monkeypatch, arguments):
    monkeypatch.setattr(FakeGpu, "_cuInit", FakeGpu.refuse, raising=False)
    FakeGpu().install(monkeypatch)
    outcome = cli(*arguments, saved)
    assert outcome.code == 2 and f"`unrace {arguments[0]}` needs a GPU" in outcome.stderr


def test_stress_finds_the_condition_and_the_grid_that_fail(gpu, cli, saved):
    calls = itertools.count(1)
    gpu.fails = lambda _, config: bool(config.stream) and config.grid[0] > 132 and next(calls)
    outcome = cli(
        "stress", saved, "--grid", 300, "--waves", "-n", 3, "--condition", "default", "--condition", "load"
    )
    rows = [line.split()[1:] for line in outcome.stdout.splitlines() if line.startswith("  exchange")]
    assert outcome.code == 1
    assert [row[:3] for row in rows] == [
        [str(ctas), "1/3", "1/3" if ctas <= 132 else "3/3"] for ctas in (1, 66, 132, 133, 264, 300)
    ]
    assert {"compete", "scrub"} < {name for name, *_ in gpu.launched}


def test_stress_restores_what_the_kernel_changed(gpu):
    gpu.kernels["exchange"] = lambda _ptx, _config, out: floats(out, 4).__imul__(2)
    outcome = unrace.stress(launch("bar.sync 0;", dependent_launch=True), runs=3)
    assert outcome.stable and [cell.condition for cell in outcome.cells][-1] == "dependent"
    assert gpu.launched.count(("exchange", None, 1)) == 2


def test_ptx_for_another_card_is_refused(gpu):
    blackwell = Launch(EXCHANGE.replace("sm_90", "sm_100a"))
    assert "for sm_100a, and this GPU is sm_90" in unrace.stress(blackwell).cells[0].failure


def test_a_rewrite_that_makes_a_latent_register_hazard_real_is_not_run(gpu, monkeypatch):
    def judge_registers(module, kernel):
        is_rewritten = "rewritten" in module.text
        return unrace.Result(kernel, findings=(unrace.Finding.of("accumulator-in-flight"),) * is_rewritten)

    monkeypatch.setattr("unrace.card.replay.safety.source_hazards", lambda *_: ["latent"])
    monkeypatch.setattr("unrace.card.replay.safety.judge_registers", judge_registers)
    for module in ("stressing.launches", "forcing.confirming"):
        monkeypatch.setattr(
            f"unrace.card.{module}.rewrite", lambda listing, *_: listing.text + "// rewritten"
        )
    gpu.fails = lambda ptx, _: pytest.fail("it ran") if "rewritten" in ptx else False
    assert unrace.stress(launch("bar.sync 0;"), runs=2).stable
    assert "into accumulator-in-flight" in unrace.stress(launch()).cells[0].failure
    assert "into accumulator-in-flight" in unrace.confirm(launch()).report.failures[0]
