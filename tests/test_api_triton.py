import runpy
from concurrent.futures import ThreadPoolExecutor

import pytest
import triton
import triton.language as tl

import unrace
from tests.programs.case_sources import agrees, call_of, cases
from tests.programs.support import FOLDER, shared_cache  # noqa: F401
from tests.programs.tiles import double, tuned_square
from unrace import TensorSpec

pytestmark = pytest.mark.usefixtures("shared_cache")
TILES = TensorSpec((64, 64), "bfloat16"), TensorSpec((64, 64), "float32")


# benchmarks/triton_cases.py has them all; compiling them takes a minute.
@pytest.mark.parametrize("name", ["matmul-sm90", "shared-operand", "recurrence-sm103-bv32-w4-s2"])
def test_source_gets_the_verdict_of_its_ptx(name):
    case = cases()[name]
    if case["triton"] != triton.__version__:
        pytest.skip("the cases have no label for this Triton")
    kernel, grid, args, meta = call_of(case)
    (result,) = unrace.check(kernel, grid, *args, **meta)
    assert agrees(case, result)
    assert result.source.endswith("kernels.py")


def test_an_autotuned_kernel_prints_as_a_matrix():
    with ThreadPoolExecutor(1) as executor:
        report = unrace.check(tuned_square(False, True), 1, *TILES, arch="sm_90", executor=executor)
    assert [finding.code for finding in report[0].errors] == ["missing-proxy-fence"]
    assert "  FENCE  verdict\n  False  hazard\n  True   clean\n" in unrace.render(report)


def test_a_comment_in_the_kernel_suppresses(tmp_path):
    line = "tile.store(gl.load(a + offsets))"
    source = (
        (FOLDER / "tiles.py")
        .read_text()
        .replace(line, f"{line}  # unrace: ignore[missing-proxy-fence] known")
    )
    (path := tmp_path / "tiles é.py").write_text(source)
    (result,) = unrace.check(runpy.run_path(str(path))["square"], 1, *TILES, False)
    assert result.verdict == "clean" and len(result.suppressed) == 1


def test_several_targets_amd_included():
    source, target = TensorSpec(64, "float32"), TensorSpec(64, "float32")
    report = unrace.check(double, (1,), source, target, 64, arch=["sm_80", "gfx942"])
    assert [(result.arch, result.verdict) for result in report] == [("sm_80", "clean"), ("gfx942", "clean")]


@pytest.mark.parametrize(
    ("args", "options", "cause"),
    [
        ((double,), {}, "needs its grid"),
        ((print, 1), {}, "a Triton or Gluon kernel"),
        ((double, 1), {"arch": []}, "architectures is empty"),
        ((double, 1), {"global_memory": "yes"}, "auto, full or off"),
    ],
)
def test_bad_input(args, options, cause):
    with pytest.raises(unrace.InputError, match=cause):
        unrace.check(*args, **options)


@triton.jit
def product(a, b, out, n):
    rows, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    tile = rows[:, None] * 64 + rows[None, :]
    for step in range(n):
        total += tl.dot(tl.load(a + step * 4096 + tile), tl.load(b + step * 4096 + tile))
    tl.store(out + tile, total)


def test_an_ordinary_load_and_dot_do_not_warn():
    a, b, out = (unrace.TensorSpec((512, 64), dtype) for dtype in ("float16", "float16", "float32"))
    report = unrace.check(product, 1, a, b, out, 8, arch="sm_90")
    assert (report.status, report.exit_code(strict=True)) == ("clean", 0)
