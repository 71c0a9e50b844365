"""What every test shares: no GPU needed, repeatable randomness, and caches that are not the user's."""

import ctypes
import os
import shutil
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail each skipped test that needs no GPU")


def pytest_configure(config):
    # xdist workers inherit the variable and so share compiled kernels. Set it to keep them between runs.
    if "UNRACE_TEST_CACHE" not in os.environ:
        folder = os.environ["UNRACE_TEST_CACHE"] = tempfile.mkdtemp(prefix="unrace-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["TRITON_CACHE_DIR"] = os.path.join(os.environ["UNRACE_TEST_CACHE"], "triton")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(os.environ["UNRACE_TEST_CACHE"], "inductor")


@cache
def _has_gpu():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("cuda_torch") and not pytest.importorskip("torch").backends.cuda.is_built():
        pytest.skip("needs a CUDA build of torch")
    for marker, program in (("nvcc", "nvcc"), ("browser", "chromium")):
        if item.get_closest_marker(marker) and not shutil.which(program):
            pytest.skip(f"needs {program} on PATH")


def _refuse_skip(report, node):
    """A missing tool or package must not shrink the suite unseen."""
    is_excused = any(map(node.get_closest_marker, ("gpu", "cuda_torch"))) or hasattr(report, "wasxfail")
    if report.skipped and node.config.getoption("no_skips") and not is_excused:
        report.outcome, report.longrepr = "failed", f"{report.longrepr[-1]} (and --no-skips is given)"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _refuse_skip((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _refuse_skip((yield), collector)


@pytest.fixture(autouse=True)
def _own_result_cache(tmp_path_factory, monkeypatch, request):
    monkeypatch.setenv(
        "UNRACE_CACHE_DIR", str(tmp_path_factory.getbasetemp() / f"results-{id(request.node)}")
    )


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parent.parent


@dataclass
class Outcome:
    code: int
    stdout: str
    stderr: str


@pytest.fixture
def cli(capsys):
    """Run the `unrace` command in this process: `cli("check", path).code`."""
    from unrace.cli import main

    def run(*arguments):
        with pytest.raises(SystemExit) as exited:
            main([str(argument) for argument in arguments])
        return Outcome(exited.value.code or 0, *capsys.readouterr())

    return run
