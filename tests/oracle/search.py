"""The oracle: runs a small launch in every order that can matter. It imports nothing of unrace.

Races are judged by causality order, so a weak access can run as soon as its thread reaches it. Strong
accesses, mbarrier operations, arrivals at counted barriers and the ends of copies are tried in every order. A
launch hangs if it can reach a state from which no order lets it end. Global buffers start as zeros.
"""

import re
from collections import defaultdict
from functools import cache

from tests.oracle import accesses, barriers, mbarriers
from tests.oracle.machine import State, Thread, World
from tests.oracle.memory_model import Fault

MAX_STATES = 20_000


class TooManyStates(Exception):
    pass


def _in_one_way(action):
    def moves(state, thread):
        after = state.copy()
        action(after, thread)
        yield after

    return moves


_STRONG = r"\.(relaxed|acquire|release|volatile)\..*"
_IN_EVERY_ORDER = {
    f"ld{_STRONG}": accesses.strong_loads,
    f"st{_STRONG}": _in_one_way(accesses.store),
    r"(atom|red)\..*": _in_one_way(accesses.atomic),
    r"(membar|fence\.sc)\.\w+": _in_one_way(accesses.fence),
    r"mbarrier\.arrive\..*": _in_one_way(mbarriers.arrive),
    r"mbarrier\.(try|test)_wait\.parity\..*": mbarriers.parity_waits,
}
_AT_ONCE = {
    r"ld\.(global|shared).*": accesses.weak_load,
    r"st\.(global|shared).*": accesses.store,
    r"fence\.(acq_rel|acquire|release)\.\w+": accesses.fence,
    r"fence\.proxy\.async(\.[\w:]+)?": accesses.proxy_fence,
    r"cp\.async\.c[ag]\..*": accesses.copy,
    r"cp\.async\.commit_group": accesses.commit_copies,
    r"cp\.async\.wait_(group|all)": accesses.wait_for_copies,
    r"cp\.async\.mbarrier\.arrive\.noinc\..*": accesses.arrive_after_copies,
    r"cp\.async\.bulk\.(global|shared).*": accesses.bulk_copy,
    r"cp\.async\.bulk\.commit_group": accesses.commit_stores,
    r"cp\.async\.bulk\.wait_group(\.read)?": accesses.wait_for_stores,
    r"mbarrier\.init\..*": mbarriers.init,
    r"barrier\.cluster\.arrive.*": barriers.cluster_arrive,
    r"ret|exit": State.exit,
}
_BLOCKING = (
    r"bar(rier)?\.(sync|arrive)|bar\.warp\.sync|shfl\.sync\.idx\.b32|barrier\.cluster\.wait(\.acquire)?"
)


@cache
def _rules(opcode):
    """What an opcode does at once, and what it does in every order."""
    found = [
        next((rule for pattern, rule in table.items() if re.fullmatch(pattern, opcode)), None)
        for table in (_AT_ONCE, _IN_EVERY_ORDER)
    ]
    assert any(found) or re.fullmatch(_BLOCKING, opcode), f"the oracle does not know {opcode}"
    return found


def _settle(state):
    """Runs all that needs no choice."""
    while True:
        for name in list(state.threads):
            while (thread := state.threads.get(name)) and (
                rule := _rules(state.instruction(thread).opcode)[0]
            ):
                rule(state, thread)
        if not (
            barriers.open_whole_cta_barrier(state)
            or barriers.open_warp_barrier(state)
            or (state.world.cluster > 1 and barriers.open_cluster_barrier(state))
        ):
            return state


def _moves(state):
    for thread in state.threads.values():
        if rule := _rules(state.instruction(thread).opcode)[1]:
            yield from rule(state, thread)
    yield from barriers.counted_arrivals(state)
    for delivery in state.pending:
        after = state.copy()
        mbarriers.deliver(after, delivery)
        yield after


def _explore(start):
    """Every state, and for each the states that lead to it."""
    states, numbers, sources = [start], {start.key(): 0}, defaultdict(list)
    for number, state in enumerate(states):
        for after in map(_settle, _moves(state)):
            reached = numbers.setdefault(after.key(), len(states))
            sources[reached].append(number)
            if reached == len(states):
                states.append(after)
        if len(states) > MAX_STATES:
            raise TooManyStates
    return states, sources


def _require_an_end(states, sources):
    ending = [number for number, state in enumerate(states) if not state.threads]
    can_end = set(ending)
    for number in ending:
        ending += (new := set(sources[number]) - can_end)
        can_end |= new
    for number, state in reversed(list(enumerate(states))):
        if number not in can_end:
            raise Fault("hang", *sorted({state.instruction(each).line for each in state.threads.values()}))


def first_fault(ptx, *, ctas, threads, cluster=1, lenient=False):
    """A fault that some execution has, or None. Each of the kernel's parameters is a buffer of its own."""
    world = World(ptx, re.findall(r"\.param \.u64 (\w+)", ptx), cluster, lenient)
    program = world.program
    start = {
        (cta, number): Thread(cta, number, *program.compute(0, program.start(number, cta, threads)))
        for cta in range(ctas)
        for number in range(threads)
    }
    try:
        _require_an_end(*_explore(_settle(State(world, start))))
    except Fault as fault:
        return fault
    return None
