"""Making an operation take effect as late as the PTX rules allow.

Where the operation stood, the thread only saves its operands in a queue. It issues the operation, and waits
for it, at the first instruction that the program may rely on to follow it:

- cp.async, a bulk store or a wgmma: the wait that covers its group; for a wgmma, also a use of its registers.
- A plain store: any release or fence, and any access by the same thread that could touch the same bytes.

A return, an exit or a call ends every window. No queue reorders its own entries, so sums keep their order.
"""

from collections.abc import Callable, Iterator

from unrace.ir import ops
from unrace.ir.operands import Address, Vector
from unrace.ir.ops import Op
from unrace.isa.ptx.declarations import type_bytes
from unrace.repair import edits, roles
from unrace.repair.edits import Edit
from unrace.repair.listing import Listing, names, renamed, written

_MAX_DEPTH = 4


def can_defer(listing: Listing, index: int) -> bool:
    op = listing[index]
    if roles.group_kind(op) is roles.WGMMA:
        return not any("#" in name for name in _matrix_registers(op))
    is_store = isinstance(op, ops.Store) and roles.is_plain_access(op)
    return bool(roles.group_kind(op)) or (is_store and _is_simple_space(op))


def defer(listing: Listing, index: int, name: str, nanoseconds: int) -> list[Edit]:
    """`name` is the predicate of the chosen threads, and starts the names of the new registers."""
    kind = roles.group_kind(listing[index])
    queue = (
        _GroupQueue(listing, index, name, nanoseconds, kind)
        if kind
        else _StoreQueue(listing, index, name, nanoseconds)
    )
    return queue.edits()


class _Queue:
    """Slot 0 holds the newest entry."""

    def __init__(self, listing: Listing, burst: list[int], name: str, nanoseconds: int, depth: int) -> None:
        self.listing, self.burst, self.name, self.depth = listing, burst, name, depth
        self.sleep = f"@{name} nanosleep.u32 {nanoseconds};"
        self.labels = 0
        self.saved = [
            (index, written(register), kind)
            for index in burst
            for register in names(*listing[index].inputs, listing[index].guard)
            if register not in _matrix_registers(listing[index])
            and (kind := listing.register_type(index, register))
        ]

    def declarations(self, *extra: str) -> Edit:
        statements = [f".reg .pred {self.name}_now;", *extra]
        for slot in range(self.depth):
            statements += [f".reg .{kind} {register};" for register, kind in self.slot(slot)]
            statements += [f"mov.{_movable(kind)} {register}, 0;" for register, kind in self.slot(slot)]
        return edits.on_entry(self.listing.owners[self.burst[0]], *statements)

    def slot(self, slot: int) -> list[tuple[str, str]]:
        fields = [("held", "pred"), ("age", "b32"), *enumerate(kind for _, _, kind in self.saved)]
        return [
            (f"{self.name}_{slot}_{field}", kind if kind == "pred" else _movable(kind))
            for field, kind in fields
        ]

    def saving(self, index: int) -> list[str]:
        return [
            f"mov.{_movable(kind)} {self.name}_0_{number}, {register};"
            for number, (owner, register, kind) in enumerate(self.saved)
            if owner == index
        ]

    def reissued(self, index: int, slot: int) -> str:
        copies = {
            register: f"{self.name}_{slot}_{number}"
            for number, (owner, register, _) in enumerate(self.saved)
            if owner == index
        }
        return renamed(self.listing.source(index), copies)

    def flush(self, slot: int, condition: str, opening: list[str], closing: list[str]) -> list[str]:
        self.labels += 1
        label = f"{self.name}_skip{self.labels}"
        issued = [self.reissued(index, slot) for index in self.burst]
        released = f"mov.pred {self.name}_{slot}_held, 0;"
        return [f"@!{condition} bra {label};", self.sleep, *opening, *issued, *closing, released, f"{label}:"]

    def window(self, ends: Callable[[Op], bool]) -> Iterator[int]:
        return self.listing.walk(self.burst[-1], ends)

    def falling_off(self, window: list[int], statements: list[str]) -> list[Edit]:
        """A function may end with no `ret`."""
        last = self.listing.last_of(self.listing.owners[self.burst[0]])
        reached = last in (self.listing[index] for index in (*window, self.burst[-1]))
        return [edits.after(last, *statements)] if reached and not roles.is_exit(last) else []


