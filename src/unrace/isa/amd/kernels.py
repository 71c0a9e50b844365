"""A launch of AMD code: what it leaves to the listing, and its kernel as operations."""

import re
from dataclasses import replace
from functools import lru_cache
from math import prod

from unrace.ir.program import Program
from unrace.isa.amd import metadata
from unrace.isa.amd.assertions import with_assertions_met
from unrace.isa.amd.calls import inlined
from unrace.isa.amd.listing import AmdProgram, read_listing
from unrace.isa.amd.translation import translate
from unrace.model import targets
from unrace.model.errors import InputError
from unrace.model.launch import Dim3, Launch

_TARGET = re.compile(r'\.amdgcn_target\s+"[^"]*?-(gfx[0-9a-f]+)')
_MAX_THREADS_ALONG_AN_AXIS = (1 << 32) - 1


def resolve(launch: Launch) -> Launch:
    """The launch with its kernel, architecture, block and cluster stated."""
    source, stated = launch.ptx_name, _TARGET.search(launch.ptx)
    kernel = metadata.describe(launch.ptx, _find_kernel(launch), source)
    if not (arch := launch.arch or (stated and stated[1])):
        raise InputError(f"{source} does not state its target; give it with --arch")
    if not arch.startswith("gfx") or (stated and stated[1] != arch):
        raise InputError(
            f"{source} is compiled for {stated[1] if stated else 'AMD'}, so it cannot run on {arch}"
        )
    block = _block(kernel, launch.block)
    if any(
        not 1 <= size * part <= _MAX_THREADS_ALONG_AN_AXIS
        for size, part in zip(launch.grid, block, strict=True)
    ):
        raise InputError(f"a grid of {_text(launch.grid)} is impossible: an axis has 1 to 2^32 - 1 threads")
    if prod(launch.cluster or ()) != 1:
        raise InputError(f"{arch} has no clusters")
    if launch.smem is not None and launch.smem < 0:
        raise InputError(f"--smem cannot be negative ({launch.smem})")
    return replace(
        launch,
        kernel=kernel.name,
        arch=arch,
        block=block,
        cluster=(1, 1, 1),
        arg_names=launch.arg_names or kernel.labels,
    )


@lru_cache(maxsize=2)
def _functions(listing: str, source: str, arch: str) -> dict[str, AmdProgram]:
    lines = listing.removeprefix("\ufeff").splitlines()
    return {each.name: each for each in read_listing(lines, source, arch=arch)}


@lru_cache(maxsize=2)
def code_of(listing: str, source: str, kernel: str, arch: str) -> AmdProgram:
    """With the functions that it calls. The checker and the machine-code rules ask in turn."""
    functions = _functions(listing, source, arch)
    if kernel not in functions:
        raise InputError(f"{source} describes the kernel {kernel}, but has no code for it")
    return with_assertions_met(inlined(functions[kernel], functions))


def program_of(launch: Launch) -> Program:
    return _translated(launch.ptx, launch.ptx_name, launch.kernel, launch.arch, bool(launch.smem))


@lru_cache(maxsize=4)
def _translated(listing: str, source: str, kernel: str, arch: str, has_dynamic_lds: bool) -> Program:
    code = code_of(listing, source, kernel, arch)
    return translate(code, metadata.describe(listing, kernel, source), has_dynamic_lds=has_dynamic_lds)


def _find_kernel(launch: Launch) -> str:
    names, wanted, source = metadata.kernel_names(launch.ptx), launch.kernel, launch.ptx_name
    if not names:
        raise InputError(
            f"{source} has no .amdhsa_kernel block, so its launch is not known: "
            f"check the code object, or use `unrace scan {source}`"
        )
    matching = (
        [wanted] if wanted in names else [n for n in names if not wanted or f"{len(wanted)}{wanted}" in n]
    )
    if len(matching) == 1:
        return str(matching[0])
    problem = (
        "has several kernels; choose one with --kernel" if matching else f"has no kernel {wanted!r}; it has"
    )
    raise InputError(f"{source} {problem}: {', '.join(names[:8])}")


def _block(kernel: metadata.Description, given: Dim3 | None) -> Dim3:
    """A compiler states the largest workgroup unless it was told of a bound, so that says nothing."""
    limit = min(kernel.max_threads or targets.MAX_THREADS, targets.MAX_THREADS)
    if kernel.required_block:
        x, y, z = (*kernel.required_block, 1, 1)[:3]
        if given and given != (x, y, z):
            raise InputError(f"{kernel.name} requires a block of {_text((x, y, z))}, not {_text(given)}")
        given = x, y, z
    if not given and limit == targets.MAX_THREADS:
        raise InputError(f"{kernel.name} does not state its block size; add --block X[,Y[,Z]]")
    block = given or (limit, 1, 1)
    if min(block) < 1 or prod(block) > limit:
        raise InputError(f"a block of {_text(block)} is impossible: {kernel.name} takes 1 to {limit} threads")
    return block


def _text(sizes: Dim3) -> str:
    return ",".join(map(str, sizes))
