"""How many clusters of a launch the card holds at once. One that waits for another beyond those hangs."""

from typing import NamedTuple

from unrace.binaries import ptxas
from unrace.checker.kernel import Kernel
from unrace.model.cards import nearest_card
from unrace.model.errors import ToolError
from unrace.model.occupancy import Occupancy, occupancy
from unrace.model.targets import SHARED_START

_MOST_REGISTERS = 255


class Residency(NamedTuple):
    clusters: int
    assumption: str = ""


def residency(kernel: Kernel) -> Residency:
    """ptxas is asked for the registers only if they could decide it."""
    card, launch = nearest_card(kernel.arch), kernel.launch
    smem = 0 if kernel.arguments.assumes_shared_size else kernel.arguments.shared_end - SHARED_START

    def fitting(registers: int | None) -> Occupancy:
        size, sms = kernel.cluster_size, launch.sm_count
        return occupancy(card, kernel.threads, smem, registers=registers, cluster_size=size, sm_count=sms)

    most, limit = fitting(None), kernel.program.directives.get("maxnreg", (_MOST_REGISTERS,))[0]
    one_for_each_sm = (launch.sm_count or card.sm_count) // kernel.cluster_size
    if max(fitting(limit).clusters, one_for_each_sm) >= min(most.clusters, kernel.clusters):
        return Residency(max(most.clusters, 1))
    try:
        registers = ptxas.registers_of(launch.ptx, kernel.program.name, kernel.arch)
    except ToolError:
        return Residency(
            max(most.clusters, 1), "registers do not limit how many CTAs are resident (ptxas could not tell)"
        )
    return Residency(max(fitting(registers).clusters, 1))
