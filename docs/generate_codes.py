"""Write codes.md from the catalogue of finding codes: `python docs/generate_codes.py`."""

import textwrap
from pathlib import Path

from unrace.model.codes import Code, catalogue

INTRODUCTION = """\
# Finding codes

`unrace explain CODE` prints the same text. `python docs/generate_codes.py` writes this page from
`src/unrace/codes/*.toml`.

An error fails the check. A warning fails it only with `--strict`, and a note never does. The severity below
is the usual one; a finding's own can differ where its explanation says so.

| Code | Kind | Severity | Meaning |
|---|---|---|---|
"""


def summary(code: Code) -> str:
    title = code.title.replace("|", "\\|")
    return f"| [`{code.name}`](#{code.name}) | {code.kind} | {code.severity} | {title} |\n"


def section(code: Code) -> str:
    broken, fixed = (textwrap.indent(example.strip("\n"), "    ") for example in (code.broken, code.fixed))
    parts = [
        f"## {code.name}",
        code.explanation.strip(),
        "Broken:",
        broken,
        "Fixed:",
        fixed,
        f"Help: {code.help}",
    ]
    return "\n" + "\n\n".join(parts) + "\n"


def page() -> str:
    codes = catalogue().values()
    return INTRODUCTION + "".join(map(summary, codes)) + "".join(map(section, codes))


if __name__ == "__main__":
    Path(__file__).with_name("codes.md").write_text(page(), encoding="utf-8")
