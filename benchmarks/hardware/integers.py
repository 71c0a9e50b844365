"""A kernel for each integer instruction. It stores its result, or goes out of bounds on an unexpected one.

So a GPU gives the answers, and a check of the same kernel is clean only if the engine computes them too.
"""

import random
import struct
from itertools import product

from unrace import Buffer, Launch

THREADS = 64
_TYPES = [f"{sign}{bits}" for sign in "su" for bits in (16, 32, 64)]
_WIDE = [each for each in _TYPES if "16" not in each]


def _instructions() -> list[str]:
    """Inputs `a`, `b` and `c`, a safe divisor `d`, small counts `n` and `m`, and the result `r`."""
    found = []
    for kind in _TYPES:
        w = kind[1:]
        found += [f"{op}.{kind} r{w}, a{w}, b{w}" for op in ("add", "sub", "mul.lo", "mul.hi", "min", "max")]
        found += [f"{op}.{kind} r{w}, a{w}, d{w}" for op in ("div", "rem")]
        found += [f"mad.{half}.{kind} r{w}, a{w}, b{w}, c{w}" for half in ("lo", "hi")]
        found += [f"shr.{kind} r{w}, a{w}, n32", f"setp.lt.{kind} p, a{w}, b{w}; selp.b32 r32, 1, 0, p"]
        found += [f"cvt.{to}.{kind} r{to[1:]}, a{w}" for to in _TYPES if to[1:] != w]
        if w != "64":
            wide = 2 * int(w)
            found += [f"mul.wide.{kind} r{wide}, a{w}, b{w}", f"mad.wide.{kind} r{wide}, a{w}, b{w}, c{wide}"]
    for w in (16, 32, 64):
        found += [f"{op}.b{w} r{w}, a{w}, b{w}" for op in ("and", "or", "xor")]
        found += [f"{op}{w} r{w}, a{w}" for op in ("not.b", "cnot.b", "neg.s", "abs.s")]
        found.append(f"shl.b{w} r{w}, a{w}, n32")
    for kind in _WIDE:
        w = kind[1:]
        found += [
            f"bfe.{kind} r{w}, a{w}, n32, m32",
            f"bfind.{kind} r32, a{w}",
            f"bfind.shiftamt.{kind} r32, a{w}",
        ]
    for w in (32, 64):
        found += [f"popc.b{w} r32, a{w}", f"clz.b{w} r32, a{w}", f"brev.b{w} r{w}, a{w}"]
        found.append(f"bfi.b{w} r{w}, a{w}, b{w}, n32, m32")
    modes = ("clamp", "wrap")
    found += [f"shf.{way}.{mode}.b32 r32, a32, b32, n32" for way, mode in product("lr", modes)]
    found += [f"szext.{mode}.{kind} r32, a32, n32" for mode, kind in product(modes, ("s32", "u32"))]
    found += [f"bmsk.{mode}.b32 r32, n32, m32" for mode in modes]
    found += [
        f"prmt.b32{mode} r32, a32, b32, c32" for mode in ("", ".f4e", ".b4e", ".rc8", ".ecl", ".ecr", ".rc16")
    ]
    found += [f"lop3.b32 r32, a32, b32, c32, {table}" for table in (0x1E, 0x96, 0xCA)]
    found += [f"mul24.{half}.{kind} r32, a32, b32" for half, kind in product(("lo", "hi"), ("s32", "u32"))]
    found += [f"cvt.{kind} r32, a32" for kind in ("s32.s8", "u32.u8", "sat.u32.s32", "sat.s32.u32")]
    found += [f"shfl.sync.{way}.b32 r32, a32, n32, {limit}, -1" for way, limit in _SHUFFLES]
    found += [f"redux.sync.{op} r32, a32, -1" for op in ("add.u32", "min.s32", "max.u32", "xor.b32")]
    return [
        *found,
        "add.sat.s32 r32, a32, b32",
        "sub.sat.s32 r32, a32, b32",
        "min.relu.s32 r32, a32, b32",
        "sad.u32 r32, a32, b32, c32",
        "dp4a.s32.u32 r32, a32, b32, c32",
        "add.cc.u32 r32, a32, b32; addc.u32 r32, c32, 0",
        "sub.cc.u32 r32, a32, b32; subc.u32 r32, c32, 0",
        "set.ge.u32.s32 r32, a32, b32",
        "slct.b32.s32 r32, a32, b32, c32",
        "setp.ne.b32 q, n32, 0; setp.gt.xor.s32 p|q, a32, b32, q; selp.b32 r32, 1, 0, q",
        "mov.b64 r64, {a32, b32}",
        "mov.b64 {_, r32}, a64",
        "setp.lt.s32 p, a32, b32; vote.sync.ballot.b32 r32, p, -1",
        "match.any.sync.b32 r32, n32, -1",
        "elect.sync r32|p, -1",
        "mov.u32 r32, %lanemask_lt",
        "cvt.rn.f32.s32 r32, a32",
        "cvt.rn.f32.s32 r32, a32; mul.rn.f32 r32, r32, 0f3EAAAAAB; cvt.rzi.s32.f32 r32, r32",
    ]


