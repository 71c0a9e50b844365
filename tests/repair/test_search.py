"""The repair of each kind of broken twin."""

from dataclasses import replace

import pytest

import unrace
from tests.twins.table import TWINS
from unrace.card.replay.assembling import assemble
from unrace.repair.search import NoRepair, Search, edited

pytestmark = pytest.mark.nvcc


def broken(name):
    return next(each for each in TWINS if each.name == name).launch(fixed=False)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("write_after_read", "insert `bar.sync 0;` before st.shared"),
        ("lanes_exchange", "insert `bar.warp.sync 0xffffffff;`"),
        ("arrival_does_not_wait", "to `bar.sync "),
        ("copy_not_awaited", "insert `cp.async.wait_group 0;` before bar.sync"),
        ("copy_awaited_after_barrier", "move `bar.sync 0;`"),
        ("copy_wait_count", "to `cp.async.wait_group 1;`"),
        ("bulk_load_not_awaited", "insert a wait on the mbarrier"),
        ("store_source_reused", "insert `cp.async.bulk.wait_group.read 0;` before bar.sync"),
        ("wgmma_unfenced", "move `fence.proxy.async.shared::cta;`"),
        ("wgmma_shared_operand", "insert `bar.sync 0;` after wgmma.wait_group"),
        ("wgmma_wait_count", "to `wgmma.wait_group.sync.aligned 1;`"),
        ("stage_released_early", "insert `wgmma.wait_group.sync.aligned 0;` before mbarrier.arrive"),
        ("peer_read_unsynchronised", "barrier.cluster.wait;` before ld"),
        ("relaxed_arrival_carries_no_data", "to `barrier.cluster.arrive.release"),
        ("exit_under_peer_read", "barrier.cluster.wait;` before ret"),
        ("map_not_acquired", "insert `fence.proxy.tensormap::generic.acquire"),
        ("flag_before_store_lands", "to `cp.async.bulk.wait_group 0;`"),
        ("tensor_store_not_awaited", "insert `tcgen05.wait::st"),
    ],
)
def test_one_step_repairs_a_twin(name, change):
    (step,) = Search(broken(name)).run()
    assert change in step.change.description


def test_a_missing_commit_is_put_back_without_a_wait():
    launch = broken("wgmma_wait_count")
    ptx = launch.ptx.replace("wgmma.commit_group.sync.aligned;", "").replace("aligned 2;", "aligned 1;")
    (step,) = Search(replace(launch, ptx=ptx)).run()
    assert step.change.description == "insert `wgmma.commit_group.sync.aligned;` after wgmma.mma_async"


RING = """.version 8.0
.target sm_90
.address_size 64
.visible .entry ring(.param .u64 source) .reqntid 1 {
  .shared .align 16 .b8 tiles[48];
  .shared .align 8 .b8 full[24];
  .reg .b32 step, tile, word; .reg .b64 from; .reg .pred more;
  ld.param.u64 from, [source];
  .loc 1 1 0
  LOADS
  mov.u32 step, 0;
again:
  mov.u32 tile, tiles;
  mad.lo.u32 tile, step, 16, tile;
  .loc 1 2 0
  ld.shared.u32 word, [tile];
  add.u32 step, step, 1;
  setp.lt.u32 more, step, 3;
  @more bra again;
  ret;
}
.file 1 "ring.cu"
"""
LOAD = """mbarrier.init.shared::cta.b64 [full+{0}], 1;
  mbarrier.arrive.expect_tx.shared::cta.b64 _, [full+{0}], 16;
  cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tiles+{1}], [from+{1}], 16, [full+{0}];
"""


def test_a_pipeline_gets_a_wait_on_each_stage_in_turn():
    fix = unrace.fix(
        unrace.Launch(RING.replace("LOADS", "".join(LOAD.format(8 * each, 16 * each) for each in range(3))))
    )
    assert [each.description for each in fix.changes] == [
        "insert a wait on each in turn of the 3 mbarriers at full+0 before ld.shared"
    ]
    assert assemble(fix.ptx, "ring", "sm_90")


def test_accesses_in_two_branches_are_not_put_in_a_guessed_order():
    with pytest.raises(NoRepair):
        Search(broken("wrong_parity")).run()


def test_a_warning_is_repaired_only_on_request():
    launch = broken("wgmma_after_copy")
    assert unrace.fix(launch).ptx == launch.ptx
    assert not unrace.fix(launch, strict=True).after.findings


def test_a_kernel_stripped_of_its_wait_fence_and_barrier_gets_each_back_in_order():
    launch = broken("wgmma_after_copy")
    stripped = launch.ptx.replace("cp.async.wait_group 0;", "").replace("bar.sync \t0;", "")
    launch = replace(launch, ptx=stripped)
    steps = Search(launch, strict=True).run()
    text = edited(stripped, steps)
    body = text[text.index("entry wgmma_after_copy") :]
    order = [
        body.index(each) for each in ("cp.async.wait_group", "fence.proxy.async", "bar.sync", "wgmma.mma")
    ]
    assert len(steps) == 3 and order[0] < min(order[1:3]) and max(order[1:3]) < order[3]