class _GroupQueue(_Queue):
    """Every thread defers. `age` counts the commits since an entry was made."""

    def __init__(
        self, listing: Listing, index: int, name: str, nanoseconds: int, kind: roles.GroupKind
    ) -> None:
        counts = [roles.pending_groups(listing[each]) for each in listing.where(kind.is_wait)]
        burst = _burst(listing, index) if kind is roles.WGMMA else [index]
        super().__init__(listing, burst, name, nanoseconds, min(max(counts, default=0) + 1, _MAX_DEPTH))
        self.kind = kind
        self.members = {listing[each] for each in burst}
        self.in_flight = {name for each in self.members for name in _matrix_registers(each)}

    def edits(self) -> list[Edit]:
        made = [self.declarations()]
        window = list(self.window(self.ends_window))
        for index in window:
            op, guard = self.listing[index], self.listing.guard_text(index)
            if self.ends_window(op):
                made.append(edits.before(op, *self.drain()))
            elif self.kind.is_commit(op):
                ages = (f"{self.name}_{slot}_age" for slot in range(self.depth))
                made.append(edits.before(op, *(f"{guard}add.u32 {age}, {age}, 1;" for age in ages)))
            elif self.kind.is_wait(op):
                made.append(edits.before(op, *self.covered(guard, roles.pending_groups(op))))
        for index in self.burst:
            entering = self.entering() if index == self.burst[0] else []
            made.append(edits.replacing(self.listing[index], *entering, *self.saving(index)))
        return made + self.falling_off(window, self.drain())

    def ends_window(self, op: Op) -> bool:
        if op in self.members:
            return False
        waits_for_all = self.kind.is_wait(op) and not op.guard and not roles.pending_groups(op)
        tracks_copies = isinstance(op, ops.CopyArrive) or (
            isinstance(op, ops.Drain) and op.queue is ops.Queue.COPIES and op.uncommitted
        )
        uses_registers = bool(self.in_flight.intersection(names(*op.results, *op.inputs)))
        return waits_for_all or (tracks_copies and self.kind is roles.COPY) or uses_registers or _leaves(op)

    def issue(self, slot: int, condition: str) -> list[str]:
        opening = ["wgmma.fence.sync.aligned;"] if self.kind is roles.WGMMA else []
        return self.flush(slot, condition, opening, [f"{self.kind.commit};", f"{self.kind.wait} 0;"])

    def drain(self) -> list[str]:
        slots = reversed(range(self.depth))
        return [each for slot in slots for each in self.issue(slot, f"{self.name}_{slot}_held")]

    def covered(self, guard: str, pending: int) -> list[str]:
        statements, now = [], f"{self.name}_now"
        for slot in reversed(range(self.depth)):
            entry = f"{self.name}_{slot}"
            due = f"{guard}setp.gt.and.u32 {now}, {entry}_age, {pending}, {entry}_held;"
            statements += [f"mov.pred {now}, 0;", due, *self.issue(slot, now)]
        return statements

    def entering(self) -> list[str]:
        statements = self.issue(self.depth - 1, f"{self.name}_{self.depth - 1}_held")
        for slot in reversed(range(1, self.depth)):
            fields = zip(self.slot(slot), self.slot(slot - 1), strict=True)
            statements += [f"mov.{kind} {older}, {newer};" for (older, kind), (newer, _) in fields]
        return [*statements, f"mov.pred {self.name}_0_held, 1;", f"mov.b32 {self.name}_0_age, 0;"]


