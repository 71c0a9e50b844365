"""Carrying an edit of a file's text back to its bytes, so that a diff shows the edit and nothing else."""

import json
import re
from difflib import SequenceMatcher


def with_edits(data: bytes, old: str, new: str) -> bytes:
    """`data`, which `reading.decode` read as `old`, changed in just the lines where `new` differs."""
    encoding = json.detect_encoding(data).removesuffix("-sig")
    if encoding in ("utf-16", "utf-32"):  # Naming the byte order keeps the mark as a character.
        encoding += "-le" if data[0] == 0xFF else "-be"
    errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
    text = data.decode(encoding, errors)
    mark = "\ufeff" * text.startswith("\ufeff")
    pieces = re.split(r"(\r\n|\r|\n)", text.removeprefix(mark))
    ends = [*pieces[1::2], ""]
    kept = [line + end for line, end in zip(pieces[::2], ends, strict=True)]
    new_lines, written = new.split("\n"), [mark]
    for change, start, stop, first, last in SequenceMatcher(None, old.split("\n"), new_lines).get_opcodes():
        end = ends[max(start - 1, 0)] or "\n"
        if change == "equal":
            written += kept[start:stop]
        else:
            written += [new_lines[at] + end * (at < len(new_lines) - 1) for at in range(first, last)]
    return "".join(written).encode(encoding, errors)
