"""The catalogue of finding codes. Each TOML file here holds one family, a table for each code."""

import difflib
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from unrace.model.errors import InputError

Kind = Literal["race", "hang", "nondeterminism", "misuse"]
Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Code:
    """What a finding means. `broken` and `fixed` are short examples that differ by one step."""

    name: str
    kind: Kind
    severity: Severity
    title: str
    explanation: str
    help: str
    broken: str
    fixed: str


@cache
def catalogue() -> dict[str, Code]:
    return {
        name: Code(name, **fields)
        for path in sorted(Path(__file__).parent.glob("*.toml"))
        for name, fields in tomllib.loads(path.read_text(encoding="utf-8")).items()
    }


def lookup(name: str) -> Code:
    if name not in catalogue():
        close = difflib.get_close_matches(name, catalogue())
        hint = f"; did you mean {' or '.join(close)}?" if close else "; `unrace explain` lists them"
        raise InputError(f"there is no finding code {name!r}{hint}")
    return catalogue()[name]
