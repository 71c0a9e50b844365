"""The kernels among their neighbours: Triton's interpreter, torch.compile, `unrace run` and plain imports."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from benchmarks.kernels.problems import FP8, blockscale, k_grouped, matmul, prenorm, recurrence  # noqa: E402
from unrace import kernels  # noqa: E402
from unrace.kernels.hopper import launching  # noqa: E402


def python(*arguments, root, **variables):
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join([str(root), *sys.path])}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_unrace_or_the_hook_loads_no_kernel(root):
    script = "import sys, unrace; print('unrace.kernels' in sys.modules)\n"
    script += "import unrace.kernels.hook; print('torch' in sys.modules)"
    assert python("-c", script, root=root).split() == ["False", "False"]


def test_the_portable_kernels_match_their_references_in_the_interpreter(root):
    pytest.importorskip("triton")
    shares = json.loads(python(Path(__file__).with_name("interpreted.py"), root=root, TRITON_INTERPRET="1"))
    assert shares and all(share <= 1 for each in shares.values() for share in each), shares


def test_every_operation_is_traced_whole_and_launches_the_same(monkeypatch):
    monkeypatch.setattr(launching, "ptx_of", lambda _: "")
    cases = [
        matmul(9, 8, 16, device="cpu"),
        blockscale(4, 16, 256, device="cpu"),
        k_grouped(8, 16, [3, 5], c="d", device="cpu"),
        k_grouped(8, 16, [128, 256], FP8, device="cpu"),
        prenorm(4, 24, 128, 2, device="cpu"),
        recurrence(1, [3, 70], 2, device="cpu"),
    ]

    def call_all(calls):
        return [function(*arguments) for function, arguments in calls]

    def observe(function):
        with kernels.record() as launches:
            results = function([(case.function, case.arguments) for case in cases])
        shapes = [[(tensor.shape, tensor.dtype) for tensor in each] for each in results]
        return shapes, sorted((launch.kernel, launch.grid) for launch in launches)

    assert observe(torch.compile(call_all, backend="aot_eager", fullgraph=True)) == observe(call_all)


@pytest.mark.nvcc
def test_unrace_run_checks_both_paths_of_an_unchanged_script(root, tmp_path):
    pytest.importorskip("triton")
    script = tmp_path / "script.py"
    script.write_text(
        "import torch\n"
        "from unrace.kernels import matmul, tf32_hc_prenorm_gemm\n"
        "x = torch.randn(16, 200, dtype=torch.bfloat16, device='cuda')\n"
        "y = matmul(x, x.new_ones(200, 200))\n"
        "weights = torch.randn(24, 200, device='cuda')\n"
        "tf32_hc_prenorm_gemm(y, weights, weights.new_empty(16, 24), weights.new_empty(16))\n"
    )
    report = tmp_path / "report.json"
    python(
        "-m", "unrace", "run", "--arch", "sm_90", "--format", "json", "--output", report, script, root=root
    )
    verdicts = {each["kernel"]: each["verdict"] for each in json.loads(report.read_text())["results"]}
    assert verdicts == {"swapped_gemm": "clean", "portable_prenorm_gemm": "clean"}
