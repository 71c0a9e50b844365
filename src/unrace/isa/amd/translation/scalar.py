"""The scalar ALU (CDNA3 and CDNA4 guides, 12.1 to 12.4). Every lane of a wave computes the same."""

import re
from collections.abc import Callable
from functools import cache, partial

from unrace.ir.operands import Scalar
from unrace.isa.amd.translation.definitions import ACTIVE, CONDITION, EXEC, Place, View
from unrace.isa.amd.translation.exec_masks import MASK_LOGIC
from unrace.isa.amd.translation.expressions import PAIR, WORD
from unrace.isa.amd.translation.registers import Step

Formula = Callable[..., Scalar]
_COMPARISON = re.compile(r"s_cmp(k?)_(eq|lg|gt|ge|lt|le)_([iu])(32|64)")
_WORD_SIZED = {"s_bcnt1_i32_b64", "s_ff1_i32_b64", "s_flbit_i32_b64"}


def lowest_bit(e: Step, a: Scalar, bits: int = 32) -> Scalar:
    return e.select(e.nonzero(a, bits), e.do(f"clz.b{bits}", e.do(f"brev.b{bits}", a)), WORD)


def leading_zeros(e: Step, a: Scalar, bits: int = 32) -> Scalar:
    return e.select(e.nonzero(a, bits), e.do(f"clz.b{bits}", a), WORD)


def reversed_bits(e: Step, a: Scalar) -> Scalar:
    return int(f"{a:032b}"[::-1], 2) if isinstance(a, int) else e.do("brev.b32", a)


def as_in_ptx(formula: str) -> Formula:
    return lambda e, *arguments: e.do(formula, *arguments)


# Those that set SCC set it where the result is not zero.
WORDS: dict[str, Formula] = {
    "mov_b32": lambda e, a: a,
    "not_b32": Step.not_,
    "and_b32": Step.and_,
    "or_b32": Step.or_,
    "xor_b32": Step.xor,
    "xnor_b32": lambda e, a, b: e.not_(e.xor(a, b)),
    "mul_hi_u32": as_in_ptx("mul.hi.u32"),
    "mul_hi_i32": as_in_ptx("mul.hi.s32"),
    "bfm_b32": lambda e, bits, start: e.shl(e.sub(e.shl(1, bits), 1), start),
}
_WORDS: dict[str, Formula] = WORDS | {
    "andn2_b32": lambda e, a, b: e.and_(a, e.not_(b)),
    "orn2_b32": lambda e, a, b: e.or_(a, e.not_(b)),
    "nand_b32": lambda e, a, b: e.not_(e.and_(a, b)),
    "nor_b32": lambda e, a, b: e.not_(e.or_(a, b)),
    "lshl_b32": Step.shl,
    "lshr_b32": Step.shr,
    "ashr_i32": lambda e, a, by: e.shr(a, by, "s"),
    "mul_i32": Step.mul,
    "abs_i32": as_in_ptx("abs.s32"),
    "absdiff_i32": lambda e, a, b: e.do("abs.s32", e.sub(a, b)),
    "bfe_u32": lambda e, a, field: e.field(a, field, e.field(field, 16, 7)),
    "bfe_i32": lambda e, a, field: e.field(a, field, e.field(field, 16, 7), "s"),
    "brev_b32": reversed_bits,
    "bcnt1_i32_b32": as_in_ptx("popc.b32"),
    "bcnt0_i32_b32": lambda e, a: e.do("popc.b32", e.not_(a)),
    "ff1_i32_b32": lowest_bit,
    "ff0_i32_b32": lambda e, a: lowest_bit(e, e.not_(a)),
    "flbit_i32_b32": leading_zeros,
    "flbit_i32": lambda e, a: leading_zeros(e, e.xor(a, e.shr(a, 31, "s"))),
    "sext_i32_i8": lambda e, a: e.field(a, 0, 8, "s"),
    "sext_i32_i16": lambda e, a: e.field(a, 0, 16, "s"),
    "pack_ll_b32_b16": lambda e, a, b: e.insert(b, a, 16, 16),
    "pack_lh_b32_b16": lambda e, a, b: e.insert(a, b, 0, 16),
    "pack_hh_b32_b16": lambda e, a, b: e.insert(e.shr(a, 16), b, 0, 16),
    "cselect_b32": lambda e, a, b: e.select(e.read(CONDITION), a, b),
}
# Their first operand has 64 bits, but for bfm's, and their second 32.
_PAIRS: dict[str, Formula] = {
    "lshl_b64": lambda e, a, by: e.do("shl.b64", a, e.and_(by, 63)),
    "lshr_b64": lambda e, a, by: e.do("shr.u64", a, e.and_(by, 63)),
    "ashr_i64": lambda e, a, by: e.do("shr.s64", a, e.and_(by, 63)),
    "bfe_u64": lambda e, a, field: e.do("bfe.u64", a, e.and_(field, 63), e.field(field, 16, 7)),
    "bfe_i64": lambda e, a, field: e.do("bfe.s64", a, e.and_(field, 63), e.field(field, 16, 7)),
    "brev_b64": as_in_ptx("brev.b64"),
    "bcnt1_i32_b64": as_in_ptx("popc.b64"),
    "ff1_i32_b64": lambda e, a: lowest_bit(e, a, 64),
    "flbit_i32_b64": lambda e, a: leading_zeros(e, a, 64),
}


