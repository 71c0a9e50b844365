"""A probe for forms of every arithmetic instruction that the decoder knows, over edge cases and random
values.
"""

import re
from functools import cache
from itertools import product

import ml_dtypes
import numpy as np

from benchmarks.execution.probes.running import HEADER, Probe, noise
from unrace.ir.arithmetic import ON_ADDRESSES, lane_function
from unrace.ir.ops import Operation
from unrace.isa.ptx.decoding.arithmetic import FORMS

CASES = 1024
_PER_FORM = 64
_TYPES = [kind + str(bits) for kind in "bsu" for bits in (2, 4, 8, 16, 32, 64) if (kind, bits) > ("b", 8)]
_TYPES += "pred s16x2 u16x2 f16 bf16 f16x2 bf16x2 tf32 f32 f64 e4m3x2 e5m2x2".split()  # noqa: SIM905
_NUMBERS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
# The relative and absolute difference allowed from the GPU, for results of 32 bits or more.
BOUNDS = {
    **dict.fromkeys(("rcp", "sqrt", "rsqrt", "div", "ex2"), (2**-21, 2**-147)),
    **dict.fromkeys(("sin", "cos"), (0, 2**-19)),
    "lg2": (2**-21, 2**-21),
    "tanh": (2**-11, 0),
}
_HALF_BOUNDS = {"f16": (2**-9, 2**-24), "bf16": (2**-7, 2**-133)}


def names() -> list[str]:
    """Each is an opcode and its number of operands. Of a form with many variants it takes a sample."""
    found = []
    for stems, pattern, choices, counts in FORMS:
        types = [each for each in _type_lists() if re.fullmatch(pattern, each)]
        options = [
            [*choice.rstrip("?").split("|"), *[""] * choice.endswith("?")] for choice in choices.split()
        ]
        counts = (counts,) if isinstance(counts, int) else counts
        variants = [
            f"{_opcode(stem, modifiers, each)}/{count}"
            for stem, each, count, *modifiers in product(stems.split(), types, counts, *options)
            if stem not in ON_ADDRESSES
        ]
        found += sorted(variants, key=lambda name: noise(name, 8).tobytes())[
            : _PER_FORM * (1 + 3 * (stems == "cvt"))
        ]
    return sorted(filter(is_defined, set(found)))


@cache
def _type_lists():
    triples = (*product(("u32", "s32"), repeat=3), *product(_TYPES, ["s32"], ["b32"]))
    return [*_TYPES, *map(" ".join, (*product(_TYPES, repeat=2), *triples))]


def _opcode(stem, modifiers, types):
    parts = (types.split(), modifiers) if stem[0] == "v" or stem == "prmt" else (modifiers, types.split())
    return ".".join(filter(None, (stem, *parts[0], *parts[1])))


