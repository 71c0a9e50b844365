"""im2col and interleaved copies as a user meets them. The probes hold their bytes to a card's."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import unrace
from benchmarks.execution.probes.tensor_copies import probes
from unrace import Buffer, InputError, Launch, TensorMap
from unrace.hardware.im2col import Walk
from unrace.sources.arguments import from_argument, to_argument

IMAGES = TensorMap(
    16, (16, 20), 0, (16, 7, 5, 3), (32, 224, 1120), buffer=Buffer("y", size_bytes=3360),
    lower_corner=(0, 0), upper_corner=(0, 0),
)  # fmt: skip
SMALL = st.integers(-2, 2)


@settings(derandomize=True, max_examples=40)
@given(
    st.tuples(SMALL, SMALL), st.tuples(SMALL, SMALL), st.tuples(*[st.integers(1, 3)] * 2), st.integers(0, 9)
)
def test_a_walk_visits_the_windows_of_a_convolution_in_order(lower, upper, steps, skipped):
    along_w, along_h = (range(*each) for each in zip(lower, np.add((7, 5), upper), steps, strict=True))
    windows = [[w, h, n] for n in range(50) for h in along_h for w in along_w][skipped:]
    assert (
        Walk(lower, upper, (*steps, 1)).pixels((7, 5, 3), np.array(windows[:1]), 40)[0].tolist()
        == windows[:40]
    )


@pytest.mark.parametrize(("pixels_apart", "verdict"), [(20, "clean"), (19, "hazard")])
def test_im2col_stores_race_only_if_they_share_a_pixel(pixels_apart, verdict):
    ptx = f""".version 8.7\n.target sm_90a\n.address_size 64
        .entry store(.param .align 64 .b8 map[128]) {{ .shared .align 128 .b8 tile[640];
        mov.u64 a, map; cvta.param.u64 a, a; mov.u32 x, %ctaid.x; cvt.u64.u32 b, x;
        mul.lo.u32 x, x, {pixels_apart};
        rem.u32 w, x, 7; div.u32 x, x, 7; rem.u32 h, x, 5; div.u32 n, x, 5;
        {"".join(f"st.shared.v2.b64 [tile+{at}], {{a, b}};" for at in range(0, 640, 16))} fence.proxy.async;
        cp.async.bulk.tensor.4d.global.shared::cta.im2col_no_offs.bulk_group [a, {{0, w, h, n}}], [tile];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; ret; }}"""
    assert unrace.check(Launch(ptx, grid=(6, 1, 1), block=(1, 1, 1), args={0: IMAGES})).verdict == verdict


def test_the_check_counts_the_bytes_that_the_card_moves():
    names = [name for name in probes() if "load" in name and "im2col" in name]
    for probe in map(probes().get, names[::6]):
        args = {0: Buffer("data"), 1: probe.tensor_map}
        ptx = probe.ptx.replace("setp.lt.and.u32 p, t0, 1000, !q;", "not.pred p, q;")
        assert unrace.check(Launch(ptx, grid=(1, 1, 1), block=(128, 1, 1), args=args)).verdict == "clean"


@pytest.mark.parametrize(
    ("width", "counted", "verdict"), [(8, 256, "clean"), (8, 512, "hazard"), (3, 96, "incomplete")]
)
def test_an_interleaved_copy_brings_one_slice_of_the_channels(width, counted, verdict):
    probe = probes()["tma load, interleave 16, swizzle 128, box (8, 2, 2) at (0, 1, 0)"]
    ptx = probe.ptx.replace("setp.lt.and.u32 p, t0, 1000, !q;", "not.pred p, q;")
    ptx, tiles = (
        ptx.replace("[barrier], 512;", f"[barrier], {counted};"),
        replace(probe.tensor_map, box=(width, 2, 2)),
    )
    launch = Launch(ptx, grid=(1, 1, 1), block=(128, 1, 1), args={0: Buffer("data"), 1: tiles})
    assert unrace.check(launch).verdict == verdict


def test_a_saved_map_keeps_its_corners_and_a_bad_one_is_refused():
    saved = from_argument(IMAGES)
    assert to_argument(saved) == IMAGES
    with pytest.raises(InputError, match="two corners"):
        to_argument({"tensor_map": saved["tensor_map"] | {"upper_corner": [0]}})
