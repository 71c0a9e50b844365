"""Tolerances for accesses that are in order, but have no proxy fence between them.

Rule: an access in the async proxy needs `fence.proxy.async` after any ordinary access to the same bytes
(PTX ISA 8.6, 9.7.9.25.2). Both patterns here have corrupted data in some kernels, so neither is ever silent.
"""

from itertools import islice

from unrace.checker.judging.cases import Case, Evidence
from unrace.checker.judging.tolerances import history
from unrace.checker.judging.tolerances.tolerance import tolerance
from unrace.ir import ops
from unrace.ir.ops import Op
from unrace.ordering.events import Done

_ARRIVALS = (ops.NamedBarrier, ops.WarpBarrier, ops.ClusterArrive, ops.ClusterWait, ops.MbarrierArrive)


@tolerance(
    "missing-proxy-fence",
    outcome="warning",
    source="CUTLASS's `cp.async` GEMMs for sm_90 and sm_100, and Triton 3.6",
    twin="The first is an ordinary store",
    code="missing-proxy-fence-after-copy",
)
def copy_then_async_read(case: Case) -> bool:
    """The first is a `cp.async` that has been waited for, and the second is ordered after that wait."""
    return case.first.kind.writes and case.first.kind.done == Done.COPY_GROUP


@tolerance(
    "missing-proxy-fence",
    outcome="note",
    source="The scale reads of DeepGEMM's sm_90 FP8 GEMM",
    twin="The value is still unused at the release, which is a warning",
    code="missing-proxy-fence-after-read",
)
def finished_read_then_async_write(case: Case) -> bool:
    """The first is a read whose value is used before its thread next arrives anywhere, or whose threads have
    since passed two numbered barriers."""
    first = case.first
    return not first.kind.writes and (
        case.evidence.once(_is_used_before_release, first.origin)
        or history.passed_two_barriers(case.fault, first)
    )


@tolerance(
    "missing-proxy-fence",
    outcome="warning",
    source="CUTLASS's sm_90 GEMM with A in registers",
    twin="The first is a store that nothing has read back",
    code="missing-proxy-fence-after-read",
)
def read_then_async_write(case: Case) -> bool:
    """The first is a read, and the asynchronous write is ordered after it. A store whose every byte has been
    read back before that write counts as that read."""
    return not case.first.kind.writes


def _is_used_before_release(evidence: Evidence, load: Op) -> bool:
    loaded = set(load.results)
    for op in islice(evidence.kernel.program.body, evidence.position(load) + 1, None):
        if not loaded.isdisjoint(op.sources):
            if not isinstance(op, ops.Move):
                return True
            loaded.update(op.results)
        elif isinstance(op, _ARRIVALS):
            return False
    return False
