"""Text files given to `scan`: which kind each is, and the results for a SASS or AMDGCN listing."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import IO, Literal

from unrace.isa.amd import listing as amd_listing
from unrace.isa.sass import listing as sass_listing
from unrace.model.errors import InputError
from unrace.model.results import Result
from unrace.scanner.amd import rules as amd_rules
from unrace.scanner.code_objects import Wanted
from unrace.scanner.sass import rules as sass_rules

Language = Literal["ptx", "sass", "amdgcn"]

_CHUNK_CHARACTERS = 1 << 16
_MAX_LINE_CHARACTERS = 1 << 20
_SNIFFED_CHUNKS = 256  # nvdisasm prints a cubin's data sections before its code
_PTX = re.compile(r"^\s*\.version\s+\d", re.MULTILINE)


@contextmanager
def as_text(file: IO[bytes]) -> Iterator[IO[str]]:
    """Whatever editor saved it: no byte-order mark, LF line ends. `file` stays open."""
    file.seek(0)
    is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    file.seek(0)
    text = io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig", errors="replace")
    try:
        yield text
    finally:
        text.detach()


def language(file: IO[bytes]) -> Language | None:
    with as_text(file) as text:
        for number in range(_SNIFFED_CHUNKS):
            chunk = text.read(_CHUNK_CHARACTERS) + text.readline(_CHUNK_CHARACTERS)
            if not chunk or "\0" in chunk.rstrip("\0"):
                break
            if sass_listing.is_listing(chunk):
                return "sass"
            if amd_listing.is_listing(chunk):
                return "amdgcn"
            if number == 0 and _PTX.search(chunk):
                return "ptx"
    return None


def check_listing(
    file: IO[bytes], name: str, kind: Language, arch: str | None = None, wanted: Wanted = bool
) -> Iterator[Result]:
    """`arch` picks among the targets that the listing states, and stands in if it states none."""
    fallback = PurePath(name).stem
    with as_text(file) as text:
        if kind == "sass":
            sass_arch = arch if arch and arch.startswith("sm_") else ""
            for sass in sass_listing.read_listing(_lines(text), name, arch=sass_arch, name=fallback):
                if wanted(sass.name) and arch in (None, sass.arch):
                    yield sass_rules.check_program(sass)
        else:
            amd_arch = arch if arch and arch.startswith("gfx") else ""
            for amd in amd_listing.read_listing(_lines(text), name, arch=amd_arch, name=fallback):
                if wanted(amd.name) and arch in (None, amd.arch):
                    yield amd_rules.check_program(amd)


def _lines(text: IO[str]) -> Iterable[str]:
    while line := text.readline(_MAX_LINE_CHARACTERS):
        if len(line) == _MAX_LINE_CHARACTERS:
            raise InputError(f"a line is longer than the limit of {_MAX_LINE_CHARACTERS} characters")
        yield line
