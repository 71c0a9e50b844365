import os

import pytest


@pytest.fixture(autouse=True)
def _shared_kernel_builds(_own_result_cache, monkeypatch):
    monkeypatch.setenv("UNRACE_CACHE_DIR", os.path.join(os.environ["UNRACE_TEST_CACHE"], "kernels"))


@pytest.fixture(params=["tuned", "portable"])
def path(request, monkeypatch):
    """Runs a GPU test once with each kind of kernel."""
    monkeypatch.setenv("UNRACE_PORTABLE_KERNELS", str(int(request.param == "portable")))
