"""Loads, stores and atomics (CDNA3 and CDNA4 guides, chapters 8 to 11)."""

import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from unrace.ir import ops
from unrace.ir.operands import Address, Scalar
from unrace.ir.ops import WAVE, Order, Scope
from unrace.isa.amd.statements import Register, Term
from unrace.isa.amd.translation import addresses, entry, lanes
from unrace.isa.amd.translation.addresses import Target, Unsupported
from unrace.isa.amd.translation.definitions import Place, View
from unrace.isa.amd.translation.registers import Step

_VECTOR = re.compile(
    r"(global|flat|scratch|buffer|s|s_buffer)_(load|store)_(?:lds_)?([us]?)(byte|short|dword)(?:x(\d+))?(_d16)?(_hi)?"
)
_LDS = re.compile(r"ds_(read|write)(2?)(st64)?(_addtid)?_([biu])(\d+)(_d16)?(_hi)?(_tr_b\d+)?")
_ATOMIC = re.compile(r"(?:(global|flat|buffer)_atomic|ds)_(pk_)?([a-z]+?)(?:_rtn)?(?:_(x2|[biuf]\d\d|bf16))?")
_UPDATES = {name: name for name in ("add", "min", "max", "and", "or", "xor", "inc", "dec")}
_UPDATES |= {"sub": "add", "swap": "exch", "wrxchg": "exch", "cmpswap": "cas", "cmpst": "cas"}
_BYTES = {"byte": 1, "short": 2, "dword": 4}
_Fields = tuple[ops.StateSpace, bool, Order, Scope, str, int, int, Address]  # those of every MemoryOp


class Width(NamedTuple):
    """`half` is 0 or 16 where the instruction uses just that half of its register."""

    size: int
    signed: bool = False
    half: int | None = None


