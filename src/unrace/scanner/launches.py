"""The machine-code rules that go with the check of a launch.

They load on first use: most launches have no wgmma, and most that have need no assembler.
"""

import io
from functools import lru_cache

from unrace.isa.ptx.inlining import inlined
from unrace.isa.ptx.syntax import Module
from unrace.model.errors import InputError, UnraceError
from unrace.model.results import Coverage, Finding, Gap, Result, merged

SOURCE_CHECK = "registers of wgmmas in flight"


def judge_registers(module: Module, kernel: str) -> Result:
    """The wgmma register rule on the PTX and, only if that finds something, on the machine code."""
    checked = Result(kernel, coverage=Coverage(checks=(SOURCE_CHECK,)))
    if not (latent := source_hazards(module, kernel)):
        return checked
    from unrace.scanner import builds

    try:
        return merged(checked, builds.settled(latent, builds.build(module, kernel)))
    except UnraceError as error:
        return merged(checked, builds.unsettled(latent, kernel, error))


@lru_cache(maxsize=4)
def source_hazards(module: Module, kernel: str) -> tuple[Finding, ...]:
    """Those of the kernel and of the functions that it calls."""
    from unrace.scanner.latent import latent_hazards

    function = module.functions.get(kernel)
    return tuple(latent_hazards(inlined(module, function))) if function else ()


def judge_amd(listing: str, kernel: str, arch: str) -> Result:
    """Apply the AMD rules to one kernel of an AMDGCN listing, and to the functions beside it."""
    from unrace.isa.amd.listing import read_listing
    from unrace.scanner.amd.rules import check_program

    lines = listing.removeprefix("\ufeff").splitlines()
    results = [
        check_program(each) for each in read_listing(lines, f"{kernel}.amdgcn", arch=arch, name=kernel)
    ]
    if kernel not in (result.kernel for result in results):
        raise InputError(f"the AMDGCN listing has no kernel {kernel!r}")
    own = next(result for result in results if result.kernel == kernel)
    unchecked = Result(kernel, gaps=(Gap("the addresses of an AMD launch are not checked"),))
    return merged(
        own,
        unchecked,
        *(result for result in results if f"{result.kernel}@" in listing and result is not own),
    )


def judge_binary(image: bytes, kernel: str) -> Result:
    """Apply the SASS rules to one kernel of a cubin or fatbin that carries no PTX.

    The checks on memory and barriers need PTX; it is for the caller to report that they did not run.
    """
    from unrace.binaries import elf, images
    from unrace.scanner import code_objects, summary

    gaps = []
    results: list[Result] = []
    for found in images.images(io.BytesIO(image)):
        try:
            if isinstance(found, UnraceError):
                raise found
            if found.arch in summary.TARGETS and found.data.startswith(elf.MAGIC):
                results += code_objects.check_image(found, f"{kernel} (machine code)", kernel.__eq__)
        except UnraceError as error:
            gaps.append(Gap(f"its machine code could not be scanned: {error}"))
    if not results and not gaps:
        gaps.append(Gap(f"it has no machine code for {summary.TARGETS[0]} to scan"))
    return merged(Result(kernel, results[0].arch if results else "", gaps=tuple(gaps)), *results)
