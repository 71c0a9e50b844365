"""Every tolerance, in the order in which they are tried. docs/tolerances.md is written from this table.

To add one, write its condition, name it here, and give it a pair of kernels in test_tolerances.py.
"""

from unrace.checker.judging.cases import Case
from unrace.checker.judging.tolerances import barriers, exits, proxies, races
from unrace.checker.judging.tolerances.tolerance import Tolerance

TOLERANCES = (
    barriers.init_by_many_threads,
    barriers.commit_after_inval,
    barriers.use_after_own_warps_init,
    barriers.init_before_relaxed_barrier,
    barriers.barrier_without_waiters,
    races.own_tensor_store_loaded,
    races.tensor_store_already_loaded,
    races.distinct_tickets,
    races.equal_values,
    races.butterfly_reduction,
    races.spare_read,
    races.guess_for_a_swap,
    races.flag_not_acquired,
    races.mbarrier_of_narrow_scope,
    races.counter_after_bulk_store,
    races.flag_for_other_data,
    races.relaxed_barrier_in_one_cta,
    races.copies_never_read,
    races.unused_mma_rows,
    proxies.copy_then_async_read,
    proxies.finished_read_then_async_write,
    proxies.read_then_async_write,
    exits.paired_allocation_at_start,
    exits.exit_before_peers_commit,
    exits.exit_after_peers_answer,
    exits.exit_with_bulk_store,
    exits.exit_with_bulk_load,
    exits.exit_with_own_work,
)


def first_that_holds(case: Case, code: str) -> Tolerance | None:
    return next((each for each in TOLERANCES if code in each.excuses and each.holds(case)), None)