def translate(step: Step) -> None:
    """A result that is not given here is unknown."""
    name, terms = step.name.removeprefix("s_"), step.terms
    if name in _WORDS:
        _give_word(step, _WORDS[name](step, *map(step.word, terms[1:])))
    elif logic := MASK_LOGIC.fullmatch(step.name):
        _mask_logic(step, logic[1], logic[2])
    elif compared := _COMPARISON.fullmatch(step.name):
        _compare(step, *compared.groups())
    elif name in _PAIRS:
        value = _PAIRS[name](step, step.pair(terms[1]), *map(step.word, terms[2:]))
        _give_word(step, value) if step.name in _WORD_SIZED else _give_pair(step, value)
    elif re.fullmatch(r"(?:add|addc|sub|subb)_[iu]32", name):
        _sum(step, name)
    elif re.fullmatch(r"(?:min|max)_[iu]32", name):
        a, b, kind = step.word(terms[1]), step.word(terms[2]), name[4:].replace("i", "s")
        step.give(terms[0], step.do(f"{name[:3]}.{kind}", a, b))
        step.give_at(CONDITION, partial(step.do, f"setp.{'lt' if 'min' in name else 'gt'}.{kind}", a, b))
    elif re.fullmatch(r"lshl\d_add_u32", name):
        step.give(terms[0], step.add(step.shl(step.word(terms[1]), int(name[4])), step.word(terms[2])))
    elif name in ("cselect_b64", "cmov_b64"):
        chosen, other, condition = terms[1], terms[2 if "select" in name else 0], step.read(CONDITION)
        step.give(terms[0], lambda: step.select(condition, step.mask(chosen), step.mask(other), 1), View.MASK)
        step.give(
            terms[0], lambda: step.select(condition, step.pair(chosen), step.pair(other), 64), View.PAIR
        )
    else:
        _in_place(step, name)


def with_carry(
    step: Step, kind: str, a: Scalar, b: Scalar, carry: Scalar = 0
) -> tuple[Scalar, Callable[[], Scalar]]:
    """An `add` or a `sub`, and its carry. Notes when it is the upper half of a 64-bit one."""
    combine = step.add if kind == "add" else step.sub
    partial_sum = combine(a, b)
    total = combine(partial_sum, step.select(carry, 1, 0))
    if (lower := step.formula(carry))[0] == f"{kind}.out":
        step.listing.made_by[total := step.copy(total)] = f"{kind}.carry", (*lower[1], a, b)

    def carry_out() -> Scalar:
        first, second = (
            ((partial_sum, a), (total, partial_sum)) if kind == "add" else ((a, b), (partial_sum, total))
        )
        out: Scalar = step.do("setp.lt.u32", *first)
        out = step.both(
            step.either(out, step.do("setp.lt.u32", *second)) if carry else out,
            step.active if step.name[0] == "v" else 1,
        )
        if not carry:
            step.listing.made_by[out := step.copy(out, 1)] = f"{kind}.out", (total, a, b)
        return out

    return total, carry_out


def _give_word(step: Step, value: Scalar) -> None:
    step.give(step.terms[0], value)
    step.give_at(CONDITION, partial(step.nonzero, value))


