"""Files of small CUDA kernels, each declared as `KERNEL(name)`."""

import re
from functools import cache

from unrace.checker.launch_check import check_launch
from unrace.model.launch import Launch
from unrace.sources.nvcc import compile_cuda

_compiled = cache(lambda source: compile_cuda(source, "sm_90a"))


def kernels_in(source):
    return re.findall(r"^KERNEL\((\w+)\)", source.read_text(), re.MULTILINE)


def check_cuda(source, name, *, threads, ctas=1, **fields):
    return check_launch(
        Launch(_compiled(source), kernel=name, grid=(ctas, 1, 1), block=(threads, 1, 1), **fields)
    )
