"""AMDGCN listings, as compilers and `llvm-objdump -d` print them, to one program at a time."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial

from unrace.ir.machine_program import Program
from unrace.ir.operands import Location
from unrace.isa.amd.decode import REGISTER_COUNT, AmdInstruction, decode
from unrace.isa.ptx.lines import LineTable

AmdProgram = Program[AmdInstruction]

PADDING = ("s_nop", "s_code_end")
_TARGET = re.compile(r"-(gfx[0-9a-f]+(?:-\d+)?(?:-generic)?)")
_SIGN = re.compile(
    r"^\s*(?:\.amdgcn_target\b|s_(?:endpgm|waitcnt|load_dword|barrier)|v_(?:mfma|mov_b32))", re.MULTILINE
)
_OPCODE = re.compile(r"[a-z]+_\w+(?:$|[ \t](?![ \t]*[=:]))")
# Most lines: an instruction that is no jump, with llvm-objdump's address or without; a source line, as a
# compiler or llvm-objdump gives it; or a local label.
_PLAIN_LINE = re.compile(
    r"\s++((?!s_setpc|s_c?branch)[a-z]++_\w++ [^;/=\n]*+)(?:;|$|// ([0-9A-F]{8,16}):)"
    r"|(\s*+\.loc\s++\d++\s++[1-9]|; \S.*:[1-9]\d*\s*$)|(\.L\w++):\s*+(?:;|$)"
)
_LABEL = re.compile(r"([.\w$@]+):(?!:)\s*")
_SYMBOL = re.compile(r"([0-9a-f]{8,16}) <(.+)>:$")
_FUNCTION = re.compile(r"\.type\s+([^\s,]+)\s*,\s*@function|\.globa?l\s+(\S+)")
_ENCODING = re.compile(r" ?([0-9A-F]{8,16}):(?: ([0-9A-F]{8}))?")
_OBJDUMP_SOURCE = re.compile(r"; (\S.*):(\d+)\s*$")
_FAR_LABEL = re.compile(r"\(([.\w$]+)\s*-\s*[.\w$]+\)")
# Where each part that holds no code ends.
_SKIPPED = {
    start: re.compile(end)
    for start, end in {
        ".amdgpu_metadata": r"\.end_amdgpu_metadata",
        ".amd_kernel_code_t": r"\.end_amd_kernel_code_t",
        ".amdhsa_kernel": r"\.end_amdhsa_kernel",
        ".macro": r"\.endm",
        ".debug_": r"\.(?:section|text|amdgcn_target)\b",
    }.items()
}
_EXPANDED = (".macro", ".rept", ".irp", ".if", ".include")
_DATA = (".long", ".byte", ".short", ".inst")


def is_listing(text: str) -> bool:
    return bool(_SIGN.search(text))


def read_listing(
    lines: Iterable[str],
    file: str,
    *,
    arch: str = "",
    name: str = "<listing>",
    symbols: Iterable[str] | None = None,
) -> Iterator[AmdProgram]:
    """`arch` and `name` serve where the listing states none. `symbols` are a binary's functions."""
    reader = _Reader(file, arch, symbols is not None, name)
    reader.functions.update(symbols or ())
    return reader.read(lines)


@lru_cache(maxsize=1024)
def _source_line(file_directives: str, line: str) -> Location | None:
    if source := _OBJDUMP_SOURCE.match(line):
        return Location(source[1], int(source[2]))
    table = LineTable(file_directives)
    frames = table.read(line.strip())
    return frames and table.users_line(frames, False)


