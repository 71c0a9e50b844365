"""PTX text to a `Module`. It reads a statement at a time and keeps unknown opcodes for others to judge."""

import re
from dataclasses import dataclass, field, replace
from functools import lru_cache

from unrace.ir.operands import Location
from unrace.isa.ptx.declarations import SPACES, parse_header, parse_variables
from unrace.isa.ptx.lines import Frames, LineTable
from unrace.isa.ptx.operands import NAME, parse_operands, rename
from unrace.isa.ptx.syntax import Function, Instruction, Module
from unrace.model.errors import InputError

MAX_TEXT_BYTES = 64 << 20
MAX_NESTING = 128

_ASSEMBLY_MARKS = {"// begin inline asm": "\x01", "// end inline asm": "\x02"}
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|"[^"\n]*"|/\*.*?(?:\*/|\Z)', re.DOTALL)
_STATEMENT = re.compile(
    rf"""\s*+(?:
      (?P<label>{NAME})\s*:(?!:)
    | (?P<instruction>(?:@\s*(?P<not>!?)\s*(?P<guard>{NAME})\s+)?
        (?P<opcode>[a-z][\w.:]*+(?:\s++\.[A-Za-z][\w.:]*+)*+)(?P<operands>[^;\x01\x02]*+);)
    | (?P<loc>\.loc\s[^\n]*)
    | (?P<mark>[{{}};\x01\x02])
    | (?P<setting>\.(?P<key>version|target|address_size)\s+(?P<value>[\w.]+)(?:\s*,\s*\w+)*)
    | (?P<ignored>\.file\s[^\n]*|\.section\s[^{{]*+\{{[^}}]*+\}}
        |\.(?:pragma|alias)\s[^;]*;|@@DWARF[^\n]*|\#[^\n]*)
    | (?P<header>(?:\.(?:visible|weak|extern)\s+)*\.(?:entry|func)\b(?:\.pragma[^;]*;|[^{{;])*+[{{;])
    | (?P<directive>\.[^;]*+;)
    | (?P<end>\Z)
    )""",
    re.VERBOSE,
)


@lru_cache(maxsize=2)
def parse(text: str, name: str = "<ptx>") -> Module:
    """Callers share the result, so they must not change it."""
    if len(text) > MAX_TEXT_BYTES:
        raise InputError(f"{name} is over the limit of {MAX_TEXT_BYTES >> 20} MiB of PTX")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip("\0")
    if not text.strip():
        raise InputError(f"{name} is empty")
    if re.search("[\0-\2]", text):
        raise InputError(f"{name} is a binary file, not PTX text")
    return _Parser(Module(name, text)).parse()


def _blank(match: re.Match[str]) -> str:
    """Comments and strings become spaces of the same length, so offsets and lines stay as they are."""
    found = match[0]
    if found[1] == "*":
        return re.sub(r"[^\n]", " ", found)
    return _ASSEMBLY_MARKS.get(found, " ").ljust(len(found))


@dataclass
class _Scope:
    first_instruction: int
    names: list[str] = field(default_factory=list)


