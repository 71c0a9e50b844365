"""The vector ALU (CDNA3 and CDNA4 guides, 12.7 to 12.11).

Integer instructions, and the float ones that a compiler divides integers with, are spelt out. The rest become
functions with no known value, which is enough to tell whether two threads store the same.
"""

import operator
import re
from functools import partial, reduce
from itertools import permutations, product

from unrace.ir import ops
from unrace.ir.operands import Scalar
from unrace.isa.amd.opcodes import Kind, classify
from unrace.isa.amd.statements import Register, Term
from unrace.isa.amd.translation import lanes, scalar
from unrace.isa.amd.translation.definitions import ACTIVE, View
from unrace.isa.amd.translation.expressions import WORD
from unrace.isa.amd.translation.registers import Lanes, Step
from unrace.isa.amd.translation.scalar import Formula, as_in_ptx

_COMPARISON = re.compile(r"v_cmp(x?)_(\w+)_([iuf])(16|32|64)")
_ONE_BLOCK = re.compile(
    r"v_mfma_(?:scale_)?[fi]32_(16|32)x.*"
)  # if the result has just one block's registers
_WITH_CARRY = re.compile(r"v_(add|sub)([cb]?)(rev)?_co_u32")
_FLOAT_RELATIONS = {
    "lg": "ne",
    "o": "num",
    "u": "nan",
    "nge": "ltu",
    "nlg": "equ",
    "ngt": "leu",
    "nle": "gtu",
}
_FLOAT_RELATIONS |= {"neq": "neu", "nlt": "geu"}
_PARTS = {f"BYTE_{n}": (8 * n, 8) for n in range(4)} | {"WORD_0": (0, 16), "WORD_1": (16, 16)}


def _permute(e: Step, a: Scalar, b: Scalar, selector: Scalar) -> Scalar:
    if not isinstance(selector, int):
        return e.function("v_perm_b32", a, b, selector)
    choices = selector.to_bytes(4, "little")
    nibbles = sum((c if c < 8 else 2 * c - 7 if c < 12 else 0) << 4 * at for at, c in enumerate(choices))
    kept, ones = (
        sum(0xFF << 8 * at for at, c in enumerate(choices) if c in among)
        for among in (range(12), range(13, 256))
    )
    value: Scalar = e.do("prmt.b32", b, a, nibbles)
    return value if kept == WORD else e.or_(e.and_(value, kept), ones)


def _by_truth_table(e: Step, *values: Scalar) -> Scalar:
    """As two plain operations if they will do, which keeps an address's form; else as a sum of products."""
    table, columns = e.statement.number("bitop3"), (0xF0, 0xCC, 0xAA)
    plain = {operator.and_: e.and_, operator.or_: e.or_, operator.xor: e.xor}
    for inner, outer, (a, b, c) in product(plain, plain, ((0, 1, 2), (0, 2, 1), (1, 2, 0))):
        if outer(inner(columns[a], columns[b]), columns[c]) == table:
            return plain[outer](plain[inner](values[a], values[b]), values[c])
    total: Scalar = 0
    for term in range(8):
        if sum(table >> row & 1 for row in range(8) if row & term == row) % 2:
            factors = [value for at, value in enumerate(values) if term >> 2 - at & 1]
            total = e.xor(total, reduce(e.and_, factors) if factors else WORD)
    return total


def _lanes_below(e: Step, mask: Scalar, base: Scalar, half: int) -> Scalar:
    start = e.at_entry()
    below = start.halves(start.do("sub.s64", start.do("shl.b64", 1, e.lane()), 1))[half]
    return e.add(e.do("popc.b32", e.and_(below, mask)), base)


def _median(e: Step, kind: str, a: Scalar, b: Scalar, c: Scalar) -> Scalar:
    return e.do(f"max.{kind}", e.do(f"min.{kind}", a, b), e.do(f"min.{kind}", e.do(f"max.{kind}", a, b), c))


def _of_three(formula: str) -> Formula:
    def combine(e: Step, *values: Scalar) -> Scalar:
        """A value meets its copy from another lane first, so that both lanes are seen to compute the same."""
        exchanged = (each for each in permutations(values) if e.formula(each[1]) == ("moved", each[:1]))
        a, b, c = next(exchanged, values)
        return e.do(formula, e.do(formula, a, b), c)

    return combine