def _values(seed: str, type_name: str, size: int) -> np.ndarray:
    """Edge cases, arbitrary bits, ordinary values, and values with short fractions, which make ties."""
    if type_name.endswith("x2") and size == 4:
        return _values(seed, type_name[:-2], 2) | _values(seed + "high", type_name[:-2], 2) << np.uint64(16)
    bits, draws = noise(seed, CASES, f"<u{size}"), noise(seed + "kind", 3 * CASES, "<u4").reshape(3, -1)
    number = _NUMBERS.get(type_name)
    if number is None or np.dtype(number).itemsize != size:
        top = 1 << 8 * size - 1
        edges = np.array(
            [0, 1, 2, 7, 8, 16, 31, 32, 33, 63, 64, top - 1, top, top + 1, 2 * top - 2, 2 * top - 1],
            bits.dtype,
        )
        kinds = [
            edges[draws[1] % len(edges)],
            bits,
            (draws[1] % 70).astype(bits.dtype),
            bits >> draws[1] % (8 * size),
        ]
    else:
        info = ml_dtypes.finfo(number)
        edges = [0, 1, 0.5, 1.5, 2.5, 448, 465, 65504, 65520, 2**31, 2**32, 2**63, 2**64, np.inf, np.nan]
        edges += [
            float(each)
            for each in (info.max, info.tiny, info.tiny / 2, info.smallest_subnormal, 1 - info.epsneg)
        ]
        sign = 1 - 2.0 * (draws[2] & 1)
        ordinary = sign * np.ldexp(
            draws[1] / 2**32 + bits % 251 / 2**45, (draws[2] >> 8).astype(int) % 14 - 6
        )
        short = sign * np.ldexp(
            draws[1] % 8192 // (1 << draws[2] % 7) + 1.0, (draws[2] >> 8).astype(int) % 40 - 32
        )
        with np.errstate(all="ignore"):
            floats = [np.copysign(np.array(edges, float)[draws[1] % len(edges)], sign), ordinary, short]
            kinds = [each.astype(number).view(bits.dtype) for each in floats] + [bits]
    return np.choose(np.where(np.arange(CASES) < CASES // 4, 0, draws[0] % 4), kinds).astype("<u8")


def operation_named(name: str) -> Operation:
    opcode, count = name.split("/")
    stem, *parts = opcode.split(".")
    types, modifiers = (
        tuple(part for part in parts if (part in _TYPES) == wanted) for wanted in (True, False)
    )
    results = (
        2
        if "cc" in parts or (stem, count) == ("lop3", "5") or (stem == "setp" and "f16" not in opcode[-3:])
        else 1
    )
    return Operation(
        stem, types, modifiers, arity=int(count) + (stem in ("addc", "subc", "madc")), results=results
    )


def is_defined(name: str) -> bool:
    selectors = tuple(_selectors(name, int(name[-1]))) if name[0] == "v" else ()
    return lane_function(operation_named(name)._replace(selectors=selectors)) is not None


def _selectors(name: str, count: int) -> list[str]:
    """For a video instruction: the part of each register that it uses."""
    stem, draws = name.partition(".")[0], noise(name, 12).tolist()
    if stem[-1] == "2":
        return [
            (".h0", ".h1", "")[draws[0] % 3],
            *(f".h{a % 4}{b % 4}" for a, b in (draws[1:3], draws[3:5])),
            "",
        ]
    if stem[-1] == "4":
        picks = (".b" + "".join(str(each % 8) for each in four) for four in (draws[1:5], draws[5:9]))
        return [(".b20", ".b321", "")[draws[0] % 3], *picks, ""]
    parts = [(".b0", ".b3", ".h1", "")[draw % 4] for draw in draws[:2]]
    merges = count == 3 and stem != "vmad" and not re.search(r"\.(add|min|max)", name)
    return [(".b1", ".h1")[draws[2] % 2] * merges, *parts, ""]


def _instruction(name: str, operation: Operation, inputs: list[str], outputs: list[str]) -> str:
    opcode, count = name.split("/")
    carry, operands = (
        "sub" if operation.name.startswith("sub") else "add",
        ["|".join(outputs), *inputs[: int(count)]],
    )
    before = after = ""
    if operation.arity > int(count):
        before = f"selp.u32 t, 1, 0, {inputs[-1]}; " + (
            "sub.cc.u32 t, 0, t;" if carry == "sub" else "add.cc.u32 t, t, -1;"
        )
    if operation.has("cc"):
        operands[0], after = outputs[0], f"{carry}c.u32 t, 0, 0; setp.ne.u32 {outputs[1]}, t, 0;"
    if operation.name == "lop3":
        operands[4] = "0xCA" if count == "4" else "0x1E"
    if operation.name[0] == "v":
        operands = [each + part for each, part in zip(operands, _selectors(name, int(count)), strict=False)]
    return f"{before} {opcode} {', '.join(operands)}; {after}"


def _transfer(register: str, dtype: np.dtype, column: int, *, stores: bool) -> str:
    at, bits = f"[at+{8 * CASES * column}]", 8 * dtype.itemsize
    if dtype.kind == "b":
        moved = f"selp.u32 t, 1, 0, {register}; st.global.u32 {at}, t;"
        return (
            f".reg .pred {register};",
            moved if stores else f"ld.global.u32 t, {at}; setp.ne.u32 {register}, t, 0;",
        )
    moved = f"st.global.b{bits} {at}, {register};" if stores else f"ld.global.b{bits} {register}, {at};"
    return f".reg .b{max(bits, 16)} {register};", moved


def probe(name: str) -> Probe:
    operation = operation_named(name)
    takes, compute, _ = lane_function(operation)
    with np.errstate(all="ignore"):
        results = compute(*(np.ones((), dtype)[()] for dtype in takes))
    gives = [each.dtype for each in (results if operation.results > 1 else [results])]
    inputs, outputs = (
        [f"a{index}" for index in range(len(takes))],
        [f"d{index}" for index in range(len(gives))],
    )
    columns = []
    for index, dtype in enumerate(takes):
        type_name = {"<f4": "f32", "<f8": "f64"}.get(
            dtype.str, operation.types[0 if operation.name == "selp" else -1]
        )
        values = _values(f"{type_name}{index}", type_name, dtype.itemsize)
        columns.append(
            values & (1 if dtype.kind == "b" else 31 if (operation.name, index) == ("fns", 1) else 2**64 - 1)
        )
    if operation.name in ("sin", "cos"):  # the manual's bound holds for one turn
        columns[0] *= ~(np.abs(columns[0].astype("<u4").view("<f4")) > np.pi)
    loads = [_transfer(*each, stores=False) for each in zip(inputs, takes, range(8), strict=False)]
    stores = [
        _transfer(*each, stores=True) for each in zip(outputs, gives, range(len(takes), 8), strict=False)
    ]
    ptx = f"""{HEADER}.visible .entry probe(.param .u64 data) {{
        .reg .b32 t, u; .reg .b64 at; {" ".join(declaration for declaration, _ in loads + stores)}
        ld.param.u64 at, [data]; mov.u32 t, %tid.x; mov.u32 u, %ctaid.x; mad.lo.u32 t, u, 256, t;
        mad.wide.u32 at, t, 8, at;
        {" ".join(text for _, text in loads)}
        {_instruction(name, operation, inputs, outputs)}
        {" ".join(text for _, text in stores)}
        ret; }}"""
    data = np.concatenate(columns).tobytes()
    inexact = operation.types[0].removesuffix("x2") if operation.choice("approx", "full") else ""
    bound = _HALF_BOUNDS.get(inexact) or (
        (2**-19, 0) if inexact == "f64" else BOUNDS[operation.name] if inexact else (0, 0)
    )
    any_nan = operation.types[0] * (
        "f64" in operation.types and not operation.name.startswith(("set", "test", "selp", "slct"))
    )
    return Probe(
        name,
        ptx,
        data + bytes(8 * CASES * len(gives)),
        len(data),
        256,
        CASES // 256,
        None,
        inexact,
        bound,
        any_nan,
    )
