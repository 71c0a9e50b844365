"""The listing of a cubin or an AMD code object, from the vendor's disassembler."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from unrace.binaries import elf, tools
from unrace.binaries.images import Image
from unrace.model.errors import ToolError


@contextmanager
def sass_of(cubin: bytes, functions: Sequence[elf.CubinFunction]) -> Iterator[IO[str]]:
    options = ["--print-code", "--print-line-info-inline"]
    if all(each.symbol for each in functions):  # cuBLAS's own assembler leaves the symbol out
        options += ["-fun", ",".join(str(each.symbol) for each in functions)]
    with _disassembled("nvdisasm", options, cubin) as lines:
        yield lines


@contextmanager
def amdgcn_of(image: Image) -> Iterator[IO[str]]:
    options = ["--disassemble", "--line-numbers", f"--mcpu={image.arch}"]
    with _disassembled("llvm-objdump", options, image.data) as lines:
        yield lines


@contextmanager
def _disassembled(tool: str, options: list[str], data: bytes) -> Iterator[IO[str]]:
    """The listing goes through a file, so that only one function of it is in memory at a time."""
    tools.require(tool)
    with tempfile.TemporaryDirectory(prefix="unrace-") as scratch:
        Path(scratch, "code").write_bytes(data)
        listing, failures = Path(scratch, "listing"), []
        for path in tools.candidates(tool):  # an older one may not know the format
            try:
                tools.run([path.absolute(), *options, "code"], cwd=Path(scratch), output=listing)
                break
            except ToolError as error:
                failures.append(error)
        else:
            raise failures[0]
        with listing.open(encoding="utf-8", errors="replace") as lines:
            yield lines
