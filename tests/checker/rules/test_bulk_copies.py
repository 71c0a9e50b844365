import pytest

from tests.checker.support import check, errors
from unrace.model.launch import Buffer, TensorMap

SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
WAIT = "SPIN: mbarrier.try_wait.parity.shared.b64 %p9, [bars], 0; @!%p9 bra SPIN;"
EXPECT = "mbarrier.init.shared.b64 [bars], 1; mbarrier.arrive.expect_tx.shared.b64 _, [bars], {};".format
FILL = "st.shared.v4.b32 [tile], {%cta, %cta, %cta, %cta}; fence.proxy.async;"
DRAIN = "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
PEER = "xor.b32 %r1, %cta, 1; mov.u32 %r2, bars; mapa.shared::cluster.u32 %r3, %tile, %r1;"
PEER += "mapa.shared::cluster.u32 %r4, %r2, %r1;"
COUNTED = "mbarrier::complete_tx::bytes"
PAIR = {"threads": 1, "ctas": 2, "cluster": (2, 1, 1)}


@pytest.mark.parametrize(("barrier", "found"), [("%r4", set()), ("%r2", {"mbarrier-misuse"})])
@pytest.mark.parametrize(
    "copy",
    [
        f"st.async.shared::cluster.{COUNTED}.v4.b32 [%r3+16], {{1, 2, 3, 4}}",
        f"cp.async.bulk.shared::cluster.shared::cta.{COUNTED} [%r3+16], [tile], 16",
        f"cp.async.bulk.shared::cluster.global.{COUNTED} [%r3+16], [%data], 16",
    ],
)
def test_bytes_count_on_a_barrier_of_the_cta_that_gets_them(copy, barrier, found):
    assert (
        errors(check(f"{FILL} {EXPECT(16)} {SYNC} {PEER} {copy}, [{barrier}]; {WAIT} {SYNC}", **PAIR))
        == found
    )


def test_a_cta_cannot_initialise_a_peers_mbarrier():
    remote = "cvta.shared.u64 %rd1, bars; mapa.u64 %rd1, %rd1, %r1; mbarrier.init.b64 [%rd1], 1;"
    assert errors(check(f"{SYNC} {PEER} {remote} {SYNC}", **PAIR)) == {"mbarrier-misuse"}


def test_an_mbarrier_counts_a_megabyte_at_most():
    more = "mbarrier.expect_tx.relaxed.cta.shared.b64 [bars], 600000;"
    assert errors(check(EXPECT(600000) + more, threads=1)) == {"mbarrier-misuse"}


@pytest.mark.parametrize(("masks", "found"), [("0xF0F0, 0x0F0F", set()), ("0xF0F0, 0x0F1F", {"global-race"})])
def test_masked_stores_race_only_in_bytes_that_both_write(masks, found):
    store = "cp.async.bulk.global.shared::cta.bulk_group.cp_mask [%out], [tile], 16, %r1;"
    body = f"{FILL} setp.eq.u32 %p1, %cta, 0; selp.b32 %r1, {masks}, %p1; {store} {DRAIN}"
    result = check(body, threads=1, ctas=2, target="sm_100a")
    assert (errors(result), result.gaps) == (found, ())


@pytest.mark.parametrize(("mode", "pixels"), [("im2col::w", 16 + 2), ("im2col::w::128", 128 + 4 * 2)])
def test_a_wide_im2col_copy_brings_its_halo(mode, pixels):
    def verdict(count):
        load = f"cp.async.bulk.tensor.3d.shared::cluster.global.{mode}.{COUNTED}"
        body = f"{EXPECT(count * 32)} {load} [tile], [%data, {{0, 0, 0}}], [bars], {{2, 0}}; {WAIT}"
        return check(body, threads=1, target="sm_100a", args={"data": TensorMap(16, (16, 16))}).verdict

    assert (verdict(pixels), verdict(pixels + 1)) == ("clean", "hazard")


@pytest.mark.parametrize(
    ("tensor_map", "reason"),
    [
        (TensorMap(8, (16, 2, 2)), "2 coordinates"),
        (TensorMap(8, (96, 2), swizzle_bytes=96), "96-byte swizzle"),
    ],
)
def test_a_copy_whose_bytes_cannot_be_told_is_incomplete(tensor_map, reason):
    load = f"cp.async.bulk.tensor.2d.shared::cluster.global.{COUNTED} [tile], [%data, {{0, 0}}], [bars];"
    assert reason in check(EXPECT(64) + load + WAIT, threads=1, args={"data": tensor_map}).gaps[0].reason


@pytest.mark.parametrize(("offset", "is_clean"), [(12, False), (16, True)])
def test_a_tensor_store_writes_the_whole_last_chunk_of_a_row(offset, is_clean):
    buffer = Buffer("rows", size_bytes=64)
    store = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%data, {0, 0}], [tile];"
    body = f"{FILL} {store} st.global.u32 [%out+{offset}], 7; {DRAIN}"
    rows = TensorMap(32, (4, 1), shape=(3, 2), strides_bytes=(32,), buffer=buffer)
    assert (check(body, threads=1, args={"data": rows, "out": buffer}).verdict == "clean") == is_clean


@pytest.mark.parametrize(
    ("place", "editors", "verdict"), [("%cta", 9, "clean"), ("0", 9, "hazard"), ("0", 1, "incomplete")]
)
def test_clusters_must_not_share_a_map_that_one_edits(place, editors, verdict):
    body = f"""mul.wide.u32 %rd1, {place}, 128; add.u64 %rd1, %rd1, %out; setp.lt.u32 %p1, %cta, {editors};
    @%p1 tensormap.replace.tile.global_dim.global.b1024.b32 [%rd1], 0, %cta;
    fence.proxy.tensormap::generic.release.gpu; fence.proxy.tensormap::generic.acquire.gpu [%rd1], 128;"""
    assert check(body, threads=1, ctas=2).verdict == verdict
