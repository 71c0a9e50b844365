"""`s_waitcnt` as commits and waits (CDNA3 and CDNA4 guides, 4.4), and the cache operations as fences.

Each instruction that a counter counts closes a group of its own. Only accesses to LDS need this: a load's
registers are left to the machine-code rules, and a workgroup's waves reach global memory in order, through
one cache. An LDS access that is always waited for before a barrier or a load into LDS finishes at once.
"""

from unrace.ir import ops
from unrace.isa.amd.opcodes import MAX_LGKMCNT, Kind
from unrace.isa.amd.translation.definitions import Definitions
from unrace.isa.amd.translation.registers import Step


class Counters:
    """`queued` holds the LDS instructions that may be in flight when it matters."""

    def __init__(self, definitions: Definitions, flat_reaches_lds: bool) -> None:
        self._code = code = definitions.program.instructions
        self._definitions = definitions
        ends = [at for at, each in enumerate(code) if each.kind & (Kind.BARRIER | Kind.LOAD_TO_LDS)]
        before = definitions.leading_to(ends, lambda at: code[at].lgkm_keeps == 0)
        self.queued = {at for at in before if code[at].kind & (Kind.DS | Kind.FLAT * flat_reaches_lds)}
        if not any(code[at].kind & (Kind.LDS_READ | Kind.LDS_WRITE | Kind.FLAT) for at in self.queued):
            self.queued = set()
        self._loads_to_lds = any(code[at].kind & Kind.LOAD_TO_LDS for at in ends)
        self._counts_all = self._loads_to_lds and any(each.vm_keeps for each in code)

    def count(self, step: Step) -> None:
        """After the instruction's accesses. A flat one returns out of order, so it ages no other."""
        kind = self._code[step.position].kind
        if kind & Kind.FLAT:
            return
        if step.position in self.queued:
            step.emit(ops.Commit(ops.Queue.LDS))
        elif kind & Kind.LOAD_TO_LDS or (self._counts_all and kind & Kind.VMEM):
            step.emit(ops.Commit(ops.Queue.COPIES))

    def wait(self, step: Step) -> None:
        wait = self._code[step.position]
        if self.queued and wait.lgkm_keeps is not None:
            step.emit(ops.Drain(ops.Queue.LDS, wait.lgkm_keeps, uncommitted=not wait.lgkm_keeps))
        if self._loads_to_lds:
            if wait.vm_keeps is not None:
                step.emit(ops.Drain(ops.Queue.COPIES, wait.vm_keeps))
            step.emit(ops.WaveMeet())

    def barrier(self, step: Step) -> None:
        """It drains nothing, but a full counter has retired the oldest."""
        if len(self.queued) > MAX_LGKMCNT:
            step.emit(ops.Drain(ops.Queue.LDS, MAX_LGKMCNT))
        step.emit(ops.NamedBarrier(True, False, None, 0))

    def fence(self, step: Step) -> None:
        """`buffer_wbl2` releases and `buffer_inv` acquires (LLVM's AMDGPU guide, "Memory Model GFX942")."""
        releases = step.name == "buffer_wbl2"
        if "sc1" in step.modifiers and not (releases and self._may_overtake_a_store(step.position)):
            scope = ops.Scope.SYSTEM if "sc0" in step.modifiers else ops.Scope.GPU
            step.emit(ops.WaveMeet())
            step.emit(ops.MemoryFence(ops.Order.RELEASE if releases else ops.Order.ACQUIRE, scope))
            step.emit(ops.WaveMeet())

    def _may_overtake_a_store(self, position: int) -> bool:
        """A release is whole only if the wave waits for its stores before it next writes to memory."""
        code, definitions = self._code, self._definitions
        block = definitions.program.blocks[definitions.block_of[position]]
        flag = next((at for at in range(position + 1, block.stop) if _writes(code[at].opcode)), block[-1])
        if code[flag].vm_keeps == 0:
            return False
        return any(
            "_store_" in code[at].opcode and _writes(code[at].opcode)
            for at in definitions.leading_to([flag], lambda at: code[at].vm_keeps == 0)
        )


def _writes(opcode: str) -> bool:
    return opcode.startswith(("global", "buffer", "flat")) and ("_store_" in opcode or "_atomic_" in opcode)
