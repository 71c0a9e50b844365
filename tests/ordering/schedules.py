"""An independent oracle: tiny synchronisation programs, and a search of every one of their schedules.

A program has a list of operations for each warp. It shares no code with the engine.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

CELLS, MBARRIERS, NAMED_BARRIERS = 3, 2, 2


class Program(NamedTuple):
    """`counts` holds each mbarrier's arrival count. A named barrier is for two warps; `sync` is for all."""

    warps: list[list[tuple]]
    counts: tuple[int, ...]


class State(NamedTuple):
    """A copy in flight is (warp, position, cell, mbarrier or None)."""

    positions: tuple[int, ...]
    parked: frozenset = frozenset()
    named: tuple = ((),) * (NAMED_BARRIERS + 1)
    rounds: tuple = (0,) * (NAMED_BARRIERS + 1)
    mbarriers: tuple = ((0, 0, 0),) * MBARRIERS  # phase, arrivals, copies due
    copies: frozenset = frozenset()


@dataclass
class Outcome:
    race: bool = False
    hang: bool = False
    overflow: bool = False
    pairings: dict = field(default_factory=dict)

    @property
    def depends_on_timing(self):
        return self.overflow or any(len(rounds) > 1 for rounds in self.pairings.values())


def search(program):
    outcome, start = Outcome(), State((0,) * len(program.warps))
    seen, stack = {start}, [start]
    while stack:
        state = stack.pop()
        running = [
            w for w, at in enumerate(state.positions) if at < len(program.warps[w]) and w not in state.parked
        ]
        outcome.race |= _has_race(program, state, running)
        moves = [_step(program, state, warp, outcome) for warp in running]
        moves = [*filter(None, moves), *(_land(program, state, copy, outcome) for copy in state.copies)]
        outcome.hang |= not moves and bool(running or state.parked)
        stack += set(moves) - seen
        seen.update(moves)
    return outcome


def _has_race(program, state, running):
    """Two conflicting accesses race exactly if some schedule has both ready at once."""
    ready = [program.warps[warp][state.positions[warp]] for warp in running]
    accesses = [(op[1], op[0] != "read") for op in ready if op[0] in ("read", "write", "copy", "bulk")]
    accesses += [(cell, True) for _, _, cell, _ in state.copies]
    return any(a == b and (x or y) for i, (a, x) in enumerate(accesses) for b, y in accesses[:i])


def _put(values, index, value):
    return (*values[:index], value, *values[index + 1 :])


def _step(program, state, warp, outcome):
    at = state.positions[warp]
    name, *operands = program.warps[warp][at]
    after = state._replace(positions=_put(state.positions, warp, at + 1))
    if name == "copy":
        return after._replace(copies=state.copies | {(warp, at, operands[0], None)})
    if name == "drain":
        return None if any(c[0] == warp and c[3] is None for c in state.copies) else after
    if name == "bulk":
        return after._replace(copies=state.copies | {(warp, at, *operands)})
    if name in ("arrive", "expect"):
        return _contribute(program, after, operands[0], (warp, at), 1, name == "expect", outcome)
    if name == "wait":
        phase = state.mbarriers[operands[0]][0]
        if phase % 2 == operands[1]:
            return None
        outcome.pairings.setdefault((warp, at), set()).add(phase)
    if name in ("sync", "meet", "signal"):
        return _meet(
            program, after, warp, NAMED_BARRIERS if name == "sync" else operands[0], name != "signal", outcome
        )
    return after


def _meet(program, state, warp, barrier, waits, outcome):
    outcome.pairings.setdefault((warp, state.positions[warp] - 1), set()).add(state.rounds[barrier])
    present, parked = (*state.named[barrier], (warp, waits)), state.parked | ({warp} if waits else set())
    if len(present) < (len(program.warps) if barrier == NAMED_BARRIERS else 2):
        return state._replace(named=_put(state.named, barrier, tuple(sorted(present))), parked=parked)
    return state._replace(
        named=_put(state.named, barrier, ()),
        rounds=_put(state.rounds, barrier, state.rounds[barrier] + 1),
        parked=parked - {other for other, waited in present if waited},
    )


def _land(program, state, copy, outcome):
    after = state._replace(copies=state.copies - {copy})
    return after if copy[3] is None else _contribute(program, after, copy[3], copy[:2], 0, -1, outcome)


