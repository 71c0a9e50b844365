"""Which of the program's files a call comes from."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from unrace.binaries import elf
from unrace.ir.operands import Location
from unrace.streams.sites import call_site, machine_site
from unrace.streams.uses import NOWHERE
from unrace.virtual.cuda.channel import Channel

_PASS_THROUGH = re.compile(r"/lib(c|cuda|cudart|stdc\+\+)[.-][^/]*$")
_KEPT_FRAMES = 4  # The wrappers in CUDA's headers may take three.


class Callers:
    def __init__(self, program: Channel) -> None:
        self._program = program
        self._places: dict[int, tuple[str, int] | None] = {}

    def site(self, frames: Iterable[int]) -> Location:
        """The innermost few in the program's own code; in a Python program, the running line."""
        if self._program.is_local:
            return call_site()
        own = [place for place in map(self._place, frames) if place and not _PASS_THROUGH.search(place[0])]
        addresses = [address for binary, address in own[:_KEPT_FRAMES] if binary == own[0][0]]
        return machine_site(own[0][0], addresses) if own else NOWHERE

    def has_runtime_12(self, address: int) -> bool:
        """A few calls of the runtime took other parameters in CUDA 12, under the same name."""
        return bool((place := self._place(address)) and "libcudart.so.12" in needed_libraries(place[0]))

    def _place(self, address: int) -> tuple[str, int] | None:
        """The file, and the address that the linker gave it there."""
        if address not in self._places:
            starts, self._places[address] = dict[str, int](), None
            for line in Path(f"/proc/{self._program.process}/maps").read_bytes().splitlines():
                span, *_, name = line.decode(errors="surrogateescape").split(maxsplit=5)
                start, end = (int(each, 16) for each in span.split("-"))
                starts.setdefault(name, start)
                if start <= address < end and Path(name).is_file():
                    self._places[address] = name, address - starts[name] + _first_address(name)
        return self._places[address]


@cache
def _first_address(path: str) -> int:
    with open(path, "rb") as file, elf.opened(file) as binary:
        return min(segment["p_vaddr"] for segment in binary.iter_segments("PT_LOAD"))


@cache
def needed_libraries(path: str | Path) -> frozenset[str]:
    with open(path, "rb") as file, elf.opened(file) as binary:
        tags = (tag for table in binary.iter_sections("SHT_DYNAMIC") for tag in table.iter_tags())
        return frozenset(getattr(tag, "needed", "") for tag in tags)
