"""From PTX to something that the driver loads."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from unrace.errors import ToolError
from unrace.machine_code import tools


def assemble(ptx: str, kernel: str, arch: str, options: Sequence[str] = ()) -> bytes:
    """A cubin from the first ptxas that takes this PTX. With none, the text, for the driver to compile."""
    assemblers = tools.candidates("ptxas") or ([tools.require("ptxas")] if options else [])
    complaints = []
    with tempfile.TemporaryDirectory(prefix="unrace-") as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx, encoding="ascii", errors="replace")
        for ptxas in assemblers:
            try:
                tools.run([ptxas, f"-arch={arch}", "-e", kernel, *options, source, "-o", cubin])
                return cubin.read_bytes()
            except ToolError as error:
                complaints.append(error)
        if complaints:
            raise complaints[0]
        return source.read_bytes()


def arch_for(target: str, card: str) -> str:
    """What to assemble PTX written for `target` as, to run on `card`."""
    number, card_number = int(target[3:].rstrip("af")), int(card[3:])
    runs = {"a": number == card_number, "f": number // 10 == card_number // 10}.get(target[-1], True)
    if not runs or number > card_number:
        raise ToolError(f"the kernel is for {target}, and this GPU is {card}")
    return card + target[-1] if target[-1] in "af" else card
