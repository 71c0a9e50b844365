"""Compiles kernels side by side, before the calls that would compile them one by one."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

from unrace import kernels
from unrace.kernels.hopper import build, launching


def build_kernels(calls: Iterable[Callable[[], object]], sm_count: int) -> None:
    """Each call is made, and launches nothing."""
    wanted: dict[build.Variant, str] = {}
    with patch.object(launching, "ptx_of", lambda variant: wanted.setdefault(variant, "")):
        for call in calls:
            with kernels.record("sm_90", sm_count=sm_count):
                call()
    with ThreadPoolExecutor() as pool:
        list(pool.map(build.image_of, wanted))
