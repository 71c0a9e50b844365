"""Instructions that take a thread's registers to its registers (PTX ISA 9.7.1 to 9.7.9, and 9.7.18).

`FORMS` has a row for each form in the manual: the names, a pattern for the types, the modifiers, and how
many operands it reads. Each word of the modifiers is a choice of one, which a `?` makes optional.
"""

import re

from unrace.ir import ops
from unrace.ir.operands import CARRY, Operand, items_of
from unrace.isa.ptx.declarations import type_bytes
from unrace.isa.ptx.decoding.modifiers import Binder, Modifiers, Unsupported

_TYPE = r"pred|[bsu](?:2|4|8|16|32|64)|[su]16x2|s2f6x2|(?:b?f16|f32|u?e\dm\d)(?:x[24])?|f64|tf32"
_INTEGER, _BITS, _ANY = "[su](16|32|64)", "b(16|32|64)", "([bsu](16|32|64)|f32|f64)"
_CONVERTED, _FLOAT = "[su](8|16|32|64)", "(b?f16|f32|f64)"
_F16, _BF16, _HALVES, _NARROW = "f16(x2)?", "bf16(x2)?", "b?f16(x2)?", "(e4m3|e5m2|e2m1|e2m3|e3m2)"
_ROUND, _TO_INTEGER, _LOGIC = "rn|rz|rm|rp", "rni|rzi|rmi|rpi", "and|or|xor"
_ORDER = "eq|ne|lt|le|gt|ge"
_INTEGER_ORDER, _FLOAT_ORDER = _ORDER + "|lo|ls|hi|hs", _ORDER + "|equ|neu|ltu|leu|gtu|geu|num|nan"
_FLOAT_SET = "([suf]32|b?f16) f(32|64)|([su](16|32)|b?f16) b?f16|([su]32|b?f16x2) b?f16x2"
_VIDEO, _SCALED = "[su]32 [su]32 [su]32", "scaled::n2::ue8m0"

