"""Fills in what a launch leaves to the PTX, and refuses launches that no GPU would start."""

import difflib
from dataclasses import replace
from math import prod

from unrace.isa.ptx.parser import parse
from unrace.isa.ptx.syntax import Function, Module
from unrace.model import targets
from unrace.model.errors import InputError
from unrace.model.launch import Dim3, Launch


def resolve(launch: Launch) -> Launch:
    """The launch with its kernel, architecture, block and cluster stated."""
    module = parse(launch.ptx, launch.ptx_name)
    kernel = find_kernel(module, launch.kernel)
    arch = launch.arch or module.target
    if targets.capability(arch) is None:
        raise InputError(f"{arch!r} is not an NVIDIA architecture; write it like sm_90")
    if not targets.runs_on(module.target, arch):
        raise InputError(f"{module.name} is compiled for {module.target}, so it cannot run on {arch}")
    block = _block(kernel, launch.block)
    cluster = _stated(kernel, "reqnctapercluster", launch.cluster, "cluster") or (1, 1, 1)
    _check_grid(launch.grid, cluster, arch)
    if launch.smem is not None and launch.smem < 0:
        raise InputError(f"--smem cannot be negative ({launch.smem})")
    return replace(launch, kernel=kernel.name, arch=arch, block=block, cluster=cluster)


def find_kernel(module: Module, name: str | None) -> Function:
    kernels = {kernel.name: kernel for kernel in module.kernels}
    if not kernels:
        raise InputError(f"{module.name} has no kernel")
    if name in kernels:
        return kernels[str(name)]
    matching = [kernel for kernel in kernels if name is None or f"{len(name)}{name}" in kernel]
    if len(matching) == 1:
        return kernels[matching[0]]
    listed = ", ".join((difflib.get_close_matches(name or "", kernels) or matching or list(kernels))[:8])
    problem = (
        "has several kernels; choose one with --kernel" if matching else f"has no kernel {name!r}; it has"
    )
    raise InputError(f"{module.name} {problem}: {listed}")


def _block(kernel: Function, given: Dim3 | None) -> Dim3:
    bound = kernel.directives.get("maxntid")
    block = _stated(kernel, "reqntid", given, "block") or (_three(bound) if bound else None)
    if block is None:
        raise InputError(f"{kernel.name} does not state its block size; add --block X[,Y[,Z]]")
    limit = min(targets.MAX_THREADS, prod(bound or [targets.MAX_THREADS]))
    if min(block) < 1 or prod(block) > limit:
        raise InputError(f"a block of {_text(block)} is impossible: {kernel.name} takes 1 to {limit} threads")
    return block


def _stated(kernel: Function, directive: str, given: Dim3 | None, option: str) -> Dim3 | None:
    required = kernel.directives.get(directive)
    if required and given and given != _three(required) and (option, given) != ("cluster", (1, 1, 1)):
        raise InputError(
            f"{kernel.name} requires a {option} of {_text(_three(required))}, not {_text(given)}"
        )
    return _three(required) if required else given


def _check_grid(grid: Dim3, cluster: Dim3, arch: str) -> None:
    if any(not 1 <= size <= limit for size, limit in zip(grid, targets.MAX_GRID, strict=True)):
        raise InputError(
            f"a grid of {_text(grid)} is impossible: sizes run from 1 to {_text(targets.MAX_GRID)}"
        )
    limit = targets.MAX_CLUSTER if (targets.capability(arch) or 0) >= 90 else 1
    if min(cluster) < 1 or prod(cluster) > limit:
        raise InputError(f"a cluster of {_text(cluster)} is impossible: {arch} takes at most {limit} CTAs")
    if any(size % part for size, part in zip(grid, cluster, strict=True)):
        raise InputError(f"a grid of {_text(grid)} is not a whole number of clusters of {_text(cluster)}")


def _three(sizes: tuple[int, ...]) -> Dim3:
    x, y, z = (*sizes, 1, 1, 1)[:3]
    return x, y, z


def _text(sizes: Dim3) -> str:
    return ",".join(map(str, sizes))
