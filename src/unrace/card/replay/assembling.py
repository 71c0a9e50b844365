"""From PTX to something that the driver loads."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from unrace.binaries import tools
from unrace.isa.ptx.syntax import Module
from unrace.model.errors import ToolError
from unrace.scanner.assembly import assemblers

_NEWEST_KNOWN = re.compile(r"current version is '([\d.]+)'")
_VERSION = re.compile(r"^(\s*\.version\s+)[\d.]+", re.MULTILINE)


def assemble(ptx: str, kernel: str, arch: str, options: Sequence[str] = ()) -> bytes:
    """A cubin from the first ptxas that takes this PTX. With none, the text, for the driver to compile."""
    found = assemblers(Module("", ptx)) or ([tools.require("ptxas")] if options else [])
    attempts, complaints = [(ptxas, ptx) for ptxas in found], list[ToolError]()
    with tempfile.TemporaryDirectory(prefix="unrace-") as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        for ptxas, text in attempts:
            source.write_text(text, encoding="ascii", errors="replace")
            try:
                tools.run([ptxas, f"-arch={arch}", "-e", kernel, *options, source, "-o", cubin])
                return cubin.read_bytes()
            except ToolError as error:
                complaints.append(error)
                # PTX often states a newer version than it needs. That is the last thing to try.
                if text is ptx and (known := _NEWEST_KNOWN.search(str(error))):
                    attempts.append((ptxas, _VERSION.sub(rf"\g<1>{known[1]}", ptx, count=1)))
    if complaints:
        raise complaints[0]
    return ptx.encode("ascii", errors="replace")


def arch_for(target: str, card: str) -> str:
    """What to assemble PTX written for `target` as, to run on `card`."""
    number, card_number = int(target[3:].rstrip("af")), int(card[3:])
    runs = {"a": number == card_number, "f": number // 10 == card_number // 10}.get(target[-1], True)
    if not runs or number > card_number:
        raise ToolError(f"the kernel is for {target}, and this GPU is {card}")
    return card + target[-1] if target[-1] in "af" else card
