import numpy as np
import pytest

from unrace import Buffer, InputError, Struct, TensorMap
from unrace.plumbing import fields
from unrace.sources.arguments import to_argument

KS = Buffer(size_bytes=8, data=b"\x80\0\0\0\0\x01\0\0")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("512", 512),
        (" -3 ", -3),
        ("0x10", 16),
        ("007", 7),
        ("1_024", 1024),
        ("0.5", 0.5),
        ("True", 1),
        (np.int64(9), 9),
        ({"u32": 7}, 7),
        ("i32:128,256", KS),
        ("i32: 128, 256,", KS),
        ({"i32": [128, 256]}, KS),
        ({"i32": ["128", 256.0]}, KS),
        (np.array([128, 256], ">i4"), KS),
        (np.zeros(4, np.float32), Buffer(size_bytes=16)),
        ("buffer:x+64", Buffer("x", 64)),
        ("hex:01 ff", Struct(b"\x01\xff")),
        ("map:bf16,64x128,swizzle=128", TensorMap(16, (64, 128), 128)),
        ("map:u8,16x4,shape=64x8,strides=64", TensorMap(8, (16, 4), 0, (64, 8), (64,), is_float=False)),
        (
            {"struct": {"fields": {"4": {"i32": -1}, "8": "buffer:a"}}},
            Struct(b"\0\0\0\0\xff\xff\xff\xff", {8: Buffer("a")}),
        ),
    ],
)
def test_each_form_gives_its_value(written, meant):
    assert to_argument(written) == meant


def test_a_file_gives_a_buffers_contents(tmp_path):
    np.save(tmp_path / "ks.npy", np.array([128, 256], np.int32))
    (tmp_path / "ks.bin").write_bytes(KS.data)
    assert to_argument("@ks.npy", tmp_path) == to_argument("@ks.bin", tmp_path) == KS


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("1,024", "expected a number"),
        ([1, 2], "needs its element type"),
        ("i8:300", "fit i8"),
        ("i32:1.5", "whole number"),
        ("hex:abc", "pairs of hexadecimal digits"),
        ("map:bf17,64", "unknown element type"),
        ("map:bf16,64x64,swizzle=100", "swizzle of 0, 32, 64 or 128"),
        ("map:bf16,64x64,shape=64", "2 entries in shape"),
        ("map:bf16,64x64,swizle_bytes=128", "did you mean 'swizzle_bytes'"),
        ({"struct": {"fields": {"0": 5}}}, "typed number"),
        ({"struct": {"fields": {"99999999999": {"i32": 5}}}}, "at most 32764 bytes"),
        ("@missing.npy", "cannot read"),
    ],
)
def test_a_wrong_value_names_the_cause(written, cause):
    with pytest.raises(InputError, match=cause):
        to_argument(written)


@pytest.mark.parametrize("written", ["4,128", "4x128", "(4, 128)", "[4, 128, 1]", "0x4,0x80", (4, 128.0)])
def test_a_grid_is_read_as_people_type_it(written):
    assert fields.dim3(written) == (4, 128, 1)


@pytest.mark.parametrize("written", ["", "0", "-1", "1,2,3,4", "1.5", True, None])
def test_an_impossible_grid_is_refused(written):
    with pytest.raises(InputError, match="expected"):
        fields.dim3(written)


@pytest.mark.parametrize("written", ["sm_103", "SM103", "103", "10.3", "compute_103", 103])
def test_an_architecture_is_read_as_people_type_it(written):
    assert fields.arch(written) == "sm_103"
