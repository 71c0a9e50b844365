"""Moves between the lanes of a wave (CDNA3 and CDNA4 guides, 12.12 and 12.16; 13.3.9 for DPP)."""

import re
from functools import partial

from unrace.ir.operands import Scalar
from unrace.ir.ops import WAVE
from unrace.isa.amd.statements import Register, Term
from unrace.isa.amd.translation.definitions import Place, View
from unrace.isa.amd.translation.expressions import PAIR, Expressions
from unrace.isa.amd.translation.indexing import LONGEST_ARRAY, VGPRS, Indexed
from unrace.isa.amd.translation.registers import Lanes, Step
from unrace.isa.amd.translation.scalar import lowest_bit

_PATTERNS = re.compile(r"quad_perm|row_(?!mask)\w+|wave_\w+")
_EACH_ROW = 0x0001_0001_0001_0001


def exchange(step: Step) -> None:
    target, source, *rest = step.terms
    if step.name == "v_readfirstlane_b32":
        first = (
            0 if step.active == 1 else step.do("max.s32", lowest_bit(step, step.ballot(step.active), 64), 0)
        )
        step.give(target, step.from_lane(step.word(source), first))
    elif step.name == "v_readlane_b32":
        assert isinstance(source, Register)
        if isinstance(lane := rest[0], int):
            step.give(target, step.read(Place(View.LANE, source.first, lane)))
        else:
            step.give(target, step.from_lane(step.word(source, 0, Lanes.ALL), step.word(lane)))
    elif step.name == "v_writelane_b32":
        _write_lane(step, target, source, rest[0])
    elif step.name == "v_swap_b32":
        step.give(target, step.word(source))
        step.give(source, step.word(target))
    elif swap := re.fullmatch(r"v_permlane(16|32)_swap_b32", step.name):
        start, distance = step.at_entry(), int(swap[1])
        is_upper, partner = start.nonzero(start.and_(step.lane(), distance)), start.xor(step.lane(), distance)
        first, second = (step.word(each, 0, Lanes.ALL) for each in (target, source))
        step.give(target, lambda: step.select(is_upper, step.from_lane(second, partner), first))
        step.give(source, lambda: step.select(is_upper, second, step.from_lane(first, partner)))


def _write_lane(step: Step, target: Term, source: Term, lane: Term) -> None:
    assert isinstance(target, Register)
    step.ignores_exec = True

    def whole() -> Scalar:
        is_written = step.do("setp.eq.u32", step.lane(), step.and_(step.word(lane), 63))
        return step.select(is_written, step.word(source), step.word(target, 0, Lanes.ALL))

    step.give(target, whole)
    if isinstance(lane, int):
        step.give_at(Place(View.LANE, target.first, lane), lambda: step.word(source))


def permute(step: Step) -> None:
    """`ds_bpermute_b32` and `ds_swizzle_b32`. A lane that is off gives zero."""
    if step.name == "ds_bpermute_b32":
        lane: Scalar | None = step.field(
            step.add(step.word(step.terms[1]), step.statement.number("offset")), 2, 6
        )
    else:
        lane = _swizzled(step.at_entry(), step.modifiers.get("offset", "0"))
    if lane is not None:
        step.give(step.terms[0], step.from_lane(step.select(step.active, step.word(step.terms[-1]), 0), lane))


def push(step: Step) -> Scalar:
    """`ds_permute_b32`. A lane gets the value of the last one that sends to it, or else zero."""
    target = step.field(step.add(step.word(step.terms[1]), step.statement.number("offset")), 2, 6)
    target, value = (
        step.select(step.active, target, WAVE),
        step.select(step.active, step.word(step.terms[2]), 0),
    )
    received: Scalar = 0
    for sender in range(WAVE):
        is_meant = step.do("setp.eq.u32", step.from_lane(target, sender), step.lane())
        received = step.select(is_meant, step.from_lane(value, sender), received)
    return received