class _StoreQueue(_Queue):
    """Only the chosen threads defer."""

    def __init__(self, listing: Listing, index: int, name: str, nanoseconds: int) -> None:
        super().__init__(listing, [index], name, nanoseconds, depth=1)
        self.store = listing[index]

    def edits(self) -> list[Edit]:
        name, index, held = self.name, self.burst[0], f"{self.name}_0_held"
        made = [self.declarations(f".reg .b32 {name}_at, {name}_gap;")]
        window = list(self.window(self.ends_window))
        for later in window:
            op = self.listing[later]
            if self.ends_window(op):
                made.append(edits.before(op, *self.flush(0, held, [], [])))
            elif roles.is_plain_access(op) and roles.state_space(op) == roles.state_space(self.store):
                made.append(edits.before(op, *self.overlap(later), *self.flush(0, f"{name}_now", [], [])))
        holding = [*self.saving(index), *self.low_address(index, f"{name}_at"), f"mov.pred {held}, {name};"]
        storing = [f"@{name} bra {name}_kept;", self.listing.source(index), f"{name}_kept:"]
        made.append(edits.replacing(self.store, *holding, *storing))
        return made + self.falling_off(window, self.flush(0, held, [], []))

    def ends_window(self, op: Op) -> bool:
        if roles.is_plain_access(op) and _is_simple_space(op):
            return isinstance(op, ops.Store) and roles.state_space(op) == roles.state_space(self.store)
        carries_nothing = isinstance(op, ops.ClusterWait) or (
            isinstance(op, ops.ClusterArrive) and not op.order.releases
        )
        return not (roles.is_arithmetic(op) or isinstance(op, ops.Branch) or carries_nothing)

    def overlap(self, load: int) -> list[str]:
        """Sets `_now` if a load touches the held bytes. Equal low words can only make it issue sooner."""
        name, size = self.name, _access_bytes(self.listing[load])
        return [
            *self.low_address(load, f"{name}_gap"),
            f"sub.u32 {name}_gap, {name}_gap, {name}_at;",
            f"add.u32 {name}_gap, {name}_gap, {size - 1};",
            f"setp.lt.and.u32 {name}_now, {name}_gap, {size + _access_bytes(self.store) - 1}, {name}_0_held;",
        ]

    def low_address(self, index: int, register: str) -> list[str]:
        address = next(each for each in self.listing[index].inputs if isinstance(each, Address))
        base = written(address.base or "0")
        kind = self.listing.register_type(index, base)
        if kind is None and roles.state_space(self.listing[index]) == "global":
            loading = [f"{{ .reg .b64 wide; mov.u64 wide, {base}; cvt.u32.u64 {register}, wide; }}"]
        else:
            loading = [f"{'cvt.u32.u64' if kind and kind.endswith('64') else 'mov.u32'} {register}, {base};"]
        return [*loading, f"add.s32 {register}, {register}, {address.offset};"]


def _burst(listing: Listing, index: int) -> list[int]:
    """The wgmmas around this one that nothing but arithmetic on other registers separates."""

    def is_wgmma(position: int) -> bool:
        return roles.group_kind(listing[position]) is roles.WGMMA and can_defer(listing, position)

    def joins(position: int) -> bool:
        return is_wgmma(position) or roles.is_arithmetic(listing[position])

    start = index
    while start and joins(start - 1) and next(listing.straight_run(start - 1), None) == start:
        start -= 1
    run = [start]
    for position in listing.straight_run(start):
        if not joins(position):
            break
        run.append(position)
    members = [position for position in run if is_wgmma(position)]
    in_flight = {name for position in members for name in _matrix_registers(listing[position])}
    others = set(range(members[0], members[-1])) - set(members)
    return (
        [index]
        if any(
            in_flight.intersection(names(*listing[each].results, *listing[each].inputs)) for each in others
        )
        else members
    )


def _matrix_registers(op: Op) -> list[str]:
    """A wgmma's accumulator and A fragment, which stay in flight until its wait."""
    if not isinstance(op, ops.WarpgroupMma):
        return []
    return names(*op.accumulator, op.a if isinstance(op.a, Vector) else None)


def _leaves(op: Op) -> bool:
    return isinstance(op, ops.Exit | ops.Call)


def _is_simple_space(access: Op) -> bool:
    """One in which each byte has one address."""
    return (
        isinstance(access, ops.MemoryOp) and access.space in ("shared", "global") and not access.reaches_peers
    )


def _access_bytes(access: Op) -> int:
    assert isinstance(access, ops.MemoryOp)
    return access.size_bytes


def _movable(kind: str) -> str:
    return kind if kind == "pred" else f"b{8 * type_bytes(kind)}"
