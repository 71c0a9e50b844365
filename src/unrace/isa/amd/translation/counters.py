"""`s_waitcnt` as commits and waits (CDNA3 and CDNA4 guides, 4.4), and the cache operations as fences.

Each instruction that a counter counts closes a group of its own. Only accesses to LDS need this: a load's
registers are left to the machine-code rules, and a workgroup's waves reach global memory in order, through
one cache. An LDS access that is always waited for before a barrier or a load into LDS finishes at once.
"""

from unrace.ir import ops
from unrace.isa.amd import write_backs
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
        self._writes_through = any(write_backs.is_store(each) and write_backs.signals(each) for each in code)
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
        if (
            self._writes_through and wait.vm_keeps == 0
        ):  # Accesses with sc1 pass the caches, and need no more.
            fence = ops.MemoryFence(ops.Order.ACQ_REL, ops.Scope.GPU, sequential=True)
            fence.leaves_stores = fence.only_waits = True
            _for_the_wave(step, fence)

    def barrier(self, step: Step) -> None:
        """It drains nothing, but a full counter has retired the oldest."""
        if len(self.queued) > MAX_LGKMCNT:
            step.emit(ops.Drain(ops.Queue.LDS, MAX_LGKMCNT))
        step.emit(ops.NamedBarrier(True, False, None, 0))

    def fence(self, step: Step) -> None:
        """`buffer_wbl2` releases and `buffer_inv` acquires (LLVM's AMDGPU guide, "Memory Model GFX942").

        They act on caches that the whole workgroup uses, so a barrier may stand between one and the flag.
        """
        if "sc1" not in step.modifiers:
            return
        scope = ops.Scope.SYSTEM if "sc0" in step.modifiers else ops.Scope.GPU
        fence = ops.MemoryFence(ops.Order.ACQUIRE, scope, sequential=True)
        if step.name == "buffer_wbl2":
            program, position = self._definitions.program, step.position
            early = write_backs.before_it_ends(program, position)
            fence.order, fence.leaves_stores = ops.Order.RELEASE, any(map(self._signals, early))
            fence.sequential = not any(self._code[at].kind & Kind.BARRIER for at in early)
            if fence.leaves_stores and self._may_overtake_a_store(position):
                return
        _for_the_wave(step, fence)

    def _signals(self, position: int) -> bool:
        return write_backs.signals(self._code[position])

    def _may_overtake_a_store(self, position: int) -> bool:
        unwaited = self._definitions.leading_to([position], lambda at: self._code[at].vm_keeps == 0)
        return any(write_backs.is_store(self._code[at]) for at in unwaited)


def _for_the_wave(step: Step, fence: ops.MemoryFence) -> None:
    for op in (ops.WaveMeet(), fence, ops.WaveMeet()):
        step.emit(op)