def _two_halves(kind: str) -> Formula:
    return lambda e, a, b: e.insert(e.do(f"cvt.rn.{kind}.f32", b), e.do(f"cvt.rn.{kind}.f32", a), 16, 16)


def _for_each(names: tuple[str, ...], formula: Formula) -> dict[str, Formula]:
    return dict.fromkeys(names, formula)


def _from_byte(number: int) -> Formula:
    return lambda e, a: e.do("cvt.rn.f32.u32", e.field(a, 8 * number, 8))


_WORDS: dict[str, Formula] = {
    "med3_i32": lambda e, a, b, c: _median(e, "s32", a, b, c),
    "med3_u32": lambda e, a, b, c: _median(e, "u32", a, b, c),
    "lshlrev_b32": lambda e, by, a: e.shl(a, by),
    "lshrrev_b32": lambda e, by, a: e.shr(a, by),
    "ashrrev_i32": lambda e, by, a: e.shr(a, by, "s"),
    "lshlrev_b16": lambda e, by, a: e.shl(a, e.and_(by, 15)),
    "lshrrev_b16": lambda e, by, a: e.shr(e.and_(a, 0xFFFF), e.and_(by, 15)),
    "ashrrev_i16": lambda e, by, a: e.shr(e.field(a, 0, 16, "s"), e.and_(by, 15), "s"),
    "mul_u32_u24": lambda e, a, b: e.mul(e.field(a, 0, 24), e.field(b, 0, 24)),
    "mul_i32_i24": as_in_ptx("mul24.lo.s32"),
    "mul_hi_u32_u24": lambda e, a, b: e.do("mul.hi.u32", e.field(a, 0, 24), e.field(b, 0, 24)),
    "mul_hi_i32_i24": lambda e, a, b: e.do("mul.hi.s32", e.field(a, 0, 24, "s"), e.field(b, 0, 24, "s")),
    "mad_u32_u24": lambda e, a, b, c: e.add(e.mul(e.field(a, 0, 24), e.field(b, 0, 24)), c),
    "mad_i32_i24": lambda e, a, b, c: e.add(e.do("mul24.lo.s32", a, b), c),
    "mad_u32_u16": lambda e, a, b, c: e.add(e.mul(e.field(a, 0, 16), e.field(b, 0, 16)), c),
    "mad_i32_i16": lambda e, a, b, c: e.add(e.mul(e.field(a, 0, 16, "s"), e.field(b, 0, 16, "s")), c),
    "add3_u32": lambda e, a, b, c: e.add(e.add(a, b), c),
    "or3_b32": lambda e, a, b, c: e.or_(e.or_(a, b), c),
    "and_or_b32": lambda e, a, b, c: e.or_(e.and_(a, b), c),
    "xad_u32": lambda e, a, b, c: e.add(e.xor(a, b), c),
    "lshl_add_u32": lambda e, a, by, c: e.add(e.shl(a, by), c),
    "lshl_or_b32": lambda e, a, by, c: e.or_(e.shl(a, by), c),
    "add_lshl_u32": lambda e, a, b, by: e.shl(e.add(a, b), by),
    "bfe_u32": lambda e, a, start, bits: e.field(a, start, e.and_(bits, 31)),
    "bfe_i32": lambda e, a, start, bits: e.field(a, start, e.and_(bits, 31), "s"),
    "bfi_b32": lambda e, mask, a, b: e.or_(e.and_(mask, a), e.and_(e.not_(mask), b)),
    "alignbit_b32": lambda e, high, low, by: e.do("shf.r.wrap.b32", low, high, by),
    "alignbyte_b32": lambda e, high, low, by: e.do("shf.r.wrap.b32", low, high, e.shl(by, 3)),
    "perm_b32": _permute,
    "bfrev_b32": scalar.reversed_bits,
    "bcnt_u32_b32": lambda e, a, b: e.add(e.do("popc.b32", a), b),
    "ffbl_b32": scalar.lowest_bit,
    "ffbh_u32": scalar.leading_zeros,
    "ffbh_i32": lambda e, a: scalar.leading_zeros(e, e.xor(a, e.shr(a, 31, "s"))),
    "sad_u32": as_in_ptx("sad.u32"),
    "mbcnt_lo_u32_b32": lambda e, mask, base: _lanes_below(e, mask, base, 0),
    "mbcnt_hi_u32_b32": lambda e, mask, base: _lanes_below(e, mask, base, 1),
    "pack_b32_f16": lambda e, a, b: e.insert(b, a, 16, 16),
    "subrev_f32": lambda e, a, b: e.do("sub.rn.f32", b, a),
    "cvt_f32_u32": as_in_ptx("cvt.rn.f32.u32"),
    "cvt_f32_i32": as_in_ptx("cvt.rn.f32.s32"),
    "cvt_u32_f32": as_in_ptx("cvt.rzi.u32.f32"),
    "cvt_i32_f32": lambda e, a: e.and_(e.do("cvt.rzi.s32.f32", a), WORD),
    "cvt_f16_f32": as_in_ptx("cvt.rn.f16.f32"),
    "cvt_f32_f16": lambda e, a: e.do("cvt.f32.f16", e.and_(a, 0xFFFF)),
    "cvt_pk_f16_f32": _two_halves("f16"),
    "cvt_pk_bf16_f32": _two_halves("bf16"),
}
_WORDS |= scalar.WORDS
_WORDS |= _for_each(("accvgpr_read_b32", "accvgpr_write_b32", "accvgpr_mov_b32"), scalar.WORDS["mov_b32"])
_WORDS |= _for_each(("add_u32", "add_i32", "add_u16", "add_i16"), Step.add)
_WORDS |= _for_each(("sub_u32", "sub_i32", "sub_u16", "sub_i16"), Step.sub)
_WORDS |= _for_each(("subrev_u32", "subrev_u16"), lambda e, a, b: e.sub(b, a))
_WORDS |= _for_each(("mul_lo_u32", "mul_lo_u16"), Step.mul)
_WORDS |= {
    f"{n}_{k}": as_in_ptx(f"{n}.{k.replace('i', 's')}")
    for n in ("min", "max")
    for k in ("i32", "u32", "i16", "u16", "f32")
}
_WORDS |= {
    f"{n}3_{k}": _of_three(f"{n}.{k.replace('i', 's')}")
    for n in ("min", "max")
    for k in ("i32", "u32", "f32")
}
_WORDS |= _for_each(
    ("mad_legacy_u16", "mad_legacy_i16", "mad_u16", "mad_i16"), lambda e, a, b, c: e.add(e.mul(a, b), c)
)
_WORDS |= _for_each(("bitop3_b32", "bitop3_b16"), _by_truth_table)
_WORDS |= {f"{name}_f32": as_in_ptx(f"{name}.rn.f32") for name in ("add", "sub", "mul", "fma")}
_WORDS |= _for_each(("fmac_f32", "fmamk_f32", "fmaak_f32"), as_in_ptx("fma.rn.f32"))
# The hardware's is within 1 ulp, and the divisions that are built on it correct for that.
_WORDS |= _for_each(("rcp_f32", "rcp_iflag_f32"), as_in_ptx("rcp.rn.f32"))
_WORDS |= {
    f"{n}_f32": as_in_ptx(f"cvt.{r}.f32.f32")
    for n, r in (("trunc", "rzi"), ("floor", "rmi"), ("ceil", "rpi"), ("rndne", "rni"))
}
_WORDS |= {f"cvt_f32_ubyte{n}": _from_byte(n) for n in range(4)}
_WORDS["max_f32"] = lambda e, a, b: a if a == b else e.do("max.f32", a, b)  # LLVM quiets a NaN so
_SATURATING: dict[str, Formula] = {
    "sub_u32": lambda e, a, b: e.sub(e.do("max.u32", a, b), b),
    "add_u32": lambda e, a, b: e.add(e.do("min.u32", a, e.not_(b)), b),
    "sub_u16": lambda e, a, b: e.sub(e.do("max.u16", a, b), b),
    "add_u16": lambda e, a, b: e.add(e.do("min.u16", a, e.not_(b)), b),
}
_PAIRS: dict[str, Formula] = {
    "mov_b64": lambda e, a: e.pair(a),
    "lshl_add_u64": lambda e, a, by, c: e.add_wide(
        e.do("shl.b64", e.pair(a), e.word(by)) if by else e.pair(a), e.pair(c)
    ),
    "lshlrev_b64": lambda e, by, a: e.do("shl.b64", e.pair(a), e.and_(e.word(by), 63)),
    "lshrrev_b64": lambda e, by, a: e.do("shr.u64", e.pair(a), e.and_(e.word(by), 63)),
    "ashrrev_i64": lambda e, by, a: e.do("shr.s64", e.pair(a), e.and_(e.word(by), 63)),
    "mad_u64_u32": lambda e, _, a, b, c: e.add_wide(e.do("mul.wide.u32", e.word(a), e.word(b)), e.pair(c)),
    "mad_i64_i32": lambda e, _, a, b, c: e.add_wide(e.do("mul.wide.s32", e.word(a), e.word(b)), e.pair(c)),
}
# Where a compiler wants only these, it leaves whatever was there in the operands' upper halves.
_LOW_HALVES = _for_each(
    ("mad_u64_u32", "mad_i64_i32"), lambda e, _, a, b, c: e.add(e.mul(e.word(a), e.word(b)), e.word(c))
)


