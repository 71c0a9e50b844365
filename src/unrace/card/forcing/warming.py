"""Reading an access's address early, so that a cache holds the old value when the access comes.

The early read's value is thrown away. In a correct kernel an acquire or a fence comes after it, and the
access does not see the stale line.
"""

from unrace.ir import ops
from unrace.ir.operands import Address
from unrace.ir.ops import Op
from unrace.repair import edits, roles
from unrace.repair.edits import Edit
from unrace.repair.listing import Listing, names, renamed, written

_FIXED_FOR_A_THREAD = ("%tid", "%ntid", "%ctaid", "%nctaid", "%laneid", "%cluster")


def warm(listing: Listing, index: int, name: str) -> list[Edit] | None:
    """None unless this is a global load or a tensor copy whose address can be computed sooner."""
    access = listing[index]
    addresses = [each for each in access.inputs if isinstance(each, Address)]
    maps = [each for each in addresses if each.coordinates]
    is_load = (
        isinstance(access, ops.Load)
        and roles.is_plain_access(access)
        and roles.state_space(access) == "global"
    )
    if not (maps or is_load):
        return None
    address = (maps or addresses)[0]
    steps = _computation(listing, index, names(address.base, access.guard))
    if steps is None:
        return None
    registers = [(step, register) for step in steps for register in listing[step].results]
    copies = {written(register): f"{name}_{number}" for number, (_, register) in enumerate(registers)}
    statements = [
        f".reg .{listing.register_type(step, each)} {copies[written(each)]};" for step, each in registers
    ]
    statements += [renamed(listing.source(step), copies) for step in steps]
    guard, place = (
        renamed(each, copies) for each in (listing.guard_text(index), f"[{address.base}+{address.offset}]")
    )
    if maps:
        statements.append(f"{guard}prefetch.tensormap {place};")
    else:
        # The assembler would drop a load whose value has no use.
        statements += [
            f"mov.u32 {name}_a, 0;",
            f"{guard}ld.global.ca.u8 {name}_a, {place};",
            f"setp.eq.and.u32 {name}, {name}_a, 0xA5, {name};",
            f"@{name} nanosleep.u32 0;",
        ]
    return [edits.before(listing[_earliest(listing, index)], *statements)]


def _computation(listing: Listing, index: int, wanted: list[str]) -> list[int] | None:
    """The instructions behind these registers, in order, if they give a thread the same value anywhere."""
    steps: list[int] = []
    for register in wanted:
        if listing.register_type(index, register) is None:
            if register.startswith("%") and not register.startswith(_FIXED_FOR_A_THREAD):
                return None
            continue
        setters = [
            at for at, op in enumerate(listing.body[: len(listing.kernel.body)]) if register in op.results
        ]
        if (
            len(setters) != 1
            or setters[0] >= index
            or "#" in register
            or listing.owners[index] is not listing.kernel
        ):
            return None
        setter = listing[setters[0]]
        earlier = _computation(listing, setters[0], names(*setter.inputs))
        if earlier is None or setter.guard or not roles.is_arithmetic(setter):
            return None
        steps += [*earlier, setters[0]]
    return list(dict.fromkeys(steps))


def _earliest(listing: Listing, index: int) -> int:
    """The first point from which a thread must go on to the access. Its address is valid for no others."""

    def is_access(op: Op) -> bool:
        return op is listing[index]

    leaving = [each for each in listing.where(roles.is_exit) if listing.owners[each] is listing.kernel]
    escapes = {each for end in leaving for each in (end, *listing.walk(end, is_access, backwards=True))} - {
        index
    }
    return min({index, *listing.walk(index, is_access, backwards=True)} - escapes)
