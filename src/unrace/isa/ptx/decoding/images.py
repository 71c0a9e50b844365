"""Textures and surfaces (PTX ISA 9.7.10 and 9.7.11)."""

from typing import Any

from unrace.ir import ops
from unrace.ir.operands import Operand
from unrace.isa.ptx.declarations import type_bytes
from unrace.isa.ptx.decoding.modifiers import Binder, Modifiers, address

# Which of the coordinates count, with the one along a row first. A layered surface gives its layer first.
_AXES = {"1d": (0,), "2d": (0, 1), "3d": (0, 1, 2), "a1d": (1, 0), "a2d": (1, 2, 0)}


def texture(modifiers: Modifiers) -> Binder:
    modifiers.required("a?[123]d|a?cube|a?2dms")
    modifiers.every("[rgba]|base|level|grad|v[24]|[suf]32|f16(?:x2)?")
    return lambda *_: ops.Opaque("texture")


def surface(modifiers: Modifiers, *, action: Any) -> Binder:
    by_bytes, axes = modifiers.required("[bp]") == "b", _AXES[modifiers.required("|".join(_AXES))]
    size = type_bytes(modifiers.required("[bsu](?:8|16|32|64)")) * modifiers.vector()
    modifiers.every("trap|clamp|zero|c[agsv]|w[bt]" + "|add|min|max|and|or" * (action == "reduce"))

    def bind(*operands: Operand) -> ops.Op:
        place = address(operands[action == "load"])
        coordinates = tuple(place.coordinates[axis] for axis in axes)
        return ops.SurfaceAccess(action, size if by_bytes else None, place.base or place.offset, coordinates)

    return bind