def translate(step: Step) -> None:
    name, kind = step.name.removeprefix("v_"), classify(step.name)[0]
    is_adjusted = not step.modifiers.keys().isdisjoint(("clamp", "mul", "div", "op_sel"))
    saturates = "clamp" in step.modifiers and "op_sel" not in step.modifiers and name in _SATURATING
    if saturates or (name in _WORDS and not is_adjusted):
        sources = (*step.terms[1:], *step.terms[:1] * bool(kind & Kind.ACCUMULATES))
        value = (_SATURATING if saturates else _WORDS)[name](step, *_sources(step, sources))
        is_short = name.endswith("16") and "32" not in name
        _give(step, step.and_(value, 0xFFFF) if is_short else value)
    elif name == "cndmask_b32":
        other, chosen = _sources(step, step.terms[1:3])
        _give(step, step.select(step.mask(step.terms[3]), chosen, other))
    elif compared := _COMPARISON.fullmatch(step.name):
        _compare(step, *compared.groups())
    elif name in _PAIRS and not is_adjusted and not lanes.is_dpp(step):
        _give_pair(step, name)
    elif (summed := _WITH_CARRY.fullmatch(step.name)) and not is_adjusted:
        a, b = _sources(step, step.terms[2:4])[:: -1 if summed[3] else 1]
        total, carry = scalar.with_carry(step, summed[1], a, b, step.mask(step.terms[4]) if summed[2] else 0)
        _give(step, total)
        step.give(step.terms[1], carry, View.MASK)
    elif kind & Kind.MFMA:
        _matrix_product(step, bool(kind & Kind.ACCUMULATES))
    elif kind & (Kind.LANE | Kind.PERMLANE) or name == "swap_b32":
        lanes.exchange(step)
    elif name == "pk_mov_b32" or (kind & Kind.PACKED_F32 and "clamp" not in step.modifiers):
        for half in (0, 1):
            step.give(step.terms[0], partial(_packed_half, step, half), index=half)
    else:
        _unknown_function(step, kind)


