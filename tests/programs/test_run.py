import os
import sys
from pathlib import Path

import pytest

import unrace
from tests.programs.support import project, script, shared_cache  # noqa: F401

pytestmark = pytest.mark.usefixtures("project")
BOTH = """
for fence in (True, False, True):
    square[1,](a, out, fence)
"""


def run(body, **options):
    return unrace.run(script(body), **{"arch": "sm_90", "jobs": 1, **options})


def verdicts(report):
    return [(result.kernel, result.verdict) for result in report]


def test_distinct_launches_are_checked_once_saved_and_cached():
    progress = []
    first = run(BOTH, save="saved launches", jobs=2, progress=lambda *counts: progress.append(counts))
    assert verdicts(first) == [("square", "clean"), ("square", "hazard")]
    assert first.exit_code() == 1 and progress[-1] == (2, 2)
    not_executed, unlaunched, work = first.notes
    assert "checked but not executed" in not_executed
    assert unlaunched.startswith("1 kernel defined but never launched:\n  double (")
    assert work == "2 distinct launches: compiled 2, checked 2, reused 0 from the cache"
    saved = unrace.check(sorted(Path("saved launches").iterdir()))
    assert {result.config["FENCE"]: result.verdict for result in saved} == {True: "clean", False: "hazard"}

    second = run(BOTH)
    assert second.results == first.results
    assert second.notes[-1].endswith("compiled 0, checked 0, reused 2 from the cache")


@pytest.mark.usefixtures("shared_cache")
def test_settings_filters_variations_and_several_targets():
    Path("pyproject.toml").write_text('[tool.unrace]\narch = ["sm_80", "sm_103"]\nexclude = "copy*"\n')
    program = """
        import triton, triton.language as tl
        @triton.jit
        def copy_one(target):
            tl.store(target, 1)
        copy_one[1,](out)
        prune = {"early_config_prune": lambda configs, *args, **meta: configs[:1]}
        configs = [triton.Config({"BLOCK": block}, num_warps=2) for block in (64, 128)]
        triton.autotune(configs, [], prune)(double)[1,](a, out, 64)
    """
    report = run(program, arch=None, vary={"num_warps": [2, 4]}, prune=False)
    assert [(result.arch, result.config["BLOCK"], result.config["num_warps"]) for result in report] == [
        (arch, block, warps) for arch in ("sm_80", "sm_103") for block in (64, 128) for warps in (2, 4)
    ]
    assert report.verdict == "clean"


@pytest.mark.usefixtures("shared_cache")
def test_a_launch_is_made_from_what_an_earlier_one_computed():
    report = run("""
        import torch
        counts = torch.arange(64, device="cuda")
        doubled = torch.empty_like(counts)
        double[1,](counts, doubled, int(counts.max()))
        double[2,](doubled, counts, doubled.max().item() // 2)
    """, save="saved")  # fmt: skip
    assert [result.verdict for result in report] == ["clean", "clean"]
    second = max(map(unrace.load_launch, Path("saved").glob("*.json")), key=lambda launch: launch.grid)
    assert (second.args[0].data[8], second.args[2]) == (2, 62)


@pytest.mark.usefixtures("shared_cache")
def test_a_crash_keeps_the_results_so_far_and_those_of_subprocesses():
    script("square[1,](a, out, False)", "child.py")
    report = run("""
        import os, subprocess, sys
        square[1,](a, out, True)
        subprocess.run([sys.executable, "child.py"], check=True)
        os.kill(os.getpid(), 9)
    """)
    assert sorted(verdicts(report)) == [("square", "clean"), ("square", "hazard")]
    assert report.failures == ("the program was ended by signal 9 (Killed)",)
    assert report.exit_code() == 2


def test_a_dask_cluster_does_the_checking():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None, "processes": False}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        report = run(BOTH, executor=client.get_executor())
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) == 2
    assert verdicts(report) == [("square", "clean"), ("square", "hazard")]


def test_each_architecture_needs_a_launch():
    Path("idle.py").touch()
    report = unrace.run("idle.py", arch="sm_80,sm_90", jobs=1)
    assert [(result.arch, result.verdict) for result in report] == [
        ("sm_80", "incomplete"),
        ("sm_90", "incomplete"),
    ]


def test_a_parameter_that_nothing_has_cannot_be_varied():
    Path("idle.py").touch()
    report = unrace.run("idle.py", arch="sm_90", jobs=1, vary={"num_warp": [4]})
    assert report.failures[0].startswith("num_warp could not be varied")


def test_no_launch_is_no_pass_and_the_programs_own_sitecustomize_runs(project, monkeypatch, capfd):  # noqa: F811
    monkeypatch.setenv("PYTHONPATH", str(project), prepend=os.pathsep)
    Path("sitecustomize.py").write_text("MARK = 'own'")
    Path("idle.py").write_text(
        "import sys, sitecustomize\nprint(sitecustomize.MARK, 'triton' in sys.modules)"
    )
    report = unrace.run(sys.executable, ["idle.py"], arch="sm_90", jobs=1)
    assert capfd.readouterr().out == "own False\n"
    assert report.exit_code() == 3 and "launched no kernel" in report.notes[-1]


@pytest.mark.usefixtures("shared_cache")
def test_reading_what_was_not_executed_stops_the_program_unless_trusted():
    body = """
        import torch
        counts = torch.arange(64, device="cuda")
        double[1,](counts, counts, 64)  # in place
        if counts.max().item() < 1e9:
            square[1,](a, out, False)
    """
    stopped = run(body, execute_seconds=0)
    assert stopped.exit_code() == 3 and [result.verdict for result in stopped] == ["clean", "incomplete"]
    assert "main.py:9 reads the output of double, which was not executed" in stopped[1].gaps[0].reason
    assert run(body, execute_seconds=0, trust_reads=True).verdict == "hazard"
