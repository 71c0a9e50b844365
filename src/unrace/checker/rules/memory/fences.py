"""Memory fences and proxy fences."""

from unrace.interpreter.instructions.registers import lower_undecided
from unrace.interpreter.instructions.tensor_maps import lower_acquire
from unrace.interpreter.lanes import Lanes
from unrace.interpreter.lowering import Lowering
from unrace.ordering.events import Event, MemoryFence, ProxyFence, Space
from unrace.ptx.syntax import Instruction


def lower_fence(lowering: Lowering, instruction: Instruction) -> None:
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
