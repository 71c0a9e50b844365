"""Widen a tile, shift an offset or drop a mask in what a launch stores to global memory.

The first two change one CTA, in the middle of the grid, so that only a check of the whole grid can see them.
"""

import re
from dataclasses import dataclass, replace

from unrace import Launch
from unrace.ir import ops
from unrace.isa.ptx.geometry import resolve
from unrace.repair import edits
from unrace.repair.listing import Listing, written

KINDS = WIDEN, SHIFT, UNMASK = "tile widened", "offset shifted", "mask dropped"
STEP_BYTES = 16
_WILD_STORE = "mov.b32 moved, 1000000; @chosen st.shared.b32 [moved], moved;"
_REGISTERS = ".reg .pred chosen, mask; .reg .b32 moved; .reg .b64 further;"


@dataclass(frozen=True)
class FootprintMutation:
    kind: str

    def __str__(self) -> str:
        return self.kind

    def applied(self, launch: Launch) -> Launch:
        return self._edited(launch, probes=False)

    def probed(self, launch: Launch) -> Launch:
        """With a wild store wherever a thread's store would change, it is clean only if none would."""
        return self._edited(launch, probes=True)

    def _edited(self, launch: Launch, *, probes: bool) -> Launch:
        listing, made = _listing(launch), []
        for index in _stores(listing, self.kind):
            op, store = listing[index], listing.source(index)
            bare = store[store.index(op.opcode) :]
            if self.kind == UNMASK:
                choice, changed = f"mov.pred chosen, {written(op.guard)};", bare
                choice += "" if op.negated else " not.pred chosen, chosen;"
            else:
                choice, changed = _in_middle_cta(launch, op), _moved(op, bare)
            if probes:
                steps = _WILD_STORE, store
            elif self.kind == SHIFT:
                steps = changed, _guard_of(op), "xor.pred mask, mask, chosen;", f"@mask {bare}"
            else:
                steps = (changed,) if self.kind == UNMASK else (store, changed)
            made.append(edits.replacing(op, "{", _REGISTERS, choice, *steps, "}"))
        return replace(launch, ptx=edits.apply(listing.text, made, keep_lines=True))


def _listing(launch: Launch) -> Listing:
    return Listing(launch.ptx, resolve(launch).kernel)


def _stores(listing: Listing, kind: str) -> list[int]:
    def is_plain_store(op: ops.Op) -> bool:
        return isinstance(op, ops.Store) and op.space == "global" and op.order is ops.Order.WEAK

    def is_tile_store(op: ops.Op) -> bool:
        return (
            isinstance(op, ops.BulkCopy)
            and op.to_space == "global"
            and op.mode == "tile"
            and not op.reduction
        )

    if kind == UNMASK:
        return listing.where(lambda op: is_plain_store(op) and op.guard is not None)
    return listing.where(lambda op: is_plain_store(op) or is_tile_store(op))


def _guard_of(op: ops.Op) -> str:
    if op.guard is None:
        return "setp.eq.u32 mask, 0, 0;"
    return f"{'not' if op.negated else 'mov'}.pred mask, {written(op.guard)};"


def _in_middle_cta(launch: Launch, op: ops.Op) -> str:
    tests = (
        f"mov.u32 moved, %ctaid.{axis}; setp.eq.and.u32 chosen, moved, {size // 2}, chosen;"
        for axis, size in zip("xyz", launch.grid, strict=True)
    )
    return " ".join([_guard_of(op), "mov.pred chosen, mask;", *tests])


def _moved(op: ops.Op, store: str) -> str:
    """The chosen threads' store, 16 bytes further on; or their tile, one further along its second axis."""
    if isinstance(op, ops.Store):
        address = f"add.s64 further, {written(op.address.base)}, {op.address.offset + STEP_BYTES};"
        return f"{address} @chosen " + re.sub(r"\[[^\]]*\]", "[further]", store, count=1)
    corner = [written(str(each)) for each in op.destination.coordinates]
    axis = min(1, len(corner) - 1)
    step, corner[axis] = f"add.s32 moved, {corner[axis]}, {1 if axis else STEP_BYTES};", "moved"
    return f"{step} @chosen " + re.sub(r"\{[^}]*\}", f"{{{', '.join(corner)}}}", store, count=1)


def footprint_mutations(launch: Launch) -> list[FootprintMutation]:
    listing = _listing(launch)
    return [FootprintMutation(kind) for kind in KINDS if _stores(listing, kind)]
