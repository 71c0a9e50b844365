"""Write tolerances.md from the table of tolerances: `python docs/generate_tolerances.py`."""

import textwrap
from pathlib import Path

from unrace.checker.judging.tolerances.table import TOLERANCES
from unrace.checker.judging.tolerances.tolerance import Tolerance

INTRODUCTION = """\
# Tolerances

A fault by the PTX manual is an error, unless one of these holds for those very accesses and threads. Each
is either shown unable to change a result, or is something that production kernels rely on. They are tried in
this order. A finding names its tolerance, and `--strict` makes a warning fail the check.

`python docs/generate_tolerances.py` writes this page from `src/unrace/checker/judging/tolerances`. Each has a
kernel that it excuses and a twin that it does not in `tests/checker/judging/test_tolerances.py`.

| Tolerance | Leaves | Relied on by |
|---|---|---|
"""
OUTCOMES = {"warning": "a warning", "note": "a note", "silent": "nothing"}


def summary(tolerance: Tolerance) -> str:
    name = tolerance.name
    return f"| [`{name}`](#{name}) | {OUTCOMES[tolerance.outcome]} | {tolerance.source} |\n"


def section(tolerance: Tolerance) -> str:
    codes = ", ".join(f"[`{code}`](codes.md#{code})" for code in tolerance.excuses)
    renamed = f", `{tolerance.code}`" if tolerance.code and isinstance(tolerance.code, str) else ""
    facts = [
        f"- Excuses: {codes}.",
        f"- Leaves: {OUTCOMES[tolerance.outcome]}{renamed}.",
        f"- Not excused: {tolerance.twin[0].lower()}{tolerance.twin[1:]}.",
    ]
    condition = textwrap.fill(tolerance.condition, 120, break_on_hyphens=False)
    return "\n".join(["", f"## {tolerance.name}", "", condition, "", *facts, ""])


def page() -> str:
    return INTRODUCTION + "".join(map(summary, TOLERANCES)) + "".join(map(section, TOLERANCES))


if __name__ == "__main__":
    Path(__file__).with_name("tolerances.md").write_text(page(), encoding="utf-8")
