"""The machine-code rules that go with the check of a launch.

They load on first use: most launches have no wgmma, and most that have need no assembler.
"""

import io
from functools import lru_cache

from unrace.isa.ptx.inlining import inlined
from unrace.isa.ptx.syntax import Module
from unrace.model.errors import UnraceError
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


def judge_amd(listing: str, source: str, kernel: str, arch: str) -> Result:
    """The rules on one kernel's registers. LDS is left to the checker, which has the addresses."""
    from unrace.isa.amd.kernels import code_of
    from unrace.scanner.amd import rules

    if arch not in rules.TARGETS:
        return Result(kernel, arch)
    return rules.check_registers(code_of(listing, source, kernel, arch))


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
