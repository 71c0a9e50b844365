"""`run`, the guard and the plugin on a Hopper GPU. None of these kernels can hang."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import unrace
from tests.programs.support import project, script, shared_cache  # noqa: F401

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("project", "shared_cache")]
TILES = """
import torch, tiles
a, out = torch.ones(64, 64, device="cuda", dtype=torch.bfloat16), torch.zeros(64, 64, device="cuda")
"""


@pytest.fixture(autouse=True)
def _hopper():
    if pytest.importorskip("torch").cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")


def test_launches_are_captured_and_halted_at_a_hazard():
    body = "square[1,](a, out, True)\nassert out[0, 0] == 64\nsquare[1,](a, out, False)\nopen('after', 'w')"
    report = unrace.run(script(TILES + body), halt=True, ptx_only=True, save="saved", jobs=1)
    squares = [result for result in report if result.kernel == "square"]
    assert [(result.config["FENCE"], result.verdict) for result in squares] == [
        (True, "clean"),
        (False, "hazard"),
    ]
    assert report.exit_code() == 1 and not Path("after").exists()
    assert unrace.check(list(Path("saved").glob("square*"))).verdict == "hazard"


def test_the_guard_and_the_plugin():
    body = """
import unrace
def test_guarded():
    kernel = unrace.guard(tiles.tuned_square(False, True))
    kernel[1,](a, out)
    assert kernel.best_config.kwargs == {"FENCE": True} and out[0, 0] == 64
def test_unguarded():
    square[1,](a, out, False)
def test_again():
    square[1,](a, out, False)
"""
    command = [sys.executable, "-m", "pytest", "-p", "_unrace_pytest", "--unrace", script(TILES + body)]
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    printed = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    assert "2 failed, 1 passed" in printed and "FAILED main.py::test_guarded" not in printed, printed


def test_a_named_architecture_leaves_the_gpu_alone():
    body = """
assert torch.cuda.get_device_capability() == (10, 3)
model = torch.nn.Linear(4096, 4096).cuda()
model(torch.randn(1 << 24, 4096, device="cuda")).sum().backward()
torch.optim.AdamW(model.parameters()).step()
double[1,](a, out, 64)
"""
    report = unrace.run(script(TILES + body), arch="sm_103", jobs=1)
    assert [(result.arch, result.verdict) for result in report] == [
        ("sm_103", "clean")
    ] and not report.failures
