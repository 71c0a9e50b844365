"""The names that a CUDA C++ kernel gives its parameters. PTX only numbers them."""

import re
from collections.abc import Iterator

from unrace.isa.ptx.parser import parse
from unrace.model.errors import InputError
from unrace.plumbing.names import function_name
from unrace.plumbing.reading import read_text

_NOT_CODE = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_DECLARATOR = re.compile(r"[\w>*&]\s*?[\s*&>]\(?\*?\s*([A-Za-z_]\w*)\)?\s*(?:\[[^\]]*\]\s*)*$")
_NO_NAME = {
    "const",
    "volatile",
    "__restrict__",
    "int",
    "long",
    "short",
    "char",
    "float",
    "double",
    "unsigned",
}


def parameter_names(ptx: str, kernel: str, ptx_name: str) -> tuple[str, ...]:
    """Read from the definition that the line table points to. Empty if a macro or a pack hides them."""
    try:
        function = parse(ptx, ptx_name).functions[kernel]
        start = re.search(rf"\.entry\s+{re.escape(kernel)}\b.*?\.loc\s+(\d+)\s+(\d+)", ptx, re.DOTALL)
        file = start and re.search(rf'\.file\s+{start[1]}\s+"((?:\\.|[^"\\])*)"', ptx)
        if not start or not file:
            return ()
        source = read_text(re.sub(r"\\(.)", r"\1", file[1]))
    except (InputError, KeyError):
        return ()
    code = _NOT_CODE.sub(lambda found: "\n" * found[0].count("\n") or " ", source)
    short_name = function_name(kernel)[0].rpartition("::")[2]
    uses = re.finditer(rf"\b{re.escape(short_name)}\s*\(", code)
    nearest = min(
        uses, key=lambda use: abs(code.count("\n", 0, use.start()) + 1 - int(start[2])), default=None
    )
    declared = list(_declarations(code, nearest.end())) if nearest else []
    if len(declared) != len(function.params) or any("..." in each for each in declared):
        return ()
    return tuple(_name(each) or str(position) for position, each in enumerate(declared))


def _declarations(code: str, start: int) -> Iterator[str]:
    """The pieces between the commas of the list that opens just before `start`."""
    depth = 0
    for mark in re.compile(r"[(<\[{,}\]>)]").finditer(code, start):
        if depth == 0 and mark[0] in ",)":
            yield code[start : mark.start()]
            if mark[0] == ")":
                return
            start = mark.end()
        elif mark[0] != ",":
            depth += 1 if mark[0] in "(<[{" else -1


def _name(declaration: str) -> str:
    found = _DECLARATOR.search(declaration.partition("=")[0].strip())
    return found[1] if found and found[1] not in _NO_NAME else ""
