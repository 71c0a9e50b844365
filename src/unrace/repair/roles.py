"""The part that an instruction plays in synchronisation, read from its opcode alone."""

from dataclasses import dataclass

from unrace.isa.ptx.syntax import Instruction


@dataclass(frozen=True)
class GroupKind:
    """Asynchronous operations that a thread commits in groups, and waits for by count."""

    commit: str
    wait: str

    def is_commit(self, instruction: Instruction) -> bool:
        return instruction.parts[: _stem(self.commit)] == tuple(self.commit.split("."))[: _stem(self.commit)]

    def is_wait(self, instruction: Instruction) -> bool:
        return instruction.parts[: _stem(self.wait)] == tuple(self.wait.split("."))[: _stem(self.wait)]


def _stem(opcode: str) -> int:
    return opcode.partition("_group")[0].count(".") + 1


WGMMA = GroupKind("wgmma.commit_group.sync.aligned", "wgmma.wait_group.sync.aligned")
COPY = GroupKind("cp.async.commit_group", "cp.async.wait_group")
BULK = GroupKind("cp.async.bulk.commit_group", "cp.async.bulk.wait_group")


def group_kind(instruction: Instruction) -> GroupKind | None:
    if instruction.opcode.startswith("wgmma.mma_async"):
        return WGMMA
    if instruction.opcode.startswith(("cp.async.ca", "cp.async.cg")):
        return COPY
    return BULK if "bulk_group" in instruction.parts else None


def is_cta_barrier(instruction: Instruction) -> bool:
    """`bar` or `barrier` on one of the CTA's sixteen, whether it blocks or only arrives."""
    return instruction.parts[0] in ("bar", "barrier") and not {"warp", "cluster"} & set(instruction.parts)


def is_poll(instruction: Instruction) -> bool:
    return instruction.opcode.startswith(("mbarrier.try_wait", "mbarrier.test_wait"))


def is_release(instruction: Instruction) -> bool:
    """Whether it tells other threads that this one has come this far."""
    arrivals = ("mbarrier.arrive", "barrier.cluster.arrive", "bar.warp", "cp.async.mbarrier")
    return is_cta_barrier(instruction) or instruction.opcode.startswith(arrivals)


def is_acquire(instruction: Instruction) -> bool:
    """Whether it waits for other threads."""
    blocks = is_cta_barrier(instruction) and "arrive" not in instruction.parts
    return (
        blocks or is_poll(instruction) or instruction.opcode.startswith(("barrier.cluster.wait", "bar.warp"))
    )


def is_exit(instruction: Instruction) -> bool:
    return instruction.parts[0] in ("ret", "exit")


def is_group_wait(instruction: Instruction) -> bool:
    return "wait_group" in instruction.parts or "wait_all" in instruction.parts


def pending_groups(wait: Instruction) -> int:
    """How many groups a wait lets stay in flight."""
    return wait.operands[0] if wait.operands and isinstance(wait.operands[0], int) else 0


def is_proxy_fence(instruction: Instruction) -> bool:
    return instruction.opcode.startswith("fence.proxy.async")


def state_space(instruction: Instruction) -> str | None:
    """The first state space that an opcode names, without a `::cta`."""
    spaces = (part.removesuffix("::cta") for part in instruction.parts)
    return next((each for each in spaces if each in ("shared", "shared::cluster", "global", "local")), None)


def is_plain_access(instruction: Instruction) -> bool:
    """A load or store that orders nothing and that no other thread can be waiting for."""
    strong = {"volatile", "relaxed", "acquire", "release", "mmio", "async", "bulk", "cv"}
    return instruction.parts[0] in ("ld", "st") and not strong & set(instruction.parts)


def is_arithmetic(instruction: Instruction) -> bool:
    """Whether it only computes registers from registers. An opcode that is not listed does not."""
    return instruction.parts[0] in _ARITHMETIC or instruction.opcode.startswith("ld.param")


_ARITHMETIC = frozenset(
    """abs add and bfe bfi brev clz cvt cvta div ex2 fma lg2 lop3 mad mapa max min mov mul neg not or popc
    prmt rcp rem rsqrt selp set setp shf shl shr sqrt sub tanh xor""".split()  # noqa: SIM905
)