class _Parser:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.code = _COMMENT_OR_STRING.sub(_blank, module.text)
        self.table = LineTable(module.text)
        self.function: Function | None = None
        self.scopes: list[_Scope] = []
        self.scope_count = 0
        self.line = 1
        self.frames: Frames | None = None
        self.in_assembly = False
        self.last_label = ""
        self.located: list[tuple[Instruction, Frames, bool]] = []

    def parse(self) -> Module:
        try:
            self._read_statements()
        except ValueError as error:
            raise InputError(f"{self.module.name}:{self.line}: {error}") from None
        if not self.module.version or not self.module.target:
            raise InputError(f"{self.module.name} is not PTX: it has no .version and .target lines")
        for instruction, frames, in_assembly in self.located:
            instruction.location = self.table.users_line(frames, in_assembly)
        return self.module

    def _read_statements(self) -> None:
        position = counted = 0
        while match := _STATEMENT.match(self.code, position):
            kind = match.lastgroup or "end"
            self.line += self.code.count("\n", counted, match.start(kind))
            counted, position = match.start(kind), match.end()
            if kind == "end":
                if self.function:
                    raise ValueError(f"the file ends inside {self.function.name}; is it truncated?")
                return
            if kind != "ignored":
                getattr(self, "_" + kind)(match)
        rest = self.code[position:].lstrip()
        self.line += self.code.count("\n", counted, len(self.code) - len(rest))
        hint = "" if ";" in rest else "; is the file truncated?" if self.module.version else "; is this PTX?"
        raise ValueError(f"cannot read {rest.splitlines()[0][:60].strip()!r}{hint}")

    def _current(self, what: str) -> Function:
        if self.function is None:
            raise ValueError(f"{what[:40]!r} stands outside any function; is this PTX?")
        return self.function

    def _instruction(self, match: re.Match[str]) -> None:
        opcode = "".join(match["opcode"].split())
        function = self._current(opcode)
        operands = parse_operands(match["operands"].strip(), "d" if opcode.endswith("f64") else "f")
        instruction = Instruction(
            opcode,
            tuple(opcode.split(".")),
            operands,
            match["guard"],
            bool(match["not"]),
            self.line,
            Location(self.module.name, self.line),
            match.span("instruction"),
        )
        function.body.append(instruction)
        if self.frames:
            self.located.append((instruction, self.frames, self.in_assembly))

    def _label(self, match: re.Match[str]) -> None:
        function = self._current(match["label"])
        self.last_label = self._declare(match["label"])
        if self.last_label in function.labels:
            raise ValueError(f"the label {match['label']} is defined twice")
        function.labels[self.last_label] = len(function.body)

    def _loc(self, match: re.Match[str]) -> None:
        # Inside inline assembly LLVM counts the string's lines on from the caller's, which names no source.
        if not self.in_assembly:
            self.frames = self.table.read(self.module.text[slice(*match.span("loc"))]) or self.frames

    def _setting(self, match: re.Match[str]) -> None:
        if match["key"] != "address_size":
            setattr(self.module, match["key"], match["value"])

    def _header(self, match: re.Match[str]) -> None:
        if self.function:
            raise ValueError(f"a function begins inside {self.function.name}")
        if match["header"].endswith("{"):
            self.function = parse_header(match["header"], self.line)
            self.function.body_start = match.end()
            self.scopes = [_Scope(0)]
            self.frames = None

    def _directive(self, match: re.Match[str]) -> None:
        text = match["directive"][:-1]
        if text.startswith(".branchtargets"):
            targets = re.findall(NAME, text.removeprefix(".branchtargets"))
            self._current(text).branch_tables[self.last_label] = tuple(targets)
        elif not text.startswith((".callprototype", ".calltargets", ".tex ")):
            if not re.search(rf"\.(?:{'|'.join(SPACES)})\b", text):
                raise ValueError(f"unknown directive {text.split()[0][:40]!r}")
            for variable in parse_variables(text, expand_registers=len(self.scopes) > 1):
                name = self._declare(variable.name)
                if variable.space != "reg":
                    (self.function or self.module).variables[name] = replace(variable, name=name)

    def _mark(self, match: re.Match[str]) -> None:
        mark = match["mark"]
        if mark == "{":
            if len(self.scopes) >= MAX_NESTING:
                raise ValueError(f"scopes nest deeper than the limit of {MAX_NESTING}")
            self.scopes.append(_Scope(len(self._current(mark).body)))
        elif mark == "}":
            self._close_scope(self._current(mark))
        elif mark != ";":
            self.in_assembly = mark == "\x01"

    def _declare(self, name: str) -> str:
        """The name made unique, if an inner scope declares it."""
        if len(self.scopes) <= 1:
            return name
        self.scope_count += 1
        self.scopes[-1].names.append(f"{name}#{self.scope_count}")
        return self.scopes[-1].names[-1]

    def _close_scope(self, function: Function) -> None:
        scope = self.scopes.pop()
        names = {unique.partition("#")[0]: unique for unique in scope.names}
        for instruction in function.body[scope.first_instruction :] if names else ():
            instruction.operands = tuple(rename(operand, names) for operand in instruction.operands)
            instruction.guard = instruction.guard and names.get(instruction.guard, instruction.guard)
        for table in function.branch_tables.keys() & names.values():
            function.branch_tables[table] = tuple(
                names.get(name, name) for name in function.branch_tables[table]
            )
        if not self.scopes:
            self.module.functions[function.name] = function
            self.function = None