def _give_pair(step: Step, name: str) -> None:
    target, *terms = step.terms
    step.give(target, pair := _PAIRS[name](step, *terms), View.PAIR)

    def low_half() -> Scalar:
        low = step.copy(_LOW_HALVES[name](step, *terms))
        step.listing.made_by[low] = "low", (pair,)
        return low

    if name in _LOW_HALVES and isinstance(pair, str):
        step.give(target, low_half)


def _sources(step: Step, terms: tuple[Term, ...]) -> list[Scalar]:
    values = []
    for number, term in enumerate(terms):
        value = lanes.moved_by_dpp(step, term) if number == 0 and lanes.is_dpp(step) else step.word(term)
        if part := _PARTS.get(step.modifiers.get(f"src{number}_sel", "")):
            value = step.field(value, *part, "s" if getattr(term, "sign_extended", False) else "u")
        if isinstance(term, Register) and (term.absolute or term.negated):
            sign = 1 << (15 if step.name.endswith("f16") else 31)
            value = step.and_(value, WORD ^ sign) if term.absolute else value
            value = step.xor(value, sign) if term.negated else value
        values.append(value)
    return values


def _give(step: Step, value: Scalar) -> None:
    target = step.terms[0]
    if part := _PARTS.get(step.modifiers.get("dst_sel", "")):
        rest = step.modifiers.get("dst_unused", "UNUSED_PRESERVE")
        if rest == "UNUSED_SEXT":
            value = step.shl(step.field(value, 0, part[1], "s"), part[0])
        else:
            value = step.insert(value, 0 if rest == "UNUSED_PAD" else step.word(target), *part)
    if lanes.is_dpp(step) and (written := lanes.written_by_dpp(step)) != 1:
        value = step.select(written, value, step.word(target))
    step.give(target, value)


