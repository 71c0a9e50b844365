"""One step of a repair: an edit to the PTX, with the words that tell the author what to write."""

from dataclasses import dataclass
from enum import IntEnum

from unrace.ir.ops import Op
from unrace.repair import edits
from unrace.repair.edits import Edit


class Remedy(IntEnum):
    """Steps at one place stand in this order: finish the work, publish it, then meet the others."""

    GROUP_WAIT = 0
    MBARRIER_WAIT = 1
    TENSOR_MEMORY_WAIT = 2
    PROXY_FENCE = 3
    TENSOR_MAP_FENCE = 4
    WARP_BARRIER = 5
    BARRIER = 6
    NAMED_BARRIER = 7
    CLUSTER_BARRIER = 8


# What to write in CUDA C++, and in Triton or Gluon. For the rest the PTX itself is the advice.
_SPELLINGS = {
    Remedy.PROXY_FENCE: (
        "cuda::ptx::fence_proxy_async(), or cutlass::arch::fence_view_async_shared()",
        "fence_async_shared() in Gluon; in plain Triton the fence is the compiler's to emit, so use a "
        "release that does (3.7.1 or later) or unrace.fix_triton()",
    ),
    Remedy.WARP_BARRIER: ("__syncwarp()", "tl.debug_barrier(), or Gluon's barrier"),
    Remedy.BARRIER: ("__syncthreads()", "tl.debug_barrier(), or Gluon's barrier"),
    Remedy.NAMED_BARRIER: (
        "cutlass::arch::NamedBarrier::sync(threads, id)",
        "Gluon's barrier or an mbarrier",
    ),
    Remedy.CLUSTER_BARRIER: ("cooperative_groups::this_cluster().sync()", "Gluon's cluster arrive and wait"),
    Remedy.MBARRIER_WAIT: ("a wait on this mbarrier, with its phase", "mbarrier.wait(barrier, phase)"),
}


@dataclass(frozen=True)
class Change:
    """One change that `fix` made. `ptx_line` is in the input; `file` and `line` are in the source."""

    description: str
    advice: str
    file: str
    line: int
    ptx_line: int


@dataclass(frozen=True)
class Step:
    """`cheaper` holds steps that could take this one's place, each weaker than the one before it."""

    remedy: Remedy
    edits: tuple[Edit, ...]
    change: Change
    cheaper: tuple["Step", ...] = ()


Proposal = tuple[Step, ...]


def step(remedy: Remedy, at: Op, description: str, advice: str, *made: Edit) -> Step:
    return Step(remedy, made, Change(description, advice, *at.location, at.ptx_line))


def insertion(remedy: Remedy, at: Op, place: edits.Place, *statements: str) -> Step:
    text = " ".join(statements)
    description = f"insert `{text}` {place} {short_name(at)}"
    advice = f"add {spelling(remedy, at, text)}"
    return step(remedy, at, description, advice, Edit(at.span, place, statements))


def replacement(remedy: Remedy, at: Op, old: str, new: str, advice: str) -> Step:
    return step(remedy, at, f"change `{old}` to `{new}`", advice, edits.replacing(at, new))


def spelling(remedy: Remedy, at: Op, ptx: str) -> str:
    in_cuda, in_triton = _SPELLINGS.get(remedy, (f"the call or inline assembly that emits `{ptx}`",) * 2)
    return in_triton if at.location.file.endswith(".py") else in_cuda


def short_name(op: Op) -> str:
    """An opcode without its shapes and types."""
    return ".".join(op.opcode.split(".")[: 3 if op.opcode.startswith(("cp.", "fence.", "barrier.")) else 2])