def _give_pair(step: Step, value: Scalar) -> None:
    step.give(step.terms[0], value, View.PAIR)
    step.give_at(CONDITION, partial(step.nonzero, value, 64))


def _sum(step: Step, name: str) -> None:
    a, b = map(step.word, step.terms[1:])
    total, carry = with_carry(step, name[:3], a, b, step.read(CONDITION) if name[3] != "_" else 0)
    step.give(step.terms[0], total)
    if name.endswith("u32"):
        step.give_at(CONDITION, carry)


def _compare(step: Step, has_constant: str, relation: str, kind: str, bits: str) -> None:
    a, b = map(step.pair if bits == "64" else step.word, step.terms)
    if has_constant:
        b = _short(b) if kind == "i" else step.and_(b, 0xFFFF)
    formula = f"setp.{relation.replace('lg', 'ne')}.{kind.replace('i', 's')}{bits}"
    step.give_at(CONDITION, step.do(formula, a, b))


def _short(constant: Scalar) -> int:
    return (int(constant) & 0xFFFF ^ 0x8000) - 0x8000 & WORD


def _in_place(step: Step, name: str) -> None:
    """Those that take a 16-bit constant, or read their own destination."""
    if len(step.terms) != 2:
        return
    target, source = step.terms
    old, given = partial(step.word, target), partial(step.word, source)
    formulas: dict[str, Callable[[], Scalar]] = {
        "movk_i32": lambda: _short(given()),
        "addk_i32": lambda: step.add(old(), _short(given())),
        "mulk_i32": lambda: step.mul(old(), _short(given())),
        "cmovk_i32": lambda: step.select(step.read(CONDITION), _short(given()), old()),
        "cmov_b32": lambda: step.select(step.read(CONDITION), given(), old()),
        "bitset0_b32": lambda: step.and_(old(), step.not_(step.shl(1, given()))),
        "bitset1_b32": lambda: step.or_(old(), step.shl(1, given())),
    }
    if name in formulas:
        step.give(target, formulas[name]())
    elif name in ("bitcmp0_b32", "bitcmp1_b32"):
        step.give_at(CONDITION, step.do("setp.eq.u32", step.field(old(), given(), 1), int(name[6])))


def _mask_logic(step: Step, name: str, variant: str | None) -> None:
    """The same bits serve as masks and as numbers, so each form is made only if something reads it."""
    target, *sources = (*step.terms, "exec") if variant else step.terms
    masks = [partial(step.mask, each) if each != "exec" else lambda: step.active for each in sources]
    pairs = [
        partial(step.pair, each) if each != "exec" else lambda: step.ballot(step.active) for each in sources
    ]
    on_masks = {"and": step.both, "or": step.either, "xor": step.differ}
    on_pairs: dict[str, Formula] = {each: partial(step.do, f"{each}.b64") for each in on_masks}
    mask = cache(lambda: _logic(name, [each() for each in masks], on_masks, step.opposite))
    pair = cache(
        lambda: _logic(name, [each() for each in pairs], on_pairs, lambda a: step.do("xor.b64", a, PAIR))
    )
    if variant:
        step.give_at(ACTIVE, mask)
        step.give_at(Place(View.PAIR, EXEC), lambda: step.ballot(mask()))
    step.give(target, masks[-1] if variant == "_saveexec" else mask, View.MASK)
    step.give(target, pairs[-1] if variant == "_saveexec" else pair, View.PAIR)
    is_mask = variant or any(getattr(each, "first", None) == EXEC for each in step.terms)
    step.give_at(CONDITION, lambda: step.any_lane(mask()) if is_mask else step.nonzero(pair(), 64))
    if name == "mov" and getattr(sources[0], "first", EXEC) != EXEC:
        for index in (0, 1):
            step.give(target, partial(step.word, sources[0], index), index=index)


def _logic(name: str, values: list[Scalar], combine: dict[str, Formula], invert: Formula) -> Scalar:
    if len(values) == 1:
        return invert(values[0]) if name == "not" else values[0]
    if name[-1] in "12":
        values[int(name[-1]) - 1] = invert(values[int(name[-1]) - 1])
        name = name[:-2]
    return combine[name](*values) if name in combine else invert(combine[name.replace("n", "", 1)](*values))
