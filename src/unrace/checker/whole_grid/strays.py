"""Global accesses that leave their buffer, or are misaligned.

Rule: an address must be a multiple of the access's size (PTX ISA 6.4.1), and lie in the allocation that its
pointer came from. Masked lanes make no access.

Misses: the end of a buffer whose size is not given, and a step from one view of an allocation into another.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from unrace.checker.arguments import Allocation
from unrace.checker.kernel import Kernel
from unrace.checker.placements import Placement
from unrace.ir.pointers import LOADED
from unrace.model.launch import Buffer

_NULL_BYTES = 1 << 16


class Stray(NamedTuple):
    code: str
    message: str
    placement: Placement
    cta: int
    thread: int


def find_strays(kernel: Kernel, placements: list[Placement]) -> Iterator[Stray]:
    """One for each source line and kind, sure ones before those that unknown data decides."""
    seen = set()
    for placement in sorted(placements, key=lambda each: each.maybe):
        allocation = kernel.arguments.allocation_at(placement.low)
        line = placement.op.location, allocation
        if allocation is None:
            if ("bounds", line) not in seen and (stray := _in_no_buffer(kernel, placement)):
                seen.add(("bounds", line))
                yield stray
            continue
        if ("bounds", line) not in seen and not kernel.arguments.is_in_bounds(placement.low, placement.high):
            seen.add(("bounds", line))
            yield _out_of_bounds(kernel, placement, allocation)
        if ("alignment", line) not in seen and (stray := _misaligned(kernel, placement, allocation)):
            seen.add(("alignment", line))
            yield stray


def _in_no_buffer(kernel: Kernel, placement: Placement) -> Stray | None:
    """A pointer that is a number, or is loaded, may lead to memory that the launch does not describe."""
    address, verb = kernel.global_addresses[placement.op], "writes" if placement.kind.writes else "reads"
    is_low = 0 <= placement.low < _NULL_BYTES and getattr(placement.op, "space", None) != "const"
    if kernel.is_null(address) or (is_low and kernel.buffers(address) == {LOADED}):
        message = f"this {verb} through a null pointer"
    elif kernel.stays_in_known_buffers(address):
        message = f"this {verb} " + ("through a null pointer" if is_low else "far outside every buffer")
    else:
        return None
    return _stray(kernel, "out-of-bounds", message, placement, 0, 0)


def _out_of_bounds(kernel: Kernel, placement: Placement, allocation: Allocation) -> Stray:
    """Takes the first cluster that strays, then its first offset and its first thread that do."""
    pattern, size = placement.pattern, allocation.size_bytes or 0
    start, reach = -allocation.address, int(placement.offsets[-1] - placement.offsets[0]) + pattern.span
    picked = []
    levels = (placement.spread.bases, int(placement.offsets[0]), reach), (placement.offsets, 0, pattern.span)
    for numbers, least, length in (*levels, (pattern.starts, 0, pattern.size)):
        lows = start + numbers + least
        picked.append(int(np.argmax((lows < 0) | (lows + length > size))))
        start += int(numbers[picked[-1]])
    name, view = _view_of(kernel, placement, allocation)
    where = _position(name, view, start if start < 0 else max(start, size), size)
    message = f"this {'writes' if placement.kind.writes else 'reads'} {where}"
    return _stray(kernel, "out-of-bounds", message, placement, picked[0], picked[2])


def _misaligned(kernel: Kernel, placement: Placement, allocation: Allocation) -> Stray | None:
    low_bits, parts = (
        placement.alignment - 1,
        (placement.spread.bases, placement.offsets, placement.pattern.starts),
    )
    if (
        not (placement.spread.stray_bits | placement.pattern.stray_bits) & low_bits
        and not (parts[1] & low_bits).any()
    ):
        return None
    first = [0, 0, 0]
    if not sum(int(part[0]) for part in parts) & low_bits:
        level = next((at for at, part in enumerate(parts) if ((part - part[0]) & low_bits).any()), None)
        if level is None:
            return None
        first[level] = int(np.argmax((parts[level] - parts[level][0]) & low_bits != 0))
    byte = sum(int(part[at]) for part, at in zip(parts, first, strict=True)) - allocation.address
    name = _view_of(kernel, placement, allocation)[0]
    message = (
        f"this needs an address that is a multiple of {placement.alignment}, and gets byte {byte} of {name}"
    )
    return _stray(kernel, "misaligned-access", message, placement, first[0], first[2])


def _stray(kernel: Kernel, code: str, message: str, placement: Placement, row: int, piece: int) -> Stray:
    cta = kernel.cta_number(int(placement.spread.clusters[row]), placement.rank)
    return Stray(code, message, placement, cta, int(placement.pattern.threads[piece]))


def _view_of(kernel: Kernel, placement: Placement, allocation: Allocation) -> tuple[str, Buffer]:
    """The argument through which the access reaches the allocation."""
    roots = kernel.pointers.roots(kernel.global_addresses[placement.op].base)
    views = allocation.views
    return next((views[root] for root in views if root in roots), next(iter(views.values())))


def _position(name: str, view: Buffer, byte: int, size: int) -> str:
    if not view.element_bytes:
        return f"byte {byte} of {name}, which has {size} bytes"
    element, shape = (byte - view.offset) // view.element_bytes, view.shape or (1,)
    index, strides = [0] * len(shape), view.strides or (1,)
    for axis in sorted(range(len(shape)), key=lambda axis: (-strides[axis], -shape[axis])):
        if strides[axis] > 0 and (shape[axis] > 1 or strides[axis] == 1):
            index[axis], element = divmod(element, strides[axis])
    return f"{name}[{', '.join(map(str, index))}], outside its shape of {' x '.join(map(str, shape))}"