def _contribute(program, state, barrier, who, arrivals, copies, outcome):
    phase, arrived, due = state.mbarriers[barrier]
    outcome.pairings.setdefault(who, set()).add(phase)
    arrived, due = arrived + arrivals, due + copies
    outcome.overflow |= arrived > program.counts[barrier]
    value = (phase + 1, 0, 0) if arrived >= program.counts[barrier] and not due else (phase, arrived, due)
    return state._replace(mbarriers=_put(state.mbarriers, barrier, value))


def to_ptx(program):
    """The first lane of each warp does the work, and every store writes a value of its own."""
    lines = ["and.b32 %r1, %t, 31; setp.eq.u32 %p1, %r1, 0; setp.eq.u32 %p2, %t, 0;"]
    lines += [
        f"@%p2 mbarrier.init.shared.b64 [bars+{8 * at}], {count};" for at, count in enumerate(program.counts)
    ]
    lines.append("bar.sync 15;")
    for warp, operations in enumerate(program.warps):
        lines.append(f"setp.ne.u32 %p3, %warp, {warp}; @%p3 bra NOT{warp};")
        for at, (name, *operands) in enumerate(operations):
            a, b = (*operands, 0, 0)[:2]
            label, cell = f"W{warp}_{at}", f"[tile+{16 * a}]"
            lines.append(
                {
                    "read": f"@%p1 ld.shared.u32 %r2, {cell};",
                    "write": f"@%p1 st.shared.u32 {cell}, {100 * warp + at + 1};",
                    "copy": f"@%p1 cp.async.cg.shared.global {cell}, [%data+{16 * (100 * warp + at)}], 16;",
                    "drain": "cp.async.wait_all;",
                    "bulk": "fence.proxy.async;"
                    "@%p1 cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes "
                    f"{cell}, [%data], 16, [bars+{8 * b}];",
                    "arrive": f"@%p1 mbarrier.arrive.shared.b64 _, [bars+{8 * a}];",
                    "expect": f"@%p1 mbarrier.arrive.expect_tx.shared.b64 _, [bars+{8 * a}], 16;",
                    "wait": f"{label}: mbarrier.try_wait.parity.shared.b64 %p4, [bars+{8 * a}], {b};"
                    f"@!%p4 bra {label};",
                    "sync": f"barrier.sync 0, {32 * len(program.warps)};",
                    "meet": f"barrier.sync {a + 1}, 64;",
                    "signal": f"barrier.arrive {a + 1}, 64;",
                }[name]
            )
        lines.append(f"ret; NOT{warp}:")
    return "\n".join(lines)


def random_program(random):
    """Hand-overs that are right by construction, then perhaps one operation dropped, moved or changed."""
    warps = [[] for _ in range(random.choice([2, 2, 3]))]
    counts, phases = tuple(random.choice([1, 1, 2]) for _ in range(MBARRIERS)), [0] * MBARRIERS
    holders = [random.randrange(len(warps)) for _ in range(CELLS)]
    for _ in range(random.randint(2, 5)):
        cell, barrier, named = (random.randrange(count) for count in (CELLS, MBARRIERS, NAMED_BARRIERS))
        taker = random.choice([warp for warp in range(len(warps)) if warp != holders[cell]])
        giver, holders[cell] = warps[holders[cell]], taker
        how = random.choice(["sync", "meet", "signal", "arrive", "arrive", "bulk"])
        if how != "bulk":
            giver += random.choice([[("write", cell)], [("read", cell)], [("copy", cell), ("drain",)]])
        if how == "sync":
            for warp in warps:
                warp.append(("sync",))
        elif how in ("meet", "signal"):
            giver.append((how, named))
            warps[taker].append(("meet", named))
        else:
            giver += (
                [("expect", barrier), ("bulk", cell, barrier)] if how == "bulk" else [("arrive", barrier)]
            )
            warps[taker] += [("arrive", barrier)] * (counts[barrier] - 1) + [
                ("wait", barrier, phases[barrier] % 2)
            ]
            phases[barrier] += 1
        warps[taker].append((random.choice(["read", "write"]), cell))
    _disturb(random, random.choice([warp for warp in warps if warp]))
    return Program(warps, counts)


def _disturb(random, operations):
    at, how = random.randrange(len(operations)), random.choice(["none", "none", "drop", "move", "parity"])
    if how in ("drop", "move"):
        taken = operations.pop(at)
        operations[max(at - 1, 0) : max(at - 1, 0)] = [taken] * (how == "move")
    elif how == "parity" and operations[at][0] == "wait":
        operations[at] = (*operations[at][:2], 1 - operations[at][2])
