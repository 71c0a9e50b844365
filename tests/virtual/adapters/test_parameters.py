import struct

import pytest

from unrace import Buffer, Struct, TensorMap
from unrace.sources.cuda.usage import usage_of
from unrace.virtual.adapters.parameters import arguments

START, SIZE = 0x7F2400000000, 1 << 25
# As the CuTe DSL packs a map of BF16 [2, 4096, 16, 128] with boxes of 128 rows, and then stack garbage.
MAP = (
    struct.pack("<Q", START)
    + bytes.fromhex(
        "32652400 00010000 10000000 00001000 00000000 00000000 7f000000 ff0f0000 0f000000 01000000"
    )
    + bytes.fromhex("00000000 0000003f 7f000000 00000000")
    + struct.pack("<Q", START + 64) * 8
)


class OneAllocation:
    def buffer_at(self, address, name):
        return Buffer("x", address - START, SIZE) if 0 <= address - START < SIZE else None


def kernel(parameters, body):
    text = f""".version 8.7\n.target sm_90a\n.address_size 64
        .visible .entry k({parameters}) {{ .reg .b64 %rd<9>; .reg .b32 %r<9>; {body} ret; }}"""
    return usage_of(text, "k")


def test_a_tensor_map_is_decoded_from_its_bytes():
    takes_map = kernel(".param .align 64 .b8 p[128]", "mov.b64 %rd1, p; cvta.param.u64 %rd2, %rd1;")

    (found,) = arguments(takes_map, [MAP], OneAllocation()).values()

    shape, strides = (128, 4096, 16, 2), (4096, 256, 1 << 24)
    assert found == TensorMap(16, (64, 128, 1, 1), 128, shape, strides, (1,) * 4, buffer=Buffer("x", 0, SIZE))


def test_a_map_whose_address_is_in_no_tensor_is_still_a_map():
    takes_map = kernel(".param .align 64 .b8 p[128]", "cvta.param.u64 %rd2, p;")

    (found,) = arguments(
        takes_map, [struct.pack("<Q", 4096) + MAP[8:64] + bytes(64)], OneAllocation()
    ).values()

    assert (found.box, found.buffer) == ((64, 128, 1, 1), Buffer())


def test_an_im2col_map_is_not_taken_for_a_tiled_one():
    takes_map = kernel(".param .align 64 .b8 p[128]", "cvta.param.u64 %rd2, p;")

    (found,) = arguments(takes_map, [MAP[:8] + b"\x33" + MAP[9:]], OneAllocation()).values()

    assert not any(isinstance(member, TensorMap) for member in found.fields.values())


@pytest.mark.parametrize("base", ["p", "%rd1"])
def test_a_size_whose_padding_makes_it_look_like_a_pointer_stays_a_size(base):
    loads = f"mov.b64 %rd1, p; ld.param.u64 %rd2, [{base}]; ld.param.u32 %r1, [{base}+8];"
    data = struct.pack("<QQ", START + 16, START + 4096)

    found = arguments(kernel(".param .align 8 .b8 p[16]", loads), [data], OneAllocation())

    assert found == {0: Struct(struct.pack("<QII", 0, 4096, 0), {0: Buffer("x", 16, SIZE)})}


def test_scalars_keep_their_values_and_pointers_become_buffers():
    scalars = kernel(".param .f32 a, .param .u32 b, .param .u64 c, .param .u64 d", "")
    values = [struct.pack("<f", 0.5), struct.pack("<I", 7), struct.pack("<Q", START), struct.pack("<Q", 9)]

    assert arguments(scalars, values, OneAllocation()) == {0: 0.5, 1: 7, 2: Buffer("x", 0, SIZE), 3: 9}


@pytest.mark.parametrize(
    ("body", "written"),
    [
        ("ld.global.u32 %r1, [%rd1]; mad.wide.u32 %rd3, %r1, 4, %rd2; st.global.u32 [%rd3], %r1;", {1}),
        ("atom.add.u32 %r1, [%rd1], 1; st.shared.u32 [%rd2], %r1;", {0}),
        ("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%rd2, {%r1}], [%r2];", {1}),
        ("cp.async.cg.shared.global [%r1], [%rd1], 16;", set()),
    ],
)
def test_only_parameters_that_reach_a_global_store_count_as_written(body, written):
    loads = "ld.param.u64 %rd1, [a]; ld.param.u64 %rd2, [b];"

    assert kernel(".param .u64 a, .param .u64 b", loads + body).written_parameters == written
