"""How findings name threads and instructions."""

from collections.abc import Iterable
from itertools import groupby

from unrace.checker.kernel import Kernel
from unrace.checker.outcomes import Run
from unrace.model.cards import nearest_card
from unrace.model.threads import WARP, members, rounded_out, warps_of

_MAX_RANGES = 6


def ranges(numbers: Iterable[int]) -> str:
    """`0-3, 8 and 9`."""
    pieces: list[str] = []
    for _, run in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        found = [number for _, number in run]
        pieces += [f"{found[0]}-{found[-1]}"] if len(found) > 2 else map(str, found)
    if len(pieces) > _MAX_RANGES:
        pieces[_MAX_RANGES - 1 :] = ["others"]
    return " and ".join(filter(None, [", ".join(pieces[:-1]), *pieces[-1:]]))


def counted(noun: str, numbers: Iterable[int]) -> str:
    """`warp 4`, or `warps 0-3`."""
    distinct = set(numbers)
    return f"{noun}{'s' * (len(distinct) != 1)} {ranges(distinct)}"


def warps(kernel: Kernel, mask: int) -> tuple[int, ...]:
    """On AMD, the waves."""
    per_unit = _width(kernel) // WARP
    return tuple(dict.fromkeys(warp // per_unit for warp in warps_of(mask)))


def names_warps(mask: int) -> bool:
    """A few threads are named one by one instead."""
    return rounded_out(mask, WARP) == mask or mask.bit_count() > 4


def threads(kernel: Kernel, mask: int) -> str:
    return units(kernel, mask) if names_warps(mask) else counted("thread", members(mask).tolist())


def units(kernel: Kernel, mask: int) -> str:
    return counted("warp" if _width(kernel) == WARP else "wave", warps(kernel, mask))


def _width(kernel: Kernel) -> int:
    return nearest_card(kernel.arch).warp_size


def of_cta(run: Run, cta: int) -> str:
    """Nothing where a run has only the first CTA."""
    is_typical = run.cta_numbers[cta] == 0 and len(run.cta_numbers) == 1
    return "" if is_typical else f" of CTA {run.cta_numbers[cta]}"


def opcode(full: str) -> str:
    """An MMA's shape and types, and a copy's completion mechanism, say nothing about order."""
    parts = full.split(".")
    if parts[0] in ("wgmma", "tcgen05", "wmma", "tensormap", "clusterlaunchcontrol"):
        return ".".join(parts[:2])
    dropped = ("mbarrier::", "L2::", "L1::", "bulk_group", "aligned", "m8n8")
    return ".".join(part for part in parts if not part.startswith(dropped))
