"""PTX with a plan applied and every spin-wait bounded. No rewrite changes a correct kernel's output."""

from unrace.card.actions import Action, Plan, Threads
from unrace.card.forcing.deferral import can_defer, defer
from unrace.card.forcing.warming import warm
from unrace.isa.ptx.syntax import Function
from unrace.model.errors import InputError
from unrace.repair import edits
from unrace.repair.dependence import waiting_loops
from unrace.repair.edits import Edit
from unrace.repair.listing import Listing

WAIT_LIMIT_S = 5.0
_FAR_BYTES = 1 << 22


def rewrite(listing: Listing, plan: Plan = (), *, wait_limit_s: float = WAIT_LIMIT_S) -> str:
    made = _bounds(listing, round(wait_limit_s * 1e9))
    if sum(action.verb == "defer" for action in plan) > 1:
        raise InputError("a plan can defer only one operation")
    for number, action in enumerate(plan):
        index = listing.find(action.ptx_line, action.opcode)
        if index is None or listing[index].opcode != action.opcode:
            raise InputError(f"the plan names {action.opcode} on PTX line {action.ptx_line}, which has none")
        name = f"unrace_{number}"
        made += [
            _selection(listing.owners[index], name, action.threads),
            *_edits(listing, index, name, action),
        ]
    return edits.apply(listing.text, made)


def _bounds(listing: Listing, nanoseconds: int) -> list[Edit]:
    """A loop that waits traps once its function has run too long. The trap ends every CTA, blocked or not."""
    loops = waiting_loops(listing)
    start = (
        ".reg .b64 unrace_now, unrace_deadline;",
        ".reg .pred unrace_late;",
        "mov.u64 unrace_now, %globaltimer;",
        f"add.u64 unrace_deadline, unrace_now, {nanoseconds};",
    )
    made = [edits.on_entry(owner, *start) for owner in dict.fromkeys(listing.owners[each] for each in loops)]
    for index in loops:
        reading = f"{listing.guard_text(index)}mov.u64 unrace_now, %globaltimer;"
        test = "setp.gt.u64 unrace_late, unrace_now, unrace_deadline;"
        made.append(edits.before(listing[index], reading, test, "@unrace_late trap;"))
    return made


def _selection(function: Function, name: str, threads: Threads) -> Edit:
    """Sets the predicate `name` in the chosen threads, and `name_thread` to the thread's number."""
    a, b, thread, cta = (f"{name}_{each}" for each in ("a", "b", "thread", "cta"))

    def numbered(result: str, position: str, size: str) -> list[str]:
        statements = [f"mov.u32 {result}, {position}.z;"]
        for axis in "yx":
            statements += [f"mov.u32 {a}, {size}.{axis};", f"mov.u32 {b}, {position}.{axis};"]
            statements.append(f"mad.lo.u32 {result}, {result}, {a}, {b};")
        return statements

    return edits.on_entry(
        function,
        f".reg .pred {name};",
        f".reg .b32 {a}, {b}, {thread}, {cta};",
        *numbered(thread, "%tid", "%ntid"),
        *numbered(cta, "%ctaid", "%nctaid"),
        f"shr.u32 {a}, {thread}, 5;",
        f"shr.u32 {a}, {threads.warps}, {a};",
        f"and.b32 {b}, {thread}, 31;",
        f"shr.u32 {b}, {threads.lanes}, {b};",
        f"and.b32 {a}, {a}, {b};",
        f"and.b32 {a}, {a}, 1;",
        f"setp.ne.u32 {name}, {a}, 0;",
        f"rem.u32 {cta}, {cta}, {threads.cta_period};",
        f"setp.eq.and.u32 {name}, {cta}, {threads.cta}, {name};",
    )


def _edits(listing: Listing, index: int, name: str, action: Action) -> list[Edit]:
    if action.verb == "delay":
        return [edits.before(listing[index], f"@{name} nanosleep.u32 {action.amount};")]
    if action.verb == "warm":
        if (made := warm(listing, index, name)) is None:
            raise InputError(f"{action.opcode} on PTX line {action.ptx_line} cannot be read early")
        return made
    if action.verb != "defer":
        return _crowding(listing, index, name, action)
    if not can_defer(listing, index):
        raise InputError(f"{action.opcode} on PTX line {action.ptx_line} cannot be deferred")
    return defer(listing, index, name, action.amount)


def _crowding(listing: Listing, index: int, name: str, action: Action) -> list[Edit]:
    """Stores to scratch memory that each take a pass for every lane, so that what follows them queues."""
    scratch, place, left = f"{name}_scratch", f"{name}_place", f"{name}_left"
    if action.verb == "crowd-shared":
        # The size and alignment leave the kernel's own tiles as aligned as they were.
        setup = [
            f".shared .align 1024 .b8 {scratch}[4096];",
            f".reg .b32 {place};",
            f"and.b32 {name}_a, {name}_thread, 31;",
            f"mov.u32 {place}, {scratch};",
            f"mad.lo.u32 {place}, {name}_a, 128, {place};",
        ]
    else:
        setup = [
            f".global .align 128 .b8 {scratch}[{_FAR_BYTES}];",
            f".reg .b64 {place};",
            f"mov.u64 {place}, {scratch};",
            f"mad.wide.u32 {place}, {name}_thread, {_FAR_BYTES // 1024}, {place};",
        ]
    store = f"st.volatile.{action.verb.removeprefix('crowd-')}.u32 [{place}], {left};"
    loop = (
        f"@!{name} bra {name}_done;",
        f"mov.u32 {left}, {action.amount};",
        f'{name}_again: .pragma "nounroll";',
        *(store,) * 4,
        f"sub.s32 {left}, {left}, 4;",
        f"setp.gt.s32 {name}_more, {left}, 0;",
        f"@{name}_more bra {name}_again;",
        f"{name}_done:",
    )
    registers = f".reg .b32 {left};", f".reg .pred {name}_more;"
    return [edits.on_entry(listing.owners[index], *registers, *setup), edits.before(listing[index], *loop)]
