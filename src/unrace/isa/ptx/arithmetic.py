"""Instructions that take a thread's registers to its registers (PTX ISA 9.7.1 to 9.7.9)."""

from unrace.ir import ops
from unrace.ir.operands import items_of
from unrace.isa.ptx.declarations import type_bytes
from unrace.isa.ptx.decoding.modifiers import Binder, Modifiers

NAMES = frozenset(
    """abs add addc and bfe bfi bfind bmsk brev clz cnot copysign cos cvt cvta div dp2a dp4a ex2 fma fns
    getctarank isspacep lg2 lop3 mad mad24 madc mapa max min mul mul24 neg not or popc prmt rcp rem rsqrt sad
    selp set setp shf shl shr sin slct sqrt sub subc szext tanh testp xor""".split()  # noqa: SIM905
)
_TYPE = r"pred|[bsu](?:2|4|8|16|32|64)|[su]16x2|s2f6x2|(?:b?f16|f32|u?e\dm\d)(?:x[24])?|f64|tf32"
_MODIFIER = (
    r"r[nzmp]i?|rna|rs|ftz|sat|satfinite|relu|approx|full|NaN|xorsign|abs|oob|hi|lo|wide|cc|shiftamt|clamp|wrap|l|r"
    r"|(?:eq|ne|lt|le|gt|ge)u?|ls|hs|num|nan|and|or|xor|f4e|b4e|rc8|ecl|ecr|rc16|pack|to|scaled::n2::ue8m0"
    r"|finite|infinite|number|notanumber|normal|subnormal"
)


def compute(modifiers: Modifiers, *, name: str) -> Binder:
    operation = ops.Operation(name, modifiers.every(_TYPE), modifiers.every(_MODIFIER), modifiers.space()[0])
    return lambda to, *arguments: ops.Compute(operation, items_of(to), arguments)


def move(modifiers: Modifiers) -> Binder:
    type_name = modifiers.required(_TYPE)
    modifiers.vector()
    bits = 1 if type_name == "pred" else 8 * type_bytes(type_name)
    return lambda to, source: ops.Move(bits, items_of(to), items_of(source))