def _compare(step: Step, sets_exec: str, relation: str, kind: str, bits: str) -> None:
    target, *terms = step.terms
    is_plain = all(term == Register(term.first, term.size) for term in terms if isinstance(term, Register))
    values = [step.pair(term) for term in terms] if bits == "64" else _sources(step, tuple(terms))
    if relation in ("f", "t", "tru"):
        outcome: Scalar = int(relation != "f")
    elif relation == "class" or (bits == "64" and not is_plain):
        outcome = step.nonzero(step.function(step.name, *values))
    else:
        relation = _FLOAT_RELATIONS.get(relation, relation)
        outcome = step.do(f"setp.{relation}.{kind.replace('i', 's')}{bits}", *values)
    step.give(target, outcome := step.both(outcome, step.active), View.MASK)
    if sets_exec:
        step.give_at(ACTIVE, outcome)


def _matrix_product(step: Step, accumulates: bool) -> None:
    target = step.terms[0]
    assert isinstance(target, Register)
    a, b, c, *scales = (step.words(term, Lanes.ALL) for term in step.terms[1:])
    a, b, c = (
        a + scales[0] if scales else a,
        b + scales[1] if scales else b,
        c + step.words(target, Lanes.ALL) if accumulates else c,
    )
    shape = _ONE_BLOCK.fullmatch(step.name)
    broadcasts = "f8f6f4" not in step.name and not step.modifiers.keys().isdisjoint(("cbsz", "blgp"))
    side = int(shape[1]) if shape and not broadcasts and int(shape[1]) ** 2 == target.size * ops.WAVE else 0
    results, arguments = tuple(step.fresh() for _ in range(target.size)), (*a, *b, *c)
    step.emit(ops.WaveMma(results, arguments, side, (len(a), len(b))), results, arguments)
    for index, result in enumerate(results):
        step.give(target, result, index=index)


def _packed_half(step: Step, half: int) -> Scalar:
    flags = step.statement.flags

    def source(number: int, upper: int) -> Scalar:
        term = step.terms[1 + number]
        return (
            step.word(term, upper)
            if isinstance(term, Register) or not upper
            else step.halves(step.pair(term))[1]
            if isinstance(term, int)
            else 0
        )

    if step.name == "v_pk_mov_b32":
        return source(half, flags("op_sel")[half])
    chosen, negated = (flags("op_sel_hi", 1), flags("neg_hi")) if half else (flags("op_sel"), flags("neg_lo"))
    values = [source(number, chosen[number]) for number in range(len(step.terms) - 1)]
    values = [
        step.xor(value, 1 << 31) if flag else value for value, flag in zip(values, negated, strict=False)
    ]
    return step.do(f"{step.name[5:8]}.rn.f32", *values)


def _unknown_function(step: Step, kind: int) -> None:
    target, *terms = step.terms
    if not isinstance(target, Register):
        return
    terms = terms[classify(step.name)[1] - 1 :] + [target] * bool(kind & Kind.ACCUMULATES)
    arguments = _sources(step, tuple(terms)) + [word for term in terms for word in step.words(term)[1:]]
    name = " ".join(
        [step.name, *(f"{key}:{value}" for key, value in step.modifiers.items() if "mask" not in key)]
    )
    for index in range(1, target.size):
        step.give(target, partial(step.function, f"{name} {index}", *arguments), index=index)
    value: Scalar = step.function(name, *arguments)
    if kind & Kind.MERGES:
        value = step.insert(value, step.word(target), *_merged_part(step))
    _give(step, value)


def _merged_part(step: Step) -> tuple[int, int]:
    """Where a conversion puts its narrow result."""
    selected = step.statement.flags("op_sel")
    if "_mix" in step.name:
        return 16 * ("mixhi" in step.name), 16
    if "_pk_" in step.name and "fp4" not in step.name:
        return 16 * selected[len(step.terms) - 1], 16
    return 8 * (selected[2] + 2 * selected[3]), 8
