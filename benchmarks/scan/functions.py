"""The listing of each function under some paths, for the benchmarks to time and to mutate."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from unrace.binaries import disassembly, elf, folders, images
from unrace.ir.machine_program import Program
from unrace.isa.amd import listing as amd_listing
from unrace.isa.sass import listing as sass_listing
from unrace.model.errors import UnraceError
from unrace.model.results import Result
from unrace.scanner import listings
from unrace.scanner.amd import rules as amd_rules
from unrace.scanner.sass import rules as sass_rules


@dataclass
class Function:
    arch: str
    source: str
    lines: list[str]

    def read(self, without_line: int = 0) -> Program:
        lines = (
            [*self.lines[: without_line - 1], "\n", *self.lines[without_line:]]
            if without_line
            else self.lines
        )
        reader = amd_listing if self.arch in amd_rules.TARGETS else sass_listing
        return next(reader.read_listing(lines, self.source, arch=self.arch))

    def check(self, program: Program) -> Result:
        return (amd_rules if self.arch in amd_rules.TARGETS else sass_rules).check_program(program)


def functions(paths: Iterable[str], every: int = 1) -> Iterator[Function]:
    """Of AMD code every function, of sm_90 code those with GMMAs; from one binary or listing in `every`."""
    for number, (name, code) in enumerate(_code(paths)):
        if number % every:
            continue
        if isinstance(code, list):
            yield from _split(code, name, "", amd_listing)
        elif code.arch in amd_rules.TARGETS:
            with disassembly.amdgcn_of(code) as lines:
                yield from _split(list(lines), name, code.arch, amd_listing)
        else:
            with disassembly.sass_of(code.data, _with_gmma(code)) as lines:
                yield from _split(list(lines), name, code.arch, sass_listing)


def _with_gmma(image: images.Image) -> list[elf.CubinFunction]:
    is_cubin = image.arch == sass_rules.TARGET and image.data.startswith(elf.MAGIC)
    return [each for each in elf.cubin_functions(image.data) if each.has_gmma] if is_cubin else []


def _code(paths: Iterable[str]) -> Iterator[tuple[str, images.Image | list[str]]]:
    for found in (each for path in paths for each in folders.walk(Path(path))):
        if isinstance(found, UnraceError):
            raise found
        if not found.file:
            continue
        found.file.seek(0)
        if found.file.read(32).startswith(images.MAGICS):
            for image in images.images(found.file):
                if isinstance(image, UnraceError):
                    raise image
                if image.arch in amd_rules.TARGETS or _with_gmma(image):
                    yield found.name, image
        elif listings.language(found.file) == "amdgcn":
            with listings.as_text(found.file) as text:
                yield found.name, text.readlines()


def _split(lines: list[str], name: str, arch: str, reader) -> Iterator[Function]:
    found = [(each.arch, each.name, each.places[-1]) for each in reader.read_listing(lines, name, arch=arch)]
    cuts = [0, *(last_line for _, _, last_line in found[:-1]), len(lines)]
    for (stated, function, _), (start, end) in zip(found, itertools.pairwise(cuts), strict=False):
        yield Function(stated, f"{name}: {function}", lines[start:end])