FORMS: list[tuple[str, str, str, int | tuple[int, ...]]] = [
    # Integers
    ("add sub min max div rem", _INTEGER, "", 2),
    ("add min max", "[su]16x2", "", 2),
    ("add sub", "s32", "sat", 2),
    ("min max", "s32|s16x2", "relu", 2),
    ("abs neg", "s(16|32|64)", "", 1),
    ("mul", _INTEGER, "hi|lo", 2),
    ("mad", _INTEGER, "hi|lo", 3),
    ("mul", "[su](16|32)", "wide", 2),
    ("mad", "[su](16|32)", "wide", 3),
    ("mul24", "[su]32", "hi|lo", 2),
    ("mad24", "[su]32", "hi|lo", 3),
    ("mad mad24", "s32", "hi sat", 3),
    ("sad", _INTEGER, "", 3),
    ("dp4a", "[su]32 [su]32", "", 3),
    ("dp2a", "[su]32 [su]32", "hi|lo", 3),
    ("add sub", "[su](32|64)", "cc", 2),
    ("mad", "[su](32|64)", "hi|lo cc", 3),
    ("addc subc", "[su](32|64)", "cc?", 2),
    ("madc", "[su](32|64)", "hi|lo cc?", 3),
    # Bits
    ("and or xor", f"pred|{_BITS}", "", 2),
    ("not", f"pred|{_BITS}", "", 1),
    ("cnot", _BITS, "", 1),
    ("lop3", "b32", "", 4),
    ("lop3", "b32", "and|or", 5),
    ("shl", _BITS, "", 2),
    ("shr", "[bsu](16|32|64)", "", 2),
    ("shf", "b32", "l|r clamp|wrap", 3),
    ("popc clz brev", "b(32|64)", "", 1),
    ("bfind", "[su](32|64)", "shiftamt?", 1),
    ("fns", "b32", "", 3),
    ("bfe", "[su](32|64)", "", 3),
    ("bfi", "b(32|64)", "", 4),
    ("szext", "[su]32", "clamp|wrap", 2),
    ("bmsk", "b32", "clamp|wrap", 2),
    ("prmt", "b32", "f4e|b4e|rc8|ecl|ecr|rc16?", 3),
    # Floats
    ("add sub mul", "f32", f"{_ROUND}? ftz? sat?", 2),
    ("add sub mul", "f32x2", f"{_ROUND}? ftz?", 2),
    ("add sub mul", "f64", f"{_ROUND}?", 2),
    ("add sub mul", _F16, "rn? ftz? sat?", 2),
    ("add sub mul", _BF16, "rn?", 2),
    ("add sub", "f32 b?f16", f"{_ROUND}? sat?", 2),
    ("fma mad", "f32", f"{_ROUND} ftz? sat?", 3),
    ("fma", "f32x2", f"{_ROUND} ftz?", 3),
    ("fma mad", "f64", _ROUND, 3),
    ("fma", _F16, "rn ftz? sat|relu? oob?", 3),
    ("fma", _BF16, "rn relu? oob?", 3),
    ("fma", "f32 b?f16", f"{_ROUND} sat?", 3),
    ("div", "f32", f"{_ROUND}|approx|full ftz?", 2),
    ("div", "f64", _ROUND, 2),
    ("rcp sqrt", "f32", f"{_ROUND}|approx ftz?", 1),
    ("rcp sqrt", "f64", f"{_ROUND} ftz?", 1),
    ("rcp rsqrt", "f64", "approx ftz?", 1),
    ("rsqrt sin cos lg2 ex2", "f32", "approx ftz?", 1),
    ("ex2", _HALVES, "approx ftz?", 1),
    ("tanh", f"f32|{_HALVES}", "approx", 1),
    ("abs neg", f"f32|{_F16}", "ftz?", 1),
    ("abs neg", f"f64|{_BF16}", "", 1),
    ("min max", "f32", "ftz? NaN? abs?", (2, 3)),
    ("min max", _HALVES, "ftz? NaN?", 2),
    ("min max", f"f32|{_HALVES}", "ftz? NaN? xorsign abs", 2),
    ("min max copysign", "f32|f64", "", 2),
    ("testp", "f32|f64", "finite|infinite|number|notanumber|normal|subnormal", 1),
    # Comparison and selection
    ("setp", "[bsu](16|32|64)", _INTEGER_ORDER, 2),
    ("setp", "[bsu](16|32|64)", f"{_INTEGER_ORDER} {_LOGIC}", 3),
    ("setp", f"f32|f64|{_HALVES}", f"{_FLOAT_ORDER} ftz?", 2),
    ("setp", f"f32|f64|{_HALVES}", f"{_FLOAT_ORDER} {_LOGIC} ftz?", 3),
    ("set", "([suf]32|b?f16) [bsu](16|32|64)", _INTEGER_ORDER, 2),
    ("set", "([suf]32|b?f16) [bsu](16|32|64)", f"{_INTEGER_ORDER} {_LOGIC}", 3),
    ("set", _FLOAT_SET, f"{_FLOAT_ORDER} ftz?", 2),
    ("set", _FLOAT_SET, f"{_FLOAT_ORDER} {_LOGIC} ftz?", 3),
    ("selp", _ANY, "", 3),
    ("slct", f"{_ANY} s32", "", 3),
    ("slct", f"{_ANY} f32", "ftz?", 3),
    # Conversions
    ("cvt", f"{_CONVERTED} {_CONVERTED}", "sat?", 1),
    ("cvt", f"{_CONVERTED} {_FLOAT}", f"{_TO_INTEGER} sat?", 1),
    ("cvt", f"{_CONVERTED} f32", f"{_TO_INTEGER} ftz sat?", 1),
    ("cvt", f"{_FLOAT} {_CONVERTED}", f"{_ROUND} sat?", 1),
    ("cvt", f"f32 {_CONVERTED}", f"{_ROUND} ftz sat?", 1),
    ("cvt", f"{_FLOAT} {_FLOAT}", f"{_ROUND}|{_TO_INTEGER}? sat?", 1),
    ("cvt", f"f32 {_FLOAT}|{_FLOAT} f32", f"{_ROUND}|{_TO_INTEGER}? ftz sat?", 1),
    ("cvt", "(b?f16|tf32) f32", "rn|rz relu? satfinite?", 1),
    ("cvt", "tf32 f32", "rna satfinite?", 1),
    ("cvt", "b?f16x2 f32", "rn|rz relu? satfinite?", 2),
    ("cvt", "b?f16x2 f32", "rs relu? satfinite?", 3),
    ("cvt", f"{_NARROW}x2 f32", "rn satfinite relu?", 2),
    ("cvt", f"{_NARROW}x2 b?f16x2", "rn satfinite relu?", 1),
    ("cvt", f"{_NARROW}x4 f32", "rs satfinite relu?", 2),
    ("cvt", f"b?f16x2 {_NARROW}x2", "rn relu? satfinite?", 1),
    ("cvt", "ue8m0x2 f32", "rz|rp satfinite?", 2),
    ("cvt", "ue8m0x2 bf16x2", "rz|rp satfinite?", 1),
    ("cvt", "bf16x2 ue8m0x2", "rn", 1),
    ("cvt", "s2f6x2 f32", f"rn satfinite relu? {_SCALED}?", (2, 3)),
    ("cvt", "s2f6x2 bf16x2|bf16x2 s2f6x2", f"rn satfinite? relu? {_SCALED}?", (1, 2)),
    ("cvt", "[su]16 s32", "pack sat", 2),
    ("cvt", "[su][248] s32 b32", "pack sat", 3),
    # Addresses
    ("cvta", "u32|u64", "to?", 1),
    ("isspacep", "", "", 1),
    ("mapa", "u32|u64", "", 2),
    ("getctarank", "u32|u64", "", 1),
    # Video
    ("vadd vsub vabsdiff vmin vmax", _VIDEO, "sat?", (2, 3)),
    ("vadd vsub vabsdiff vmin vmax", _VIDEO, "sat? add|min|max", 3),
    ("vshl vshr", "[su]32 [su]32 u32", "sat? clamp|wrap", (2, 3)),
    ("vshl vshr", "[su]32 [su]32 u32", "sat? clamp|wrap add|min|max", 3),
    ("vmad", _VIDEO, "po? sat? shr7|shr15?", 3),
    ("vset", "[su]32 [su]32", _ORDER, (2, 3)),
    ("vset", "[su]32 [su]32", f"{_ORDER} add|min|max", 3),
    ("vadd2 vsub2 vavrg2 vabsdiff2 vmin2 vmax2", _VIDEO, "sat|add?", 3),
    ("vadd4 vsub4 vavrg4 vabsdiff4 vmin4 vmax4", _VIDEO, "sat|add?", 3),
    ("vset2 vset4", "[su]32 [su]32", f"{_ORDER} add?", 3),
]
NAMES = frozenset(name for names, *_ in FORMS for name in names.split())
_TAKE_A_SPACE, _TAKE_THE_CARRY = ("cvta", "isspacep", "mapa", "getctarank"), ("addc", "subc", "madc")
_SELECTED = re.compile(r"(.+)\.([bh]\d+)")


