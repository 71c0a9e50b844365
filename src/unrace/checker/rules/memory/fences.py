"""Memory fences and proxy fences."""

from unrace.checker.rules.asynchronous.tensor_maps import lower_acquire
from unrace.checker.rules.registers import lower_undecided
from unrace.checker.simt.lanes import Lanes
from unrace.checker.slicing.lowering import Lowering
from unrace.ir.ops import Op
from unrace.ordering.events import Event, MemoryFence, ProxyFence, Space


def lower_fence(lowering: Lowering, instruction: Op) -> None:
    machine, parts = lowering.machine, instruction.parts
    if "proxy" not in parts:
        fields = int("cta" not in parts), "mbarrier_init" in parts
        lowering.emit(
            lambda lanes: [] if lanes.maybe else [machine.event(MemoryFence, instruction, lanes, *fields)]
        )
        return
    proxy = parts[2].partition("::")[0]
    spaces: tuple[Space, ...]
    if proxy == "tensormap" and "acquire" in parts:
        lower_acquire(lowering, instruction)
        return
    if proxy == "tensormap":
        spaces = (Space.MAPS,)
    elif proxy == "async":
        only_shared = "shared" in instruction.opcode
        spaces = (
            (Space.SHARED,)
            if only_shared
            else (Space.GLOBAL,)
            if "global" in parts
            else (Space.SHARED, Space.GLOBAL)
        )
    elif proxy == "alias":
        return
    else:
        lower_undecided(lowering, f"there is no rule for the instruction {instruction.opcode}")
        return

    def build(lanes: Lanes) -> list[Event]:
        return [machine.event(ProxyFence, instruction, lanes, spaces, lanes.maybe)]

    lowering.emit(build)
