"""From one cubin or AMD code object to a result for each function, by way of a disassembler."""

from collections.abc import Callable, Iterator

from unrace.binaries import elf
from unrace.binaries.disassembly import amdgcn_of, sass_of
from unrace.binaries.images import Image
from unrace.isa.amd import listing as amd_listing
from unrace.isa.sass import listing as sass_listing
from unrace.model.errors import InputError
from unrace.model.results import Result
from unrace.scanner import summary
from unrace.scanner.amd import rules as amd_rules
from unrace.scanner.sass import rules as sass_rules

Wanted = Callable[[str], bool]
_FUNCTIONS_PER_RUN = 64  # bounds the disassembler's memory and its command line


def check_image(image: Image, name: str, wanted: Wanted = bool) -> Iterator[Result]:
    """`wanted` picks functions by name."""
    if elf.machine(image.data) == elf.CUDA:
        return _check_cubin(image, name, wanted)
    return _check_code_object(image, name, wanted)


def _check_cubin(image: Image, name: str, wanted: Wanted) -> Iterator[Result]:
    functions = [each for each in elf.cubin_functions(image.data) if wanted(each.name)]
    if image.arch != sass_rules.TARGET:
        yield from (summary.no_rules(each.name, image.arch, name) for each in functions)
        return
    # Disassembly is the slow step, and a function with no GMMA cannot break a rule.
    for each in functions:
        if not each.has_gmma:
            yield Result(each.name, image.arch, coverage=sass_rules.COVERAGE, source=name)
    functions = [each for each in functions if each.has_gmma]
    for start in range(0, len(functions), _FUNCTIONS_PER_RUN):
        batch = functions[start : start + _FUNCTIONS_PER_RUN]
        missing = {each.name for each in batch}
        with sass_of(image.data, batch) as lines:
            for program in sass_listing.read_listing(lines, name, arch=image.arch, is_binary=True):
                if program.name in missing:
                    missing.remove(program.name)
                    yield sass_rules.check_program(program)
        if missing:
            raise InputError(f"nvdisasm printed no code for {min(missing)}; the cubin is damaged")


def _check_code_object(image: Image, name: str, wanted: Wanted) -> Iterator[Result]:
    functions = elf.amd_functions(image.data)
    if image.arch not in amd_rules.TARGETS:
        yield from (summary.no_rules(function, image.arch, name) for function in filter(wanted, functions))
        return
    with amdgcn_of(image) as lines:
        for program in amd_listing.read_listing(lines, name, arch=image.arch, symbols=functions):
            if wanted(program.name):
                yield amd_rules.check_program(program)
