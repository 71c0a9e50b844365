"""The PTX inside a cubin, a fatbin, or a host binary that holds fatbins."""

import io
from collections.abc import Iterator
from typing import NamedTuple

from unrace.binaries import elf, fatbin
from unrace.binaries.cubin_lines import with_source_lines
from unrace.model.errors import InputError

_PTX_SECTION = ".nv_debug_ptx_txt"


class Unit(NamedTuple):
    """One compiled source file: its PTX for each target or, if it has none, the functions that it holds."""

    ptx: list[str]
    machine_code_only: list[str]


def is_binary(image: bytes) -> bool:
    return image.startswith((elf.MAGIC, fatbin.MAGIC))


def embedded_ptx(image: bytes, arch: str | None = None) -> list[str]:
    """Every PTX module in a cubin, fatbin, object file or library; none if it holds only machine code."""
    return list(dict.fromkeys(ptx for unit in units(image, arch) for ptx in unit.ptx))


def units(image: bytes, arch: str | None = None) -> list[Unit]:
    """With `arch`, a fatbin gives only the code that such a card would run, if it has any."""
    if image.startswith(fatbin.MAGIC):
        return list(_in_fatbins(image, arch))
    if not image.startswith(elf.MAGIC):
        raise InputError("this is neither a cubin nor a fatbin")
    if elf.machine(image) == elf.CUDA:
        return [_cubin(image)]
    with elf.opened(io.BytesIO(image)) as host:
        sections = [section.data() for section in host.iter_sections() if section.name in fatbin.SECTIONS]
    return [unit for section in sections for unit in _in_fatbins(section, arch)]


def _cubin(image: bytes) -> Unit:
    modules = []
    with elf.opened(io.BytesIO(image)) as cubin:
        for section in cubin.iter_sections():
            if section.name.startswith(_PTX_SECTION):
                ptx = _text(section.data().replace(b"\0", b"\n"))
                # A linked cubin has a suffixed section for each module, and tables that mix their lines.
                modules.append(with_source_lines(ptx, cubin) if section.name == _PTX_SECTION else ptx)
    return Unit(modules, [] if modules else [function.name for function in elf.cubin_functions(image)])


def _in_fatbins(data: bytes, arch: str | None) -> Iterator[Unit]:
    file = io.BytesIO(data)
    for every_entry in fatbin.containers(file, 0, len(data)):
        entries = (arch and _chosen(every_entry, arch)) or every_entry
        if modules := [_text(entry.read(file)) for entry in entries if entry.kind == fatbin.PTX]:
            yield Unit(modules, [])
        else:
            yield from (_cubin(entry.read(file)) for entry in entries if entry.kind == fatbin.CUBIN)


def _chosen(entries: list[fatbin.Entry], arch: str) -> list[fatbin.Entry]:
    """The driver's choice, with its PTX. `-arch=sm_90a` also embeds sm_90 PTX, which is often a stub."""
    runnable = [each for each in entries if each.kind in (fatbin.PTX, fatbin.CUBIN) and each.runs_on(arch)]
    best = max(runnable, key=lambda entry: (entry.kind == fatbin.CUBIN, entry.rank), default=None)
    return [entry for entry in runnable if best and entry.rank == best.rank]


def _text(data: bytes) -> str:
    return data.rstrip(b"\0").decode("utf-8", errors="replace")