_SHUFFLES = (
    ("idx", 31),
    ("bfly", 31),
    ("down", 31),
    ("up", 0),
    ("idx", 0x181F),
    ("down", 0x101F),
    ("up", 0x1800),
)
INSTRUCTIONS = _instructions()


def _inputs() -> bytes:
    chooser = random.Random(0)
    edges = [
        value % 2**64 for bits in (0, 7, 15, 16, 31, 32, 63) for value in (2**bits - 1, 2**bits, -(2**bits))
    ]

    def number() -> int:
        return (
            chooser.choice(edges) if chooser.random() < 0.5 else chooser.getrandbits(chooser.choice((8, 64)))
        )

    def row() -> bytes:
        divisor = chooser.choice((1, 2, 3, 7, 128, -2, -5, 1000003, -(2**40) - 9)) % 2**64
        counts = (
            chooser.choice((0, 1, 7, 15, 16, 31, 32, 33, 63, 64, 200, chooser.randrange(32))) for _ in "nm"
        )
        return struct.pack("<6Q", number(), number(), number(), divisor, *counts)

    return b"".join(row() for _ in range(THREADS))


INPUTS = _inputs()


def launch(instruction: str, expected: list[int] | None = None) -> Launch:
    """Without `expected`, the kernel only stores its results."""
    loads = "".join(
        f"ld.global.b64 {name}64, [at + {8 * index}];"
        f" cvt.u32.u64 {name}32, {name}64; cvt.u16.u64 {name}16, {name}64;\n"
        for index, name in enumerate("abcdnm")
    )
    registers = "".join(
        f".reg .b{w} {', '.join(f'{name}{w}' for name in 'abcdnmr')};\n" for w in (16, 32, 64)
    )
    width = instruction.rpartition("r64")[1] or instruction.rpartition("r16")[1] or "r32"
    compare = "ld.global.b64 at, [at]; setp.ne.b64 p, at, r64; @p st.shared.u32 [word + 4096], thread;"
    ptx = f""".version 8.7\n.target sm_90a\n.address_size 64
.visible .entry integer(.param .u64 inputs, .param .u64 results) {{
{registers}.reg .b64 at; .reg .b32 thread; .reg .pred p, q; .shared .align 4 .b8 word[4];
mov.u32 thread, %tid.x; ld.param.u64 at, [inputs]; mad.wide.u32 at, thread, 48, at;
{loads}{instruction};
{"" if width == "r64" else f"cvt.u64.u{width[1:]} r64, {width};"}
ld.param.u64 at, [results]; mad.wide.u32 at, thread, 8, at;
{"st.global.b64 [at], r64;" if expected is None else compare}
ret;
}}
"""
    results = Buffer("results", data=struct.pack(f"<{THREADS}Q", *(expected or [0] * THREADS)))
    return Launch(
        ptx, "integer", block=(THREADS, 1, 1), smem=0, args={0: Buffer("inputs", data=INPUTS), 1: results}
    )
