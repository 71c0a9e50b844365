"""Whole programs under `unrace run`. The CuTe DSL is tested only where installed."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

import unrace

HERE = Path(__file__).parent


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}")


@pytest.fixture
def run(cli, tmp_path):
    def run(program, *arguments):
        report, saved = tmp_path / "report.json", tmp_path / "saved"
        options = ["--arch", "sm_90", "--format", "json", "--output", report, "--save", saved]
        outcome = cli("run", *options, HERE / program, *arguments)
        assert outcome.code != 2, outcome  # as it is if the program's own comparison fails
        launches = [unrace.load_launch(path) for path in sorted(saved.glob("*.json"))]
        return json.loads(report.read_text())["results"], launches

    return run


@needs("cutlass")
@pytest.mark.parametrize("convention", ["direct", "ffi"])
def test_a_cute_launch_has_the_grid_and_the_map_that_its_host_code_made(run, convention):
    (result,), (launch,) = run("cute_reverse.py", convention)

    tiles = launch.args[0]
    assert (result["verdict"], launch.grid, launch.block) == ("clean", (6, 1, 1), (64, 1, 1))
    assert (tiles.element_bits, tiles.box, tiles.shape, tiles.strides_bytes) == (
        32,
        (16, 64),
        (48, 384),
        (192,),
    )


@needs("cutlass")
def test_a_race_in_a_cute_kernel_is_reported_at_its_python_line(run):
    (result,), _ = run("cute_reverse.py", "racy")

    (finding,) = result["findings"]
    read = finding["accesses"][1]
    assert finding["code"] == "unfinished-write"
    assert "tile[63 - thread, 0]" in Path(read["file"]).read_text().splitlines()[read["line"] - 1]


@needs("torch")
def test_inductor_kernels_are_checked_both_ways_and_a_graph_break_is_not_passed_over(run):
    results, launches = run("compiled_layer.py")

    (unchecked,) = (result for result in results if result["verdict"] != "clean")
    assert unchecked["verdict"] == "incomplete" and "broken_up ran eagerly" in json.dumps(unchecked)
    assert "left_alone" not in json.dumps(unchecked)
    assert {"backward" in launch.kernel for launch in launches} == {False, True}