class _Reader:
    def __init__(self, file: str, arch: str, is_binary: bool, name: str) -> None:
        self.program: AmdProgram = Program(name, arch, file, is_binary, REGISTER_COUNT)
        self.finished: list[AmdProgram] = []
        self.functions: set[str] = set()
        self.files: list[str] = []
        self.location: str | None = None
        self.skip_until: re.Pattern[str] | None = None
        self.farthest_jump = -1
        self.unexpanded = ""

    def read(self, lines: Iterable[str]) -> Iterator[AmdProgram]:
        for number, line in enumerate(lines, 1):
            if self.skip_until:
                if not self.skip_until.search(line):
                    continue
                self.skip_until = None
            if not (plain := _PLAIN_LINE.match(line)):
                code, _, encoding = line.partition(";")[0].partition("//")
                self._line(code.strip(), encoding, number, line)
                if self.finished:
                    yield self.finished.pop()
            elif plain[3]:
                self.location = line
            elif plain[4]:
                self.program.labels[plain[4]] = len(self.program.instructions)
            else:
                program = self.program
                if plain[2]:
                    program.labels[address := int(plain[2], 16)] = len(program.instructions)
                    number = address if program.is_binary else number
                program.add(decode(plain[1].rstrip()), number, self.location)
        self._begin("")
        yield from self.finished

    def _line(self, code: str, encoding: str, number: int, line: str) -> None:
        if _OPCODE.match(code):
            self._instruction(code, encoding, number)
        elif not code:
            return
        elif symbol := _SYMBOL.match(code):
            if symbol[2] in self.functions or self._is_past_the_end(int(symbol[1], 16)):
                self._begin(symbol[2])
        elif code.startswith("Disassembly of section"):  # in an object file each starts at address 0
            self._begin(self.program.name)
        elif label := _LABEL.match(code):
            self._label(label[1])
            if rest := code[label.end() :]:
                self._line(rest, encoding, number, line)
        elif code[0] == ".":
            self._directive(code, encoding, number, line)
        elif encoding or (
            self.program.instructions and re.match(r"[a-z]\w*(?:\s+[^=\s]|$)", code) and ":\t" not in code
        ):
            self._instruction(code, encoding, number)

    def _instruction(self, code: str, encoding: str, number: int) -> None:
        program, instruction = self.program, decode(code)
        if encoding and (encoded := _ENCODING.match(encoding)):
            address = int(encoded[1], 16)
            program.labels[address] = len(program.instructions)
            number = address if program.is_binary else number
            if instruction.targets and encoded[2]:
                words = (int(encoded[2][4:], 16) ^ 0x8000) - 0x8000
                instruction = self._jump(instruction, address + 4 + 4 * words)
            elif instruction.opcode == "s_setpc_b64":
                instruction = self._far_jump(instruction, address)
        elif instruction.opcode == "s_setpc_b64":
            instruction = self._far_jump(instruction, None)
        program.add(instruction, number, self.location)

    def _jump(self, instruction: AmdInstruction, target: int) -> AmdInstruction:
        self.farthest_jump = max(self.farthest_jump, target)
        return replace(instruction, targets=(target,), unknown="")

    def _far_jump(self, instruction: AmdInstruction, address: int | None) -> AmdInstruction:
        """Past 128 KiB, LLVM jumps by `s_getpc_b64`, `s_add_u32`, `s_addc_u32` and `s_setpc_b64`."""
        before = self.program.instructions[-3:]
        if [each.opcode for each in before] != ["s_getpc_b64", "s_add_u32", "s_addc_u32"]:
            return instruction
        distance = before[1].text.split(",", 2)[-1].strip()
        if label := _FAR_LABEL.search(distance):
            return replace(instruction, targets=(label[1],), unknown="")
        if address is None or not re.fullmatch(r"0x[0-9a-f]{1,8}", distance):
            return instruction
        size = len(self.program.instructions)
        base = next((at for at, index in reversed(self.program.labels.items()) if index == size - 2), None)
        if not isinstance(base, int):
            return instruction
        return self._jump(instruction, base + (int(distance, 16) ^ 1 << 31) - (1 << 31))

    def _is_past_the_end(self, address: int) -> bool:
        """llvm-objdump prints a label as it does a function, but some path leads to a label."""
        last = next(
            (each for each in reversed(self.program.instructions) if each.opcode not in PADDING), None
        )
        return address > self.farthest_jump and not (last and last.falls)

    def _label(self, name: str) -> None:
        unnamed = not self.program.instructions and self.program.name not in self.functions
        if name in self.functions or (unnamed and not name.startswith(".") and not self.program.labels):
            self._begin(name)
        self.program.labels[name] = len(self.program.instructions)

    def _begin(self, name: str) -> None:
        last = self.program
        if name or last.is_binary:
            self._end()
        if last.instructions:
            if self.unexpanded:
                last.replace(0, replace(last.instructions[0], unknown=self.unexpanded))
            last.read_location = partial(_source_line, "".join(self.files))
            self.finished.append(last)
        self.program = Program(name, last.arch, last.file, last.is_binary, REGISTER_COUNT)
        self.location, self.farthest_jump = None, -1

    def _end(self) -> None:
        """The function is whole, so a call or a trap at its end does not come back."""
        program = self.program
        for position in program.open_end(PADDING):
            if (last := program.instructions[position]).opcode in ("s_swappc_b64", "s_trap"):
                program.replace(position, replace(last, falls=False))

    def _directive(self, code: str, encoding: str, number: int, line: str) -> None:
        word = code.split()[0]
        if word in (".size", ".amdhsa_kernel", ".section"):
            self._end()
        if function := _FUNCTION.match(code):
            self.functions.add(function[1] or function[2])
        elif word == ".amdgcn_target" and (target := _TARGET.search(code)):
            self._begin(self.program.name)
            self.program.arch = target[1]
        elif word == ".file":
            self.files.append(f"{line}\n")
        elif word.startswith(_EXPANDED):
            self.unexpanded = (
                f"the listing uses {word}, which unrace does not expand; scan the assembled code object"
            )
            self.skip_until = _SKIPPED.get(word)
        elif word in _DATA and self.program.instructions and self.program.instructions[-1].falls:
            if self.program.instructions[-1].opcode not in PADDING or encoding:
                self._instruction(code, encoding, number)
        else:
            self.skip_until = _SKIPPED.get(".debug_" if word == ".section" and ".debug_" in code else word)