class Memory:
    """`queued` holds the LDS instructions that are in flight until a wait, and `flags` the atomic ones."""

    def __init__(self, start: entry.Entry, queued: set[int], flags: set[int], has_flat_windows: bool) -> None:
        self.flags = flags
        self.entry, self.queued, self.has_flat_windows = start, queued, has_flat_windows

    def translate(self, step: Step) -> None:
        if step.name in ("ds_bpermute_b32", "ds_swizzle_b32"):
            lanes.permute(step)
        elif found := _VECTOR.fullmatch(step.name):
            unit, verb, sign, piece, count, is_half, is_upper = found.groups()
            width = Width(
                _BYTES[piece] * int(count or 1), sign == "s", 16 * bool(is_upper) if is_half else None
            )
            self._transfer(step, unit, verb, width)
        elif found := _LDS.fullmatch(step.name):
            self._lds(step, *found.groups())
        elif (found := _ATOMIC.fullmatch(step.name)) and (
            found[3] in _UPDATES or found[3][1:] in ("min", "max")
        ):
            self._atomic(step, *found.groups())
        elif step.name == "ds_permute_b32":
            step.give(step.terms[0], partial(lanes.push, step))
        elif step.name != "ds_nop":
            raise Unsupported

    def _target(self, step: Step, unit: str, terms: list[Term]) -> Target:
        if unit.endswith("buffer"):
            return (
                addresses.in_buffer(step, terms)
                if unit == "buffer"
                else addresses.in_scalar_buffer(step, terms)
            )
        if unit == "flat" and self.has_flat_windows:
            return addresses.generic(step, terms[0])
        return {"scratch": addresses.in_scratch, "s": addresses.scalar}.get(unit, addresses.in_global)(
            step, terms
        )

    def _transfer(self, step: Step, unit: str, verb: str, width: Width) -> None:
        terms = list(step.terms)
        if "lds" in step.modifiers or "_lds_" in step.name:
            if verb != "load" or unit == "scratch":
                raise Unsupported
            _load_into_lds(step, self._target(step, unit, terms[-3:]), width.size)
            return
        data = terms.pop(int(verb == "store" and unit in ("global", "flat", "scratch")))
        assert isinstance(data, Register)
        if slot := step.renaming.definitions.spills.get(step.position):
            to, source = (slot, data) if verb == "store" else (data, slot)
            for index in range(slot.size):
                step.give(to, partial(step.word, source, index), index=index)
            return
        target = self._target(step, unit, terms)
        if verb == "store":
            self._store(step, target, width, step.words(data))
        elif segment := self.entry.segment(step, target.base, target.offset):
            if width.size < 4:
                _give(step, data, 0, width, entry.read(step, *segment, width.size))
            else:
                self.entry.load(step, data.first, data.size, segment)
        else:
            self._load(step, target, width, data)

    def _lds(
        self, step: Step, verb: str, twice: str, st64: str, by_lane: str, kind: str, bits: str, *suffixes: str
    ) -> None:
        is_half, is_upper, transposes = suffixes
        width = Width(int(bits) // 8, kind == "i", 16 * bool(is_upper) if is_half else None)
        terms, number = list(step.terms), step.statement.number
        result = terms.pop(0) if verb == "read" else None
        base = addresses.by_lane(step, 4, 0xFFFF) if by_lane else step.word(terms.pop(0))
        scale = width.size * (64 if st64 else 1)
        for index, offset in enumerate(
            [number("offset0") * scale, number("offset1") * scale] if twice else [number("offset")]
        ):
            target = addresses.in_lds(step, base, offset)
            if not isinstance(result, Register):
                self._store(step, target, width, step.words(terms[index]))
                continue
            part = Register(result.first + index * width.size // 4, max(width.size // 4, 1))
            self._load(step, target, width, part)
            if transposes:
                _transpose(step, part, int(transposes.removeprefix("_tr_b")))

    def _fields(
        self, step: Step, target: Target, order: tuple[Order, Scope], kind: str, size: int, count: int
    ) -> _Fields:
        return target.space, False, *order, kind, size, count, target.address(step)

    def _emit(
        self, step: Step, op: ops.MemoryOp, target: Target, results: tuple[str, ...], values: ops.Operands
    ) -> None:
        """Within a workgroup a strong access needs no fence instruction, so the fences are put in here."""
        op.lockstep, op.queued = WAVE, step.position in self.queued
        synchronises = op.order not in (Order.WEAK, Order.VOLATILE) and "f" not in op.type
        if synchronises and not isinstance(op, ops.Load):
            step.emit(ops.WaveMeet())
            step.emit(ops.MemoryFence(Order.RELEASE, Scope.CTA))
        step.emit(op, results, (op.address, *values), target.guard)
        if synchronises and results:
            step.emit(ops.MemoryFence(Order.ACQUIRE, Scope.CTA))
            step.emit(ops.WaveMeet())

    def _load(self, step: Step, target: Target, width: Width, into: Register) -> None:
        order, words = self._order(step), []
        is_pair = width.size == 8 and order[0] is not Order.WEAK
        size = 8 if is_pair else min(width.size, 4)
        for piece, count in target.pieces(step, size, width.size // size):
            names = tuple(step.fresh() for _ in range(count))
            load = ops.Load(*self._fields(step, piece, order, f"b{8 * size}", size, count), names)
            load.skips_l1 = "sc1" in step.modifiers
            load.non_coherent = step.name.startswith("s_") and "glc" not in step.modifiers  # the scalar cache
            self._emit(step, load, piece, names, ())
            words += [step.select(piece.in_range, name, 0, max(32, 8 * size)) for name in names]
        if is_pair:
            step.give(into, words[0], View.PAIR)
            return
        for index, word in enumerate(words):
            _give(step, into, index, width, word)

    def _store(self, step: Step, target: Target, width: Width, values: list[Scalar]) -> None:
        order, size = self._order(step), min(width.size, 4)
        if width.size < 4:
            values = [step.shr(values[0], width.half or 0)]
        elif width.size == 8 and order[0] is not Order.WEAK:
            size, values = 8, [step.joined(*values)]
        for piece, count in target.pieces(step, size, len(values)):
            taken, values = tuple(values[:count]), values[count:]
            self._emit(
                step,
                ops.Store(*self._fields(step, piece, order, f"b{8 * size}", size, count), taken),
                piece,
                (),
                taken,
            )

    def _atomic(self, step: Step, unit: str | None, packed: str | None, name: str, kind: str | None) -> None:
        terms, kind = list(step.terms), kind or "32"
        size = 8 if kind == "x2" or kind.endswith("64") else 4
        returns = "_rtn" in step.name or bool(unit and step.modifiers.keys() & {"sc0", "glc"})
        result = terms.pop(0) if returns and unit != "buffer" else terms[0]
        if unit:
            data = terms.pop(unit != "buffer")
            assert isinstance(data, Register)
            operands: Sequence[Term] = [
                Register(data.first + at, size // 4) for at in range(0, data.size, size // 4)
            ][::-1]
            target = self._target(step, unit, terms).checked(step)
        else:
            operands, target = (
                terms[1:],
                addresses.in_lds(step, step.word(terms[0]), step.statement.number("offset")),
            )
        values = tuple(map(step.pair if size == 8 else step.word, operands))
        values = (step.do(f"neg.s{8 * size}", *values),) if name == "sub" else values
        is_signed = name in ("smin", "smax") or kind[0] == "i"
        type_name = kind + "x2" * bool(packed) if "f" in kind else f"{'s' if is_signed else 'u'}{8 * size}"
        order = Order.RELAXED, Scope.SYSTEM if "sc1" in step.modifiers else Scope.GPU if unit else Scope.CTA
        results: tuple[str, ...] = (step.fresh(),) if returns else ()
        fields = self._fields(step, target, order, type_name, size, 1)
        self._emit(
            step, ops.Atomic(*fields, _UPDATES.get(name, name[1:]), values, results), target, results, values
        )
        if returns:
            step.give(
                result,
                step.select(target.in_range, results[0], 0, 8 * size),
                View.PAIR if size == 8 else View.WORD,
            )

    def _order(self, step: Step) -> tuple[Order, Scope]:
        """The cache bits give an atomic load or store its scope; both together also mark a volatile one."""
        bits = step.modifiers.keys() & {"sc0", "sc1"}
        if step.position in self.flags:
            return Order.RELAXED, Scope.CTA
        if not bits or "nt" in step.modifiers:
            return Order.WEAK, Scope.CTA
        if len(bits) == 2:
            return Order.VOLATILE, Scope.SYSTEM
        return Order.RELAXED, Scope.GPU if "sc1" in bits else Scope.CTA


def _give(step: Step, into: Register, index: int, width: Width, value: Scalar) -> None:
    if width.signed:
        value = step.field(value, 0, 8 * width.size, "s")
    half = width.half
    step.give(
        into, value if half is None else lambda: step.insert(value, step.word(into), half, 16), index=index
    )


def _transpose(step: Step, registers: Register, bits: int) -> None:
    loaded = tuple(step.result(Place(View.WORD, registers.first + index)) for index in range(registers.size))
    results = tuple(step.fresh() for _ in loaded)
    op = ops.WaveMma(results, loaded) if bits % 8 else ops.WaveTranspose(bits // 8, results, loaded)
    step.emit(op, results, loaded)
    for index, result in enumerate(results):
        step.give(registers, result, index=index)


def _load_into_lds(step: Step, source: Target, size: int) -> None:
    """Each lane fills its own slot after M0. One that is out of range writes zeros (9.1.9)."""
    slots = addresses.by_lane(step, 16 if size > 4 else 4, 0x3FFFF)
    destination = addresses.in_lds(step, slots, step.statement.number("offset"))
    source = source.checked(step)
    skips = None if source.in_range == 1 else step.copy(step.opposite(source.in_range), 1)
    ends: tuple[Address, Address] = destination.address(step), source.address(step)
    step.emit(ops.AsyncCopy(*ends, max(size, 4), skips, WAVE), (), (*ends, skips or 0), step.active)
