"""Probes of instructions that involve many threads: exchanges, atomics, matrix products and `cp.async`.

Each runs in one warpgroup, with registers r0 to r15 and 16 KiB of shared memory filled from the input, and
gives back d0 to d15 and, where it writes it, the memory. Products of small integers are exact, and so test
layouts to the bit.
"""

from functools import cache
from itertools import product

import ml_dtypes
import numpy as np

from benchmarks.execution.probes.running import HEADER, Probe, noise

THREADS, REGISTERS, TILE = 128, 16, 16384
_IN_REGISTERS = 4 * THREADS * REGISTERS
_NUMBERS = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "f32": np.float32,
    "f64": np.float64,
}
_NUMBERS |= {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
_INDICES = np.array([0b0100, 0b1000, 0b1001, 0b1100, 0b1101, 0b1110], "u1")
# As a share of the largest result. Hopper adds 8-bit products in wgmma with a short accumulator.
SUM_BOUNDS = {"f32": 2**-20, "f16": 2**-9, "fp8": 2**-11}


def _values(seed, type_name, size_bytes, *, rough=False):
    if type_name not in _NUMBERS:
        return noise(seed, size_bytes).tobytes()
    count = size_bytes // np.dtype(_NUMBERS[type_name]).itemsize
    values = noise(seed, count, "<i4") / 2**31 if rough else noise(seed, count) % 7 - 3.0
    return values.astype(_NUMBERS[type_name]).tobytes()


def _list(prefix, first, count, wide=False):
    return "{" + ", ".join(f"{prefix}{'w' * wide}{index}" for index in range(first, first + count)) + "}"


def warpgroup_probe(name, body, *, types=("bits",) * 4, shared="bits", rough=False, dumps="", **fields):
    """Each of `types` fills four registers. `dumps` is "shared" or "global" for a probe that writes there."""
    columns = [
        _metadata(name, kind[9:])
        if kind.startswith("metadata")
        else _values(f"{name}{index}", kind, _IN_REGISTERS // 4, rough=rough)
        for index, kind in enumerate(types)
    ]
    data = _values(name, shared, TILE, rough=rough) + b"".join(columns)
    quads = range(0, REGISTERS, 4)
    loads = "".join(f"ld.global.v4.b32 {_list('r', at, 4)}, [own+{TILE + 512 * at}];" for at in quads)
    stores = "".join(
        f"st.global.v4.b32 [own+{TILE + _IN_REGISTERS + 512 * at}], {_list('d', at, 4)};" for at in quads
    )
    lines = range(0, TILE, 16 * THREADS)
    fill = "".join(
        f"ld.global.v4.b32 {_list('t', 0, 4)}, [own+{at}]; st.shared.v4.b32 [slot+{at}], {_list('t', 0, 4)};"
        for at in lines
    )
    space, source = ("shared", "slot") if dumps == "shared" else ("volatile.global", "own")
    dump = "".join(
        f"ld.{space}.v4.b32 {_list('t', 0, 4)}, [{source}+{at}];"
        f"st.global.v4.b32 [own+{TILE + 2 * _IN_REGISTERS + at}], {_list('t', 0, 4)};"
        for at in lines
        if dumps
    )
    more = ", .param .align 64 .b8 map[128]" * ("tensor_map" in fields)
    ptx = f"""{HEADER}.visible .entry probe(.param .u64 data{more}) {{
        .shared .align 1024 .b8 tile[{TILE}]; .shared .align 8 .b64 barrier;
        .reg .b32 r<16>, d<16>, t<4>, tid, lane, slot, base;
        .reg .b64 rw<8>, dw<8>, a, b, start, own; .reg .pred p, q;
        .reg .b16 h<2>;
        ld.param.u64 start, [data]; mov.u32 tid, %tid.x; and.b32 lane, tid, 31;
        mad.wide.u32 own, tid, 16, start;
        mov.u32 base, tile; mad.lo.u32 slot, tid, 16, base; {loads} {fill}
        {"".join(f"mov.b64 rw{at}, {_list('r', 2 * at, 2)};" for at in range(8))}
        {"".join(f"mov.b32 d{at}, 0;" for at in range(REGISTERS))}
        fence.proxy.async; bar.sync 0;
        {body}
        bar.sync 0; {stores} {dump} ret; }}"""
    return Probe(name, ptx, data + bytes(_IN_REGISTERS + TILE * bool(dumps)), len(data), THREADS, **fields)


def _metadata(seed, type_name):
    choices = _INDICES[[0, 5]] if type_name == "tf32" else _INDICES
    nibbles = choices[noise(seed, _IN_REGISTERS // 2) % len(choices)]
    return (nibbles[::2] | nibbles[1::2] << 4).tobytes()


def _exchanges():
    for mode in ("up", "down", "bfly", "idx"):
        yield warpgroup_probe(
            f"shfl.{mode}", f"shfl.sync.{mode}.b32 d0|p, r0, r1, r2, -1; selp.b32 d1, 1, 0, p;"
        )
    halves = """setp.lt.u32 q, lane, 13; selp.b32 t1, 0x1FFF, 0xFFFFE000, q; and.b32 t0, r0, 0x101;
        setp.ne.u32 q, t0, 0;"""
    for text in (
        "vote.sync.ballot.b32 d0, q",
        *(f"vote.sync.{mode}.pred p, !q" for mode in ("all", "any", "uni")),
        "match.any.sync.b32 d0, t0",
        "match.all.sync.b32 d0|p, t1",
        "match.any.sync.b64 d0, rw0",
        "elect.sync d0|p",
        *(f"redux.sync.{each} d0, r0" for each in ("add.s32", "min.s32", "max.u32", "and.b32", "xor.b32")),
    ):
        for members in ("-1", "t1"):
            yield warpgroup_probe(
                f"{text}, {members}",
                f"{halves} setp.eq.u32 p, 1, 0; {text}, {members}; selp.b32 d1, 1, 0, p;",
            )
    for text in ("popc.u32 d0", "and.pred p", "or.pred p"):
        yield warpgroup_probe(
            f"bar.red.{text}", f"{halves} mov.pred p, q; bar.red.{text}, 1, q; selp.b32 d1, 1, 0, p;"
        )


def _atomics():
    forms = [f"{name}.{kind}" for name in ("add", "min", "max") for kind in ("s32", "u32", "u64")]
    forms += [
        "inc.u32",
        "dec.u32",
        "xor.b64",
        "exch.b32",
        "cas.b32",
        "cas.b16",
        "min.s64",
        "add.f32",
        "add.f64",
    ]
    forms += [f"add.noftz.{kind}" for kind in ("f16", "bf16", "f16x2", "bf16x2")]
    for form, space in product(forms, ("shared", "global")):
        result, value = (
            ("dw0", "rw0") if form.endswith("64") else ("h0", "h1") if form.endswith("16") else ("d0", "r0")
        )
        values = f"{value}, {value}" if form.startswith("cas") else value
        at, tiny = (
            "[slot]" if space == "shared" else "[own]",
            "and.b32 t0, r4, 0x80FFFFFF; and.b32 t1, r5, 0x80FFFFFF;",
        )
        body = f"""cvt.u16.u32 h1, r0; mov.b16 h0, 0; mov.b64 dw0, 0;
            atom.{space}.{form} {result}, {at}, {values};
            cvt.u32.u16 d1, h0; mov.b64 {{d2, d3}}, dw0; ld.volatile.{space}.v2.b32 {{d4, d5}}, {at};"""
        if form == "add.f32":
            body += f"""{tiny} st.{space}.b32 {at}, t0; red.{space}.add.f32 {at}, t1;
                ld.volatile.{space}.b32 d6, {at};"""
        yield warpgroup_probe(f"atom.{space}.{form}", body)
    for form in ("add.v4.f32", "max.noftz.v4.f16x2", "add.noftz.v4.bf16x2"):
        body = f"atom.global.{form} {_list('d', 0, 4)}, [own], {_list('r', 0, 4)};"
        yield warpgroup_probe(f"atom.{form}", body + f"ld.volatile.global.v4.b32 {_list('d', 4, 4)}, [own];")


def _transfers():
    scattered = "mul.lo.u32 t0, tid, 37; and.b32 t0, t0, 1023; mad.lo.u32 t0, t0, 16, base;"
    for count, trans in product((1, 2, 4), ("", ".trans")):
        form = f"sync.aligned.m8n8.x{count}{trans}.shared.b16"
        yield warpgroup_probe(
            f"ldmatrix.{form}", f"{scattered} ldmatrix.{form} {_list('d', 0, count)}, [t0];"
        )
        yield warpgroup_probe(
            f"stmatrix.{form}", f"{scattered} stmatrix.{form} [t0], {_list('r', 0, count)};", dumps="shared"
        )
    yield warpgroup_probe("movmatrix", "movmatrix.sync.aligned.m8n8.trans.b16 d0, r0;")
    for size in (4, 8, 16):
        body = f"""rem.u32 t0, tid, {size + 1};
            cp.async.ca.shared.global [slot], [own+4096], {size}, t0; cp.async.wait_all;"""
        yield warpgroup_probe(f"cp.async {size}", body, dumps="shared")


def _sums(rough, accumulator, name):
    if not rough:
        return {}
    bound = SUM_BOUNDS[
        "fp8" if name.startswith("wgmma") and ".e" in name and accumulator == "f32" else accumulator
    ]
    return {"inexact": accumulator, "bound": (-bound, 0), "rough": True}


def _warp_products():
    bits = {"f16": 16, "bf16": 16, "tf32": 32, "f64": 64, "s4": 4, "u4": 4, "b1": 1}
    forms = [(16, k, c, a, a) for k in (8, 16) for c, a in (("f32", "f16"), ("f16", "f16"), ("f32", "bf16"))]
    forms += [(16, k, "f32", "tf32", "tf32") for k in (4, 8)] + [
        (16, k, "f32", "e4m3", "e5m2") for k in (16, 32)
    ]
    forms += [(m, k, "s32", "s8", "u8") for m, k in ((8, 16), (16, 16), (16, 32))]
    forms += [(m, k, "s32", "u4", "s4") for m, k in ((8, 32), (16, 32), (16, 64))]
    forms += [(m, k, "s32", "b1", "b1") for m, k in ((8, 128), (16, 128), (16, 256))]
    forms += [(m, 4, "f64", "f64", "f64") for m in (8, 16)]
    for (m, k, c, a, b), sparse, rough in product(forms, (0, 1), (False, True)):
        if (rough and (sparse or c not in SUM_BOUNDS)) or (sparse and (m == 8 or a in ("b1", "f64"))):
            continue
        wide, size = a == "f64", k * bits.get(a, 8) // (128 << (a == "f64"))
        held = m // 4 >> (c == "f16")
        name = (
            f"mma{'.sp::ordered_metadata' * sparse}.sync.aligned.m{m}n8k{k << sparse}.row.col.{c}.{a}.{b}.{c}"
        )
        name += ".and.popc" if a == "b1" else ""
        lists = _list("d", 0, held, wide), _list("r", 0, size * m // 8, wide)
        lists += _list("r", 4 >> wide, size << sparse, wide), _list("r", 8 >> wide, held, wide)
        selector = int(size == 1 or bits.get(a, 8) > 8)
        body = f"{name} {', '.join(lists)}{f', r12, {selector}' * sparse};"
        body += "".join(f"mov.b64 {_list('d', 2 * at, 2)}, dw{at};" for at in range(held * wide))
        types = a, b, c, c if wide else f"metadata {a}"
        yield warpgroup_probe(name + " rough" * rough, body, types=types, **_sums(rough, c, name))


def _warpgroup_products():
    kinds = [
        ("f32", "f16", 16),
        ("f16", "f16", 16),
        ("f32", "bf16", 16),
        ("f32", "tf32", 8),
        ("f32", "e4m3", 32),
    ]
    for (c, a, k), swizzle, flags in product(
        [*kinds, ("s32", "s8", 32)], range(4), product((0, 1), repeat=4)
    ):
        in_registers, transposed, sparse, rough = flags
        if (
            (transposed and k != 16)
            or (rough and (swizzle or sparse or c == "s32"))
            or (sparse and swizzle == 3)
        ):
            continue
        count, span = 16 >> (c == "f16"), (0, 128, 64, 32)[swizzle]
        leading, stride = ((128, 512), (16, 1024), (1024, 512), (1024, 256))[swizzle]
        fields = swizzle << 62 | stride >> 4 << 32 | leading >> 4 << 16
        opcode = f"wgmma.mma_async{'.sp' * sparse}.sync.aligned.m64n32k{k << sparse}.{c}.{a}.{a}"
        rest = ["r12", str(int(k < 32))] * sparse + ["p"] + ["-1", "1"] * (c != "s32")
        rest += [str(transposed)] * (2 - in_registers) * (k == 16)
        body = f"""shr.u32 t0, base, 4; and.b32 t0, t0, 0x3FFF; cvt.u64.u32 a, t0; or.b64 a, a, {fields};
            add.u64 b, a, {512 + 2 * (span == 128 and not transposed)}; setp.eq.u32 p, 1, 1;
            {"".join(f"mov.b32 d{at}, r{4 + at % 8};" for at in range(count))} wgmma.fence.sync.aligned;
            {opcode} {_list("d", 0, count)}, {_list("r", 0, 4) if in_registers else "a"}, b,
                {", ".join(rest)};
            wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"""
        name = f"{opcode} swizzle {span}" + " registers" * in_registers + " transposed" * transposed
        name += " rough" * rough
        yield warpgroup_probe(name, body, types=(a, c, c, f"metadata {a}"), shared=a, **_sums(rough, c, name))


@cache
def probes() -> dict[str, Probe]:
    families = _exchanges, _atomics, _transfers, _warp_products, _warpgroup_products
    return {probe.name: probe for family in families for probe in family()}
