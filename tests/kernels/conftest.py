import os
import sys

import pytest


@pytest.fixture(autouse=True)
def _shared_kernel_builds(_own_result_cache, monkeypatch):
    monkeypatch.setenv("UNRACE_CACHE_DIR", os.path.join(os.environ["UNRACE_TEST_CACHE"], "kernels"))


@pytest.fixture(params=["tuned", "portable"])
def path(request, monkeypatch):
    """Runs a GPU test once with each kind of kernel."""
    monkeypatch.setenv("UNRACE_PORTABLE_KERNELS", str(int(request.param == "portable")))


@pytest.fixture(autouse=True)
def _no_plans_of_other_tests():
    if operators := sys.modules.get("unrace.kernels.operators"):
        operators.forget_plans()
