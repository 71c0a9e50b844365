"""The portable path: Triton kernels, for every GPU but Hopper and for what the tuned kernels do not take."""

from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from unrace.kernels.hook import current_diversion
from unrace.model.errors import ToolError
from unrace.sources.triton import compile as triton_compile


def load(name: str) -> ModuleType:
    """Triton is imported only by the calls that need it."""
    if find_spec("triton") is None:
        raise ToolError("this call needs Triton, which is not installed: pip install 'unrace[triton]'")
    return import_module(f"{__name__}.{name}")


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *arguments: Any, **meta: Any) -> None:
    diversion = current_diversion()
    if diversion and diversion.takes_triton:
        for each in triton_compile.launches(kernel, grid, (first, *arguments), meta, diversion.arch):
            diversion.on_launch(each, {})
        return
    with torch.cuda.device(first.device) if first.is_cuda and not diversion else nullcontext():
        kernel[grid](first, *arguments, **meta)
