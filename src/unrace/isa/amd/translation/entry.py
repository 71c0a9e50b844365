"""What a kernel starts with: its registers, its arguments and its dispatch packet.

The layouts are those of LLVM's AMDGPU guide ("Initial Kernel Execution State") and of HSA's dispatch packet.
"""

import re
from functools import partial
from typing import NamedTuple

from unrace.ir import ops
from unrace.ir.operands import Address, Scalar, Variable
from unrace.isa.amd.metadata import SYSTEM_SGPRS, USER_SGPRS, Argument, Description
from unrace.isa.amd.translation.definitions import ACTIVE, FIRST_SGPR, Place, View
from unrace.isa.amd.translation.expressions import PAIR, Expressions
from unrace.isa.amd.translation.registers import Step

UNDEFINED = "undefined"  # a register that nothing writes
_RELATIVE = re.compile(r"([\w.$]+)@rel32@(lo|hi)([-+]\d+)")
_AXES = "xyz"
_HIDDEN: dict[str, Scalar] = {
    **{f"hidden_block_count_{axis}": f"%nctaid.{axis}" for axis in _AXES},
    **{f"hidden_group_size_{axis}": f"%ntid.{axis}" for axis in _AXES},
    **{f"hidden_{name}_{axis}": 0 for name in ("remainder", "global_offset") for axis in _AXES},
    "hidden_dynamic_lds_size": "%dynamic_smem_size",
}
_PACKET = (
    *(Argument("", 4 + 2 * at, 2, f"hidden_group_size_{axis}") for at, axis in enumerate(_AXES)),
    Argument("", 10, 2, "hidden_remainder_x"),  # reserved, and zero
    *(Argument("", 12 + 4 * at, 4, f"threads_{axis}") for at, axis in enumerate(_AXES)),
)


class Segment(NamedTuple):
    """A place in the arguments or the packet, to which a register points."""

    fields: tuple[Argument, ...]
    offset: int


class Entry:
    """`params` are the arguments that a launch gives."""

    def __init__(self, kernel: Description) -> None:
        self.settings = kernel.settings
        self.preloaded = self.settings.get("user_sgpr_kernarg_preload_length", 0)
        renamed = {
            each: each._replace(name=f"{kernel.name}_param_{at}") for at, each in enumerate(kernel.given)
        }
        self.params = [_variable(each) for each in renamed.values()]
        self._arguments = tuple(renamed.get(each, each) for each in kernel.arguments)
        self.variables = {
            name: Variable(f"::{name}", "global", "b8", each.size, 1, is_array=True, initial=each.contents)
            for name, each in kernel.variables.items()
        }
        self._bases: dict[Scalar, Segment] = {}

    def translate(self, step: Step) -> None:
        setting, number = self.settings.get, FIRST_SGPR
        step.otherwise = UNDEFINED
        step.give_at(ACTIVE, 1)
        step.give_at(Place(View.WORD, 0), partial(_thread_ids, step, setting("system_vgpr_workitem_id", 0)))
        for name, size in USER_SGPRS.items():
            if setting(f"user_sgpr_{name}"):
                if fields := {"kernarg_segment_ptr": self._arguments, "dispatch_ptr": _PACKET}.get(name):
                    step.give_at(Place(View.PAIR, number), base := step.unknown())
                    self._bases[base] = Segment(fields, 0)
                number += size
        preloaded = self.preloaded
        self.load(
            step,
            number,
            preloaded,
            Segment(self._arguments, 4 * setting("user_sgpr_kernarg_preload_offset", 0)),
        )
        number = max(number + preloaded, FIRST_SGPR + setting("user_sgpr_count", 0))
        for name in SYSTEM_SGPRS[:3]:
            if setting(f"system_sgpr_{name}", name.endswith("x")):
                step.give_at(Place(View.WORD, number), f"%ctaid.{name[-1]}")
                number += 1

    def gives_address(self, step: Step) -> bool:
        """Compilers add each half of a variable's distance to the program counter."""
        found = _RELATIVE.fullmatch(str(step.terms[-1])) if step.name in ("s_add_u32", "s_addc_u32") else None
        if not found or found[1] not in self.variables:
            return False
        is_upper = found[2] == "hi"
        offset = int(found[3]) - (12 if is_upper else 4) & PAIR
        step.give(step.terms[0], step.halves(step.add_wide(self.variables[found[1]].name, offset))[is_upper])
        return True

    def segment(self, e: Expressions, address: Scalar, offset: Scalar) -> Segment | None:
        """Where an address points, if it is a constant way into the arguments or the packet."""
        formula, terms = e.formula(address)
        if formula == "add.s64" and isinstance(terms[1], int) and isinstance(offset, int):
            return self.segment(e, terms[0], offset + terms[1])
        base = self._bases.get(address)
        return base._replace(offset=offset) if base and isinstance(offset, int) else None

    def load(self, step: Step, register: int, count: int, start: Segment) -> None:
        for index in range(count):
            step.give_at(
                Place(View.WORD, register + index),
                partial(read, step, start.fields, start.offset + 4 * index, 4),
            )


def read(e: Expressions, fields: tuple[Argument, ...], offset: int, size: int) -> Scalar:
    """At most four bytes."""
    value: Scalar | None = None
    for field in fields:
        start, stop = max(field.offset, offset), min(field.offset + field.size, offset + size)
        if start < stop:
            piece = e.shl(_bytes_of(e, field, start - field.offset, stop - start), 8 * (start - offset))
            value = e.or_(value or 0, piece)
    return e.unknown() if value is None else value


def _bytes_of(e: Expressions, field: Argument, start: int, size: int) -> Scalar:
    if field.kind in _HIDDEN:
        return e.field(_HIDDEN[field.kind], 8 * start, 8 * size) if start else _HIDDEN[field.kind]
    if field.kind.startswith("threads_"):
        return e.mul(f"%nctaid.{field.kind[-1]}", f"%ntid.{field.kind[-1]}")
    if field.kind.startswith("hidden_"):
        return e.unknown()
    if size == 4 and not start % 4 and start // 8 * 8 + 8 <= field.size:  # Any such pair may be a pointer.
        return e.halves(_parameter(e, field, start // 8 * 8, 8))[start // 4 % 2]
    return _parameter(e, field, start, size)


def _parameter(e: Expressions, field: Argument, start: int, size: int) -> Scalar:
    key, address = (field.name, start, size), Address(field.name, start)
    if key not in e.listing.computed:
        name, first = e.fresh(), e.at_entry()
        load = ops.Load(
            ops.StateSpace.PARAM,
            False,
            ops.Order.WEAK,
            ops.Scope.CTA,
            f"b{8 * size}",
            size,
            1,
            address,
            (name,),
        )
        first.emit(load, (name,), (address,))
        e.listing.computed[key] = first.position, name
    return e.listing.computed[key][1]


def _thread_ids(step: Step, last_axis: int) -> Scalar:
    packed: Scalar = 0
    for number, axis in enumerate(_AXES[: last_axis + 1]):
        packed = step.or_(packed, step.shl(f"%tid.{axis}", 10 * number))
    return packed


def _variable(argument: Argument) -> Variable:
    is_struct, is_pointer = argument.size not in (1, 2, 4, 8), argument.kind == "global_buffer"
    kind = "b8" if is_struct else f"b{8 * argument.size}"
    return Variable(
        argument.name,
        "param",
        kind,
        argument.size,
        min(argument.offset & -argument.offset or 8, 8),
        is_struct,
        is_pointer,
    )
