"""Probes of copies through a tensor map: tiled, im2col and interleaved."""

from functools import cache
from itertools import product
from math import prod

from benchmarks.execution.probes.collectives import warpgroup_probe
from benchmarks.execution.probes.running import Probe
from unrace.model.launch import TensorMap


def _counted_bytes(tiles):
    """The whole box. An interleaved copy brings less, so its wait gives up."""
    steps = (1, 1) if tiles.lower_corner else (1, *tiles.element_strides[1:])
    element_bytes = tiles.interleave_bytes or tiles.element_bits // 8
    return prod(-(-n // step) for n, step in zip(tiles.box, steps, strict=True)) * element_bytes


def _copy(name, tiles, corner, reduction=None, offsets=()):
    """The wait gives up, so a wrong count of bytes cannot hang the GPU."""
    rank, place = len(corner), f"[a, {{{', '.join(map(str, corner))}}}]"
    if reduction is None:
        mode, extra = (".im2col", f", {{{', '.join(map(str, offsets))}}}") if offsets else ("", "")
        copy = f"""mbarrier.init.shared.b64 [barrier], 1; fence.proxy.async;
            mbarrier.arrive.expect_tx.shared.b64 _, [barrier], {_counted_bytes(tiles)};
            cp.async.bulk.tensor.{rank}d.shared::cluster.global{mode}.mbarrier::complete_tx::bytes
                [base+384], {place}, [barrier]{extra};
            AGAIN: mbarrier.try_wait.parity.shared.b64 q, [barrier], 0, 1000; add.u32 t0, t0, 1;
            setp.lt.and.u32 p, t0, 1000, !q; @p bra AGAIN; selp.b32 d0, 1, 0, q;"""
    else:
        stem, mode = "cp.reduce" if reduction else "cp", ".im2col_no_offs" * bool(tiles.lower_corner)
        copy = f"""{stem}.async.bulk.tensor.{rank}d.global.shared::cta{reduction}{mode}.bulk_group
            {place}, [base+1024]; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    body = f"""setp.ne.u32 p, tid, 0; @p bra DONE; mov.u64 a, map; cvta.param.u64 a, a;
        mov.u32 t0, 0; {copy} DONE:"""
    return warpgroup_probe(name, body, dumps="shared" if reduction is None else "global", tensor_map=tiles)


def _tiled():
    def tiles(kind, box, swizzle=0, steps=(1, 1, 1), **fields):
        bits = int(kind.lstrip("bfstu"))
        shape, strides = (1976 // bits, 9, 5)[: len(box)], (256, 2560)[: len(box) - 1]
        return TensorMap(bits, box, swizzle, shape, strides, steps[: len(box)], element_type=kind, **fields)

    for swizzle, corner in product((0, 32, 64, 128), ((0, 0), (112, 4), (-8, -2))):
        yield _copy(f"tma load, swizzle {swizzle} at {corner}", tiles("f16", (16, 8), swizzle), corner)
    for kind in ("f16", "bf16", "f32", "f64", "tf32"):
        yield _copy(f"tma load {kind}, NaN fill", tiles(kind, (16, 4), nan_fill=True), (-8, 7))
    yield _copy("tma load 1d", tiles("u8", (64,)), (208,))
    yield _copy("tma load 3d with steps", tiles("u32", (32, 5, 3), 128, (1, 2, 2)), (32, 5, 1))
    yield _copy("tma store 3d", tiles("u16", (64, 4, 2), 128), (64, 7, 3), "")
    for kind, reduction in (
        *product(("f16", "bf16", "s32"), (".add", ".min")),
        ("f32", ".add"),
        ("u32", ".inc"),
    ):
        yield _copy(f"tma reduce{reduction}.{kind}", tiles(kind, (16, 8), 64), (48, 4), reduction)


def _images(lower, upper, steps=(1, 1, 1), box=(16, 40), swizzle=0, **fields):
    """Three images of 28 channels, with as many dimensions as the corners have."""
    shape = (28, *((19,), (7, 5), (4, 3, 3))[len(lower) - 1], 3)
    strides = tuple(64 * prod(shape[1:end]) for end in range(1, len(shape)))
    steps = (1, *steps[: len(lower)], *fields.pop("batch_step", (1,)))
    fields |= {"element_type": "f16", "lower_corner": lower, "upper_corner": upper}
    return TensorMap(16, box, swizzle, shape, strides, steps, **fields)


def _im2col():
    loads = {
        "3d": (_images((-1,), (-1,)), (0, 5, 0), (2,)),
        "3d with a step": (_images((-2,), (1,), (3,)), (8, 1, 1), (1,)),
        "4d": (_images((0, 0), (0, 0)), (0, 3, 2, 0), (0, 0)),
        "4d padded": (_images((-1, -1), (-1, -1)), (8, -1, -1, 0), (0, 0)),
        "4d with offsets": (_images((-1, -2), (-2, 0)), (8, 2, 1, 1), (2, 1)),
        "4d past the channels": (_images((0, 0), (-2, -2)), (16, 4, 2, 0), (2, 2)),
        "4d past the batch": (_images((-1, 0), (1, -1)), (0, 6, 2, 2), (1, 0)),
        "4d before the batch": (_images((0, 0), (0, 0)), (-8, 6, 2, -1), (1, 0)),
        "4d with steps": (_images((-1, -1), (-1, -1), (2, 2)), (0, 1, 1, 0), (1, 1)),
        "4d off its steps": (_images((-1, -1), (0, 0), (3, 2)), (0, 1, 0, 0), (0, 1)),
        "4d with a batch step": (_images((0, 0), (-3, -2), batch_step=(2,)), (0, 1, 0, 0), (0, 1)),
        "4d NaN fill": (_images((-1, -1), (1, 1), nan_fill=True), (16, 0, 4, 2), (0, 0)),
        "4d long": (_images((-1, -1), (-1, -1), box=(8, 300)), (8, 0, 0, 0), (1, 1)),
        "5d": (_images((-1, 0, -1), (-1, 0, 0)), (0, 1, 2, 0, 0), (1, 0, 2)),
        "5d with steps": (_images((-1, -1, 0), (0, -1, 0), (2, 1, 2)), (8, 1, 0, 2, 0), (0, 1, 0)),
    }
    for name, (images, corner, offsets) in loads.items():
        yield _copy(f"im2col load {name}", images, corner, offsets=offsets)
    for swizzle, channels in ((32, 16), (64, 16), (64, 32), (128, 64)):
        images = _images((-1, -1), (-1, -1), box=(channels, 37), swizzle=swizzle)
        yield _copy(f"im2col load {channels}, swizzle {swizzle}", images, (0, 2, 3, 0), offsets=(1, 2))
    stores = {
        "3d": (_images((0,), (0,)), (0, 5, 0)),
        "4d": (_images((0, 0), (0, 0), swizzle=32), (8, 3, 4, 1)),
        "4d past the channels": (_images((0, 0), (0, 0)), (16, 3, 2, 2)),
        "4d inside a border": (_images((1, 1), (-1, -1)), (0, 2, 1, 0)),
        "4d with steps": (_images((0, 0), (0, 0), (2, 2)), (0, 2, 2, 0)),
        "5d": (_images((0, 0, 0), (0, 0, 0)), (0, 1, 2, 1, 0)),
    }
    for (name, (images, corner)), reduction in product(stores.items(), ("", ".max")):
        yield _copy(f"im2col store{reduction} {name}", images, corner, reduction)


def _interleaved():
    for interleave, swizzle in ((16, 0), (16, 32), (16, 128), (32, 32)):
        for shape, strides, box, steps, corner in (
            ((12, 5, 3), (512, 3072), (8, 2, 2), (1, 1, 1), (0, 1, 0)),
            ((12, 5, 3), (512, 3072), (8, 3, 2), (1, 1, 1), (7, 3, 2)),
            ((12, 5, 3), (512, 3072), (16, 3, 1), (2, 1, 1), (1, 0, 1)),
            ((12, 3, 3, 2), (512, 2048, 6144), (8, 2, 2, 2), (1, 1, 1, 1), (2, 1, 1, 0)),
        ):
            tiles = TensorMap(
                16, box, swizzle, shape, strides, steps, element_type="f16", interleave_bytes=interleave
            )
            name = f"interleave {interleave}, swizzle {swizzle}, box {box} at {corner}"
            yield _copy(f"tma load, {name}", tiles, corner)
            if swizzle < 128 and corner[0] == 2:
                yield _copy(f"tma store, {name}", tiles, corner, "")


@cache
def probes() -> dict[str, Probe]:
    return {probe.name: probe for family in (_tiled, _im2col, _interleaved) for probe in family()}
