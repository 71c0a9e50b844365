import os
import subprocess
import sys
from dataclasses import replace

import pytest
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.runtime.driver import DriverConfig
from triton.runtime.jit import JITFunction

import unrace
from tests.programs.support import shared_cache  # noqa: F401
from tests.programs.tiles import square, tuned_square
from unrace import TensorSpec
from unrace.engine.result_cache import Checker
from unrace.model.cards import card_for
from unrace.plumbing.patching import Patches
from unrace.programs.guard import Guard
from unrace.sources.triton.driver import AbsentDriver

pytestmark = pytest.mark.usefixtures("shared_cache")
TILES = TensorSpec((64, 64), "bfloat16"), TensorSpec((64, 64), "float32")


@pytest.fixture
def started(monkeypatch):
    """FENCE in each launch that reaches a mock GPU. All take as long, so the first one wins."""
    launches, driver = [], AbsentDriver(card_for("sm_90"))
    monkeypatch.setattr(DriverConfig, "active", property(lambda _: driver))
    monkeypatch.setattr(JITFunction, "run", lambda kernel, *args, **meta: launches.append(meta["FENCE"]))
    return launches


def test_a_hazardous_configuration_is_never_started(started, caplog):
    tuned_square(False, True)[1,](*TILES)
    assert started[-1] is False
    started.clear()
    with Guard().install(Patches()):
        tuned_square(False, True)[1,](*TILES)
    assert set(started) == {True}
    (message,) = caplog.messages
    assert (
        "dropped square[FENCE=False" in message
        and "[missing-proxy-fence]" in message
        and "tiles.py:" in message
    )


@pytest.mark.parametrize("fences", [(False,), (False, 0)])
def test_it_raises_if_none_is_left(started, fences):
    with pytest.raises(unrace.UnraceError, match="no configuration of square is free of hazards"):
        unrace.guard(tuned_square(*fences))[1,](*TILES)
    assert not started


def test_a_winner_from_before_the_guard_is_checked(started):
    kernel = tuned_square(False, True)
    kernel[1,](*TILES)
    started.clear()
    unrace.guard(triton.heuristics({})(kernel))[1,](*TILES)
    assert set(started) == {True}


@gluon.jit
def square_if_long(a, out, n, FENCE: gl.constexpr):
    if n > 100:
        square(a, out, FENCE)


def test_a_winner_is_checked_again_for_a_call_of_another_size(started):
    configs = [triton.Config({"FENCE": fence}) for fence in (False, True)]
    kernel = unrace.guard(triton.autotune(configs, key=[])(square_if_long))
    kernel[1,](*TILES, 16)
    assert started[-1] is False
    started.clear()
    kernel[1,](*TILES, 1024)
    assert set(started) == {True}


@pytest.mark.parametrize(("fences", "timed"), [((2, True), {True}), ((2, False), {2})])
def test_an_undecided_configuration_is_kept_only_if_none_is_clean(started, monkeypatch, fences, timed):
    def check(checker, launch, real=Checker.check):
        result = real(checker, launch)
        return replace(result, gaps=(unrace.Gap("undecided"),)) if launch.config["FENCE"] == 2 else result

    monkeypatch.setattr(Checker, "check", check)
    unrace.guard(tuned_square(*fences))[1,](*TILES)
    assert set(started) == timed


def test_only_autotuned_kernels_can_be_decorated():
    with pytest.raises(unrace.InputError, match="is not autotuned"):
        unrace.guard(square)


@pytest.mark.parametrize(("value", "is_guarded"), [("1", True), ("0", False)])
def test_the_environment_variable(root, value, is_guarded):
    program = f"""
import site, sys
site.addpackage({str(root / "src")!r}, "unrace_guard.pth", None)
assert "triton" not in sys.modules
import triton
print(hasattr(triton.runtime.Autotuner.run, "__wrapped__"))
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", program], env={**os.environ, "UNRACE_GUARD": value}
    )
    assert printed.decode().strip() == str(is_guarded)
