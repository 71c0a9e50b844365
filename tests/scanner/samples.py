"""Listings and binaries of our own, made small for the tests."""

import struct
import tempfile
from functools import cache
from pathlib import Path

import pytest

from unrace.binaries import tools
from unrace.isa.amd import listing as amd_listing
from unrace.isa.sass import listing as sass_listing
from unrace.scanner.amd import rules as amd_rules
from unrace.scanner.sass import rules as sass_rules

needs_nvidia_tools = pytest.mark.skipif(
    not (tools.find("ptxas") and tools.find("nvdisasm")), reason="needs ptxas and nvdisasm"
)
needs_objdump = pytest.mark.skipif(not tools.find("llvm-objdump"), reason="needs llvm-objdump 20 or later")

FENCE, COMMIT = "wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"


def sass_text(*lines):
    body = [line if line.endswith(":") else f"{line} ;" for line in (*lines, "EXIT")]
    return "\n".join([".target sm_90a", ".text.kernel:", *body, ""])


def sass(*lines):
    (program,) = sass_listing.read_listing(sass_text(*lines).splitlines(), "kernel.sass")
    return sass_rules.check_program(program)


def amd_text(*lines, arch="gfx942"):
    header = [f'\t.amdgcn_target "amdgcn-amd-amdhsa--{arch}"', "kernel:"]
    return "\n".join([*header, *(f"\t{line}" for line in (*lines, "s_endpgm")), ""])


def amd_program(*lines, arch="gfx942"):
    (program,) = amd_listing.read_listing(amd_text(*lines, arch=arch).splitlines(), "kernel.s")
    return program


def amd(*lines, arch="gfx942"):
    return amd_rules.check_program(amd_program(*lines, arch=arch))


def found(result):
    """Code, severity and the two instructions' positions among the lines given, after a two-line header."""
    assert not result.gaps
    return [(each.code, each.severity, *(one.line - 3 for one in each.accesses)) for each in result.findings]


def mma(fragment="a", accumulator="d"):
    registers = [", ".join(f"%{name}{index}" for index in range(4)) for name in (accumulator, fragment)]
    operands = f"{{{registers[0]}}}, {{{registers[1]}}}, %tile, 1, 1, 1, 0"
    return f"wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {operands};"


def load(name, offset=0):
    return f"ld.volatile.global.v4.b32 {{%{name}0, %{name}1, %{name}2, %{name}3}}, [%data+{offset}];"


def wait(groups=0):
    return f"wgmma.wait_group.sync.aligned {groups};"


STORE = "st.global.v4.b32 [%data], {%d0, %d1, %d2, %d3};"
AGAIN = "sub.u32 %left, %left, 1; setp.ne.u32 %more, %left, 0; @%more bra LOOP;"
PTX_HEADER_LINES = 7


def ptx(*lines, name="kernel"):
    return "\n".join(
        [
            ".version 8.4",
            ".target sm_90a",
            ".address_size 64",
            f".visible .entry {name}(.param .u64 data, .param .u32 count) .reqntid 128 {{",
            ".reg .b32 %a<4>, %b<4>, %d<4>, %e<4>, %left; .reg .b64 %data, %tile; .reg .pred %more;",
            "ld.param.u64 %data, [data]; ld.param.u32 %left, [count]; ld.global.b64 %tile, [%data+256];",
            load("d", 64),
            *lines,
            "ret;",
            "}",
            "",
        ]
    )


SAFE = ptx("LOOP:", load("a"), FENCE, mma(), COMMIT, wait(), AGAIN, STORE)
# One buffer, reloaded before the wait. In a loop that is not unrolled, ptxas has no second one to choose.
HAZARDOUS = ptx("LOOP:", '.pragma "nounroll";', load("a"), wait(), FENCE, mma(), COMMIT, AGAIN, wait(), STORE)
# The same in straight-line code, where ptxas gives each load registers of its own.
LATENT = ptx(load("a"), FENCE, mma(), COMMIT, load("a", 16), wait(), FENCE, mma(), COMMIT, wait(), STORE)
PLAIN = ptx(STORE)


@cache
def cubin(text, arch="sm_90a"):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.ptx").write_text(text.replace("sm_90a", arch))
        tools.run([tools.require("ptxas"), f"-arch={arch}", "in.ptx", "-o", "out"], cwd=Path(folder))
        return Path(folder, "out").read_bytes()


@cache
def triton_matmul(arch):
    pytest.importorskip("triton")
    from benchmarks.scan.triton_corpus import compile_kernel, matmul

    return compile_kernel(matmul, ("*fp16", "*fp16", "*fp32"), arch, (32, 32, 32, 2, 2)).asm


def fatbin(*entries):
    """Each entry is (kind, sm, payload), or with the flag and the size of a compressed payload too."""
    body = b""
    for kind, sm, payload, *packing in entries:
        flags, size = packing or (0, 0)
        padded = payload + bytes(-len(payload) % 8)
        header = (kind, 64, len(padded), len(payload) if flags else 0, sm, flags, size)
        body += struct.pack("<H2xIQI8xI8xQ8xQ", *header) + padded
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


def bundle(*code_objects):
    entries = [
        (b"host-x86_64-unknown-linux--", b""),
        *((b"hipv4-amdgcn-amd-amdhsa--", one) for one in code_objects),
    ]
    table, offset = b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(entries)), 4096
    for target, data in entries:
        table += struct.pack("<3Q", offset, len(data), len(target)) + target
        offset += len(data)
    return table.ljust(4096, b"\0") + b"".join(code_objects)


def library(**sections):
    """An x86-64 ELF file with these sections, named without their leading dot."""
    names = b"\0" + b"".join(f".{name}\0".encode() for name in (*sections, "shstrtab"))
    body, table = b"", bytes(64)
    for name, data in {**sections, "shstrtab": names}.items():
        kind = 3 if name == "shstrtab" else 1
        table += struct.pack(
            "<IIQ8xQQ24x", names.index(f".{name}\0".encode()), kind, 2, 64 + len(body), len(data)
        )
        body += data
    fields = (3, 62, 1, 64 + len(body), 64, 64, len(sections) + 2, len(sections) + 1)
    return b"\x7fELF\x02\x01\x01".ljust(16, b"\0") + struct.pack("<HHI16xQ4xH4xHHH", *fields) + body + table