def _swizzled(e: Expressions, offset: str) -> Scalar | None:
    mode, *fields = re.findall(r"\w+", offset.removeprefix("swizzle"))
    if mode == "QUAD_PERM":
        return _in_quads(e, [int(each) for each in fields])
    if mode == "BITMASK_PERM":
        keep, force, flip = (
            sum((c in marks) << 4 - at for at, c in enumerate(fields[0])) for marks in ("pi", "1", "i")
        )
    elif mode in ("SWAP", "REVERSE"):
        keep, force, flip = 31, 0, int(fields[0]) - (mode == "REVERSE")
    elif mode == "BROADCAST":
        keep, force, flip = 32 - int(fields[0]), int(fields[1]), 0
    elif not mode[0].isdigit() or (bits := int(mode, 0)) >= 0xC000:
        return None
    elif bits & 0x8000:
        return _in_quads(e, [bits >> 2 * at & 3 for at in range(4)])
    else:
        keep, force, flip = bits & 31, bits >> 5 & 31, bits >> 10 & 31
    return e.xor(e.or_(e.and_(e.lane(), keep | 32), force), flip)


def _in_quads(e: Expressions, choices: list[int]) -> Scalar:
    table = sum(choice << 2 * at for at, choice in enumerate(choices))
    return e.or_(e.and_(e.lane(), 60), e.field(table, e.shl(e.and_(e.lane(), 3), 1), 2))


def move_indexed(step: Step, move: Indexed) -> None:
    """Not between lanes, but between one lane's registers."""
    setter, (target, source) = step.renaming.step(move.start), step.terms

    def is_picked(offset: int) -> Scalar:
        return step.do("setp.eq.u32", step.and_(setter.word(setter.terms[0]), 0xFF), offset)

    def written(offset: int) -> Scalar:
        return step.select(is_picked(offset), step.word(source), step.word(target, offset))

    def read() -> Scalar:
        value: Scalar = step.unknown()
        for offset in range(min(LONGEST_ARRAY, VGPRS - move.first)):
            value = step.select(is_picked(offset), step.word(source, offset), value)
        return value

    for offset in range(VGPRS - move.first if move.is_destination else 1):
        step.give(target, partial(written, offset) if move.is_destination else read, index=offset)


def is_dpp(step: Step) -> bool:
    return any(map(_PATTERNS.fullmatch, step.modifiers))


def moved_by_dpp(step: Step, term: Term) -> Scalar:
    lane, has_source = _dpp_source(step)
    value = step.from_lane(step.select(step.active, step.word(term), 0), lane)
    return step.select(has_source, value, 0) if "bound_ctrl" in step.modifiers else value


def written_by_dpp(step: Step) -> Scalar:
    rows, banks = (step.statement.number(each, 15) for each in ("row_mask", "bank_mask"))
    enabled = step.own_bit(
        sum((rows >> lane // 16 & banks >> lane // 4 % 4 & 1) << lane for lane in range(64))
    )
    if "bound_ctrl" in step.modifiers:
        return enabled
    lane, has_source = _dpp_source(step)
    return step.both(step.both(enabled, has_source), step.from_lane(step.active, lane))


def _dpp_source(step: Step) -> tuple[Scalar, Scalar]:
    """The lane that each one reads, and whether there is one."""
    e, lane = step.at_entry(), step.lane()
    pattern = next(filter(_PATTERNS.fullmatch, step.modifiers))
    if pattern == "quad_perm":
        return _in_quads(e, step.statement.flags(pattern)), 1
    by = int(step.modifiers[pattern] or "0", 0)
    row = e.and_(lane, 48)
    source, having = {
        "row_shl": lambda: (e.add(lane, by), (0xFFFF >> by) * _EACH_ROW),
        "row_shr": lambda: (e.sub(lane, by), (0xFFFF << by & 0xFFFF) * _EACH_ROW),
        "row_ror": lambda: (e.or_(row, e.and_(e.sub(lane, by), 15)), PAIR),
        "wave_shl": lambda: (e.add(lane, 1), PAIR >> 1),
        "wave_shr": lambda: (e.sub(lane, 1), PAIR - 1),
        "wave_rol": lambda: (e.add(lane, 1), PAIR),
        "wave_ror": lambda: (e.sub(lane, 1), PAIR),
        "row_mirror": lambda: (e.xor(lane, 15), PAIR),
        "row_half_mirror": lambda: (e.xor(lane, 7), PAIR),
        "row_bcast": lambda: (e.sub(row, 1) if by == 15 else 31, PAIR << by + 1 & PAIR),
        "row_newbcast": lambda: (e.or_(row, by), PAIR),
    }[pattern]()
    return source, e.own_bit(having)
