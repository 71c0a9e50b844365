"""Compile-only adapters: CuTe DSL and Inductor kernels become launches, with no GPU.

Each lets the framework's own compiler and host code run, and steps in only where they would reach the driver.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module

from unrace.plumbing.importing import when_imported
from unrace.plumbing.patching import Patches
from unrace.virtual.adapters.device import Device

_ADAPTERS = {"cutlass": "cute_dsl", "torch": "inductor"}


@contextmanager
def capturing(device: Device) -> Iterator[None]:
    """Send their launches to `device`. A framework is touched only once it is imported."""
    with Patches() as patches:
        for package, adapter in _ADAPTERS.items():
            patches.callback(when_imported(package, partial(_install, package, adapter, patches, device)))
        yield


def _install(package: str, adapter: str, patches: Patches, device: Device) -> None:
    try:
        import_module(f"{__name__}.{adapter}").install(patches, device)
    except (ImportError, AttributeError) as error:
        device.on_unchecked(package, f"this release of {package} is not one that unrace can adapt ({error})")
