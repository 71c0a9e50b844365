"""From PTX to something that the driver loads."""

from collections.abc import Sequence

from unrace.binaries import ptxas
from unrace.model.errors import ToolError


def assemble(ptx: str, kernel: str, arch: str, options: Sequence[str] = ()) -> bytes:
    """A cubin from the first ptxas that takes this PTX. With none, the text, for the driver to compile."""
    if options or ptxas.assemblers(ptx):
        return ptxas.assemble(ptx, [f"-arch={arch}", "-e", kernel, *options]).cubin
    return ptx.encode("ascii", errors="replace")


def arch_for(target: str, card: str) -> str:
    """What to assemble PTX written for `target` as, to run on `card`."""
    number, card_number = int(target[3:].rstrip("af")), int(card[3:])
    runs = {"a": number == card_number, "f": number // 10 == card_number // 10}.get(target[-1], True)
    if not runs or number > card_number:
        raise ToolError(f"the kernel is for {target}, and this GPU is {card}")
    return card + target[-1] if target[-1] in "af" else card
