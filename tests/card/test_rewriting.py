"""Plans and rewrites. The checker is the judge of whether a rewrite keeps a correct kernel correct."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import unrace
from unrace import Launch
from unrace.card.actions import Action, Threads
from unrace.card.forcing.deferral import can_defer
from unrace.card.forcing.plans import plans_for, smaller_plans
from unrace.card.forcing.rewriting import rewrite
from unrace.card.replay.assembling import assemble
from unrace.card.stressing.launches import smaller_grids
from unrace.checker.launch_check import check_launch
from unrace.isa.ptx.geometry import resolve
from unrace.repair.listing import Listing


def case(root, name, **options):
    return resolve(unrace.load_launch(root / f"tests/cases/ptx/{name}.ptx", **options))


def shared_operand(root, release):
    return case(root, f"shared-operand-triton{release}", grid=1, smem=24576, args={3: 3})


def deferring(listing, opcode, threads=Threads(warps=0xF0)):  # noqa: B008
    at = [
        each
        for index, each in enumerate(listing.body)
        if each.opcode.startswith(opcode) and can_defer(listing, index)
    ][-1]
    return (Action("defer", at.ptx_line, at.opcode, threads, 1000),)


def opcodes(ptx, *wanted):
    found = [each.opcode for each in Listing(ptx).body if each.opcode.startswith(wanted)]
    return [next(each for each in wanted if opcode.startswith(each)) for opcode in found]


def test_the_first_plan_issues_the_wgmma_below_the_barrier_that_hides_the_race(root):
    launch = shared_operand(root, "3.6.0")
    listing = Listing(launch.ptx)
    plan = plans_for(check_launch(launch).errors[0], launch, listing)[0]
    assert [(action.verb, action.opcode[:9]) for action in plan] == [("defer", "wgmma.mma")]
    order = opcodes(rewrite(listing, plan), "bar.sync", "nanosleep", "wgmma.mma", "cp.async.cg")
    assert order[-9:-1] == ["bar.sync", "nanosleep", *["wgmma.mma"] * 4, "cp.async.cg", "cp.async.cg"]


def test_a_missing_fence_is_crowded_before_it_is_delayed(root):
    launch = case(root, "matmul-sm90-fence-removed", smem=114688, args={3: 256, 4: 136})
    listing = Listing(launch.ptx)
    plans = plans_for(check_launch(launch).errors[0], launch, listing)
    assert plans[0][-1].verb.startswith("crowd") and plans[-1][-1].verb == "delay"
    for plan in {plan[-1].verb: plan for plan in plans if len(plan) > 1}.values():
        assert assemble(rewrite(listing, plan), "matmul", "sm_90a")


@pytest.mark.parametrize("opcode", ["wgmma.mma_async", "cp.async.cg", "st.shared"])
def test_deferring_keeps_a_clean_kernel_clean_and_a_race_a_race(root, opcode):
    for release, verdict in (("3.9.0", "clean"), ("3.6.0", "hazard")):
        launch = shared_operand(root, release)
        listing = Listing(launch.ptx)
        ptx = rewrite(listing, deferring(listing, opcode))
        assert check_launch(replace(launch, ptx=ptx)).verdict == verdict
    assert assemble(ptx, "shared_operand", "sm_90a")


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("name", "opcode"),
    [
        ("wgmma_wait_count", "wgmma.mma_async"),
        ("stage_released_early", "wgmma.mma_async"),
        ("copy_wait_count", "cp.async.cg"),
        ("store_wait_count", "cp.async.bulk.global"),
        ("store_awaited_by_another_lane", "cp.async.bulk.global"),
        ("lanes_exchange", "st.shared"),
        ("relaxed_arrival_carries_no_data", "st.shared"),
    ],
)
def test_deferring_keeps_a_fixed_twin_clean(name, opcode):
    from tests.twins.table import TWINS

    launch = next(each for each in TWINS if each.name == name).launch(fixed=True)
    listing = Listing(launch.ptx, name)
    ptx = rewrite(
        listing, deferring(listing, opcode, Threads(lanes=0xAAAAAAAA) if opcode[0] == "s" else Threads())
    )
    assert not check_launch(replace(launch, ptx=ptx)).errors
    assert assemble(ptx, name, "sm_90a")


def test_every_spin_wait_gets_a_trap_and_a_counted_loop_none(root):
    waiting = Listing((root / "tests/cases/ptx/recurrence-sm103-bv32-w8-s2-triton3.6.0.ptx").read_text())
    bounded = Listing(rewrite(waiting))
    polls = bounded.where(lambda each: "try_wait" in each.opcode)
    assert polls and all(
        [each.opcode.split(".")[0] for each in bounded.body[index + 3 : index + 5]] == ["trap", "bra"]
        for index in polls
    )
    counted = Listing(shared_operand(root, "3.6.0").ptx)
    assert rewrite(counted) == counted.text


ACTIONS = st.builds(
    Action,
    st.sampled_from(["delay", "defer", "crowd-shared"]),
    st.just(1),
    st.just("st"),
    st.builds(Threads, warps=st.integers(1, 2**32 - 1)),
    st.integers(0, 10**6),
)


@given(st.lists(ACTIONS, min_size=1, max_size=3))
def test_shrinking_always_makes_a_plan_smaller(actions):
    def size(plan):
        return sum(1 + (each.verb == "defer") + each.threads.warps.bit_count() + each.amount for each in plan)

    assert all(0 < size(smaller) < size(actions) for smaller in smaller_plans(tuple(actions)))


@given(st.tuples(*[st.integers(1, 40)] * 3), st.sampled_from([(1, 1, 1), (2, 1, 1), (2, 4, 1)]))
def test_grids_around_a_wave_are_whole_clusters_inside_the_launchs_own(clusters, cluster):
    grid = tuple(a * b for a, b in zip(clusters, cluster, strict=True))
    grids = smaller_grids(Launch("", grid=grid, cluster=cluster), 132)
    assert grids[0] == cluster and grid in grids
    for each in grids:
        assert all(
            side <= full and side % step == 0 for side, full, step in zip(each, grid, cluster, strict=True)
        )


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("name", "early", "first"),
    [
        ("flag_not_acquired", "ld.global.ca", "ld.relaxed"),
        ("map_not_acquired", "prefetch", "tensormap.replace"),
    ],
)
def test_a_missing_acquire_gets_a_plan_that_reads_before_the_synchronisation(name, early, first):
    from tests.twins.table import TWINS

    launch = resolve(next(each for each in TWINS if each.name == name).launch(fixed=False))
    listing = Listing(launch.ptx, name)
    plan = next(
        each for each in plans_for(check_launch(launch).errors[0], launch, listing) if each[0].verb == "warm"
    )
    ptx = rewrite(listing, plan)
    order = [
        each.opcode
        for each in Listing(ptx, name).kernel.body
        if each.opcode.startswith((early, first, "bra"))
    ]
    # It comes after the branch that picks its threads, since the address is valid for no others.
    assert order[0] == "bra" and order[1].startswith(early)
    assert assemble(ptx, name, "sm_90a")