def compute(modifiers: Modifiers, *, name: str) -> Binder:
    types = modifiers.every(_TYPE)
    space = modifiers.space()[0] if name in _TAKE_A_SPACE else ops.StateSpace.GENERIC
    written = tuple(modifiers.left)
    counts = _operand_counts(name, types, modifiers)
    carry = (CARRY,) if name in _TAKE_THE_CARRY else ()
    operations = {
        (count, results): ops.Operation(name, types, written, space, count + len(carry), results)
        for count in counts
        for results in ((1, 2) if name in ("setp", "lop3") else (1,))
    }

    def bind(to: Operand, *arguments: Operand) -> ops.Op:
        destinations = items_of(to)
        operation = operations[len(arguments), len(destinations)]
        if "cc" in written:
            return ops.Compute(operation._replace(results=2), (to, CARRY), arguments + carry)
        if name.startswith("v"):
            (to, *registers), selectors = zip(*map(_selected, (to, *arguments)), strict=True)
            return ops.Compute(operation._replace(selectors=selectors), (to,), tuple(registers))
        return ops.Compute(operation, destinations, arguments + carry)

    return bind


def move(modifiers: Modifiers) -> Binder:
    type_name = modifiers.required(_TYPE)
    modifiers.vector()
    bits = 1 if type_name == "pred" else 8 * type_bytes(type_name)
    return lambda to, source: ops.Move(bits, items_of(to), items_of(source))


def _operand_counts(name: str, types: tuple[str, ...], modifiers: Modifiers) -> set[int]:
    """Of the forms that fit. If none does, it leaves the modifiers that the nearest form has no place for."""
    counts: set[int] = set()
    leftovers = []
    for names, pattern, choices, count in FORMS:
        if name in names.split() and re.fullmatch(pattern, " ".join(types)):
            trial = Modifiers(modifiers.left)
            if all(trial.has(choice.rstrip("?")) or choice.endswith("?") for choice in choices.split()):
                leftovers.append(trial.left)
                counts.update(() if trial.left else (count,) if isinstance(count, int) else count)
    if not leftovers:
        raise Unsupported
    modifiers.left = min(leftovers, key=len)
    return counts


def _selected(operand: Operand) -> tuple[Operand, str]:
    """A video instruction's register, and the part of it that is named."""
    match = _SELECTED.fullmatch(operand) if isinstance(operand, str) else None
    return (match[1], match[2]) if match else (operand, "")
