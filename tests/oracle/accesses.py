"""Loads, stores, atomics, fences and asynchronous copies."""

from tests.oracle.machine import WORD
from tests.oracle.mbarriers import Delivery, use
from tests.oracle.memory_model import CTA, GPU, Past, Write
from tests.oracle.ptx import items

_UPDATES = {
    "add": lambda old, more: (old + more) % 2**32,
    "inc": lambda old, limit: 0 if old >= limit else old + 1,
    "or": lambda old, bits: old | bits,
    "max": max,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: new if old == expected else old,
}


def _acquires(parts):
    return "acquire" in parts or "acq_rel" in parts


def _releases(parts):
    return "release" in parts or "acq_rel" in parts


def weak_load(state, thread):
    results, bits = [], 0
    for index, register in enumerate(items(state.instruction(thread).operands[0])):
        place = state.place(thread, 1, WORD * index)
        bits |= state.touch(thread, place, state.site(thread), writes=False).bit
        results.append((register, state.word(place).writes[-1].value))
    state.advance(thread, results, view=thread.view.learn(Past.of(bits)))


def store(state, thread):
    instruction, site, view = state.instruction(thread), state.site(thread), thread.view
    for index, source in enumerate(items(instruction.operands[1])):
        place, value = (
            state.place(thread, 0, WORD * index),
            state.world.program.value(thread.registers, source),
        )
        is_weak = site.scope is None
        access = state.touch(thread, place, site, writes=True, stored=value)
        view = view.learn(Past.of(access.bit))
        if _releases(instruction.parts):
            view = view.release(site, place)
        releases = frozenset() if is_weak else view.releases_at(place)
        state.words[place] = state.word(place).written(Write(value, access, access.bit, releases))
    state.advance(thread, view=view)


def strong_loads(state, thread):
    """A next state for each write that the load may read."""
    instruction, site, place = state.instruction(thread), state.site(thread), state.place(thread, 1)
    for write in state.word(place).readable(thread.view.past):
        after = state.copy()
        view = _read(thread.view, write, site, place, _acquires(instruction.parts))
        access = after.touch(thread._replace(view=view), place, site, writes=False)
        result = instruction.operands[0], write.value
        after.advance(thread, [result], progresses=False, view=view.learn(Past.of(access.bit)))
        yield after


def _read(view, write, site, place, acquires):
    view = view.learn(Past(seen=write.access.bit))
    if site.is_morally_strong_with(write.access.site):
        view = view.learn(Past.of(write.chain)).observe(place, write.releases)
    return view.acquire(site, place) if acquires else view


def atomic(state, thread):
    """`atom` and `red`. The read of a `red` begins no acquire pattern (8.11.1)."""
    instruction, site = state.instruction(thread), state.site(thread, default=GPU)
    parts, at = instruction.parts, int(instruction.parts[0] == "atom")
    place = state.place(thread, at)
    old = state.word(place).writes[-1]
    operands = (state.operand(thread, index) for index in range(at + 1, len(instruction.operands)))
    value = next(_UPDATES[part] for part in parts if part in _UPDATES)(old.value, *operands)
    view = thread.view
    if at:
        view = _read(view, old, site, place, _acquires(parts) or state.world.lenient)
    elif site.is_morally_strong_with(old.access.site):
        view = view.learn(Past.of(old.chain))
    access = state.touch(thread._replace(view=view), place, site, writes=True)
    view = view.learn(Past.of(access.bit))
    if _releases(parts):
        view = view.release(site, place)
    chain, releases = access.bit, view.releases_at(place)
    if site.is_morally_strong_with(old.access.site):
        chain, releases = chain | old.chain, releases | old.releases
    state.words[place] = state.word(place).written(Write(value, access, chain, releases))
    results = [(instruction.operands[0], old.value)] * at
    state.advance(thread, results, progresses=value != old.value, view=view)


def is_sequential_fence(instruction):
    return instruction.parts[0] == "membar" or instruction.parts[:2] == ("fence", "sc")


def fence(state, thread):
    instruction, site, view = state.instruction(thread), state.site(thread), thread.view
    if "release" not in instruction.parts:
        view = view.acquire(site)
    if is_sequential_fence(instruction):
        for name, seen in list(state.objects.items()):
            if name[0] == "fence.sc" and site.is_morally_strong_with(name[1]):
                view = view.learn(Past(seen=seen))
        state.objects["fence.sc", site] = view.past.seen
    if "acquire" not in instruction.parts:
        view = view.release(site)
    state.advance(thread, progresses=False, view=view)


def proxy_fence(state, thread):
    named = state.instruction(thread).parts[3:]
    covered = state.world.in_space[named[0].partition("::")[0]] if named else -1
    state.advance(thread, view=thread.view.learn(Past(fenced=thread.view.past.ordered & covered)))


def _copy(state, thread, *, in_async_proxy):
    """Its reads and its writes. They begin at issue, and no thread's past has them until it waits."""
    site, reads, writes = state.site_with(thread, None), 0, 0
    for offset in range(0, state.operand(thread, 2), WORD):
        to, source = state.place(thread, 0, offset), state.place(thread, 1, offset)
        taken, how = state.word(source).writes[-1], {"in_async_proxy": in_async_proxy, "is_copy": True}
        reads |= state.touch(thread, source, site, writes=False, **how).bit
        origin = taken.access.stored if taken.access.is_copy else (source, taken.access.bit)
        access = state.touch(thread, to, site, writes=True, stored=origin, **how)
        state.words[to] = state.word(to).written(Write(taken.value, access))
        writes |= access.bit
    return reads, writes


def copy(state, thread):
    reads, writes = _copy(state, thread, in_async_proxy=False)
    state.advance(thread, copies=(*thread.copies[:-1], thread.copies[-1] | reads | writes))


def commit_copies(state, thread):
    state.advance(thread, copies=(*thread.copies, 0))


def wait_for_copies(state, thread):
    waits_for_all = "wait_all" in state.instruction(thread).parts
    groups = thread.copies if waits_for_all else thread.copies[: -1 - state.operand(thread, 0)]
    state.advance(thread, view=thread.view.learn(Past.of(sum(groups))))


def arrive_after_copies(state, thread):
    """`cp.async.mbarrier.arrive.noinc` publishes the thread's copies, and nothing else (8.9.1.1)."""
    place, view = use(state, thread, 0)
    release = state.site_with(thread, CTA), Past.of(sum(thread.copies))
    state.pending |= {
        Delivery(thread.name, thread.progress, state.instruction(thread).line, place, *release, 1, 0)
    }
    state.advance(thread, view=view)


def bulk_copy(state, thread):
    instruction = state.instruction(thread)
    reads, writes = _copy(state, thread, in_async_proxy=True)
    if "bulk_group" in instruction.parts:
        open_reads, open_writes = thread.stores[-1]
        state.advance(thread, stores=(*thread.stores[:-1], (open_reads | reads, open_writes | writes)))
        return
    place, view = use(state, thread, 3)
    # The data and its mbarrier are in one CTA, whose threads may wait with any scope.
    release = state.site_with(thread._replace(cta=place[0]), CTA), Past.of(reads | writes)
    size = state.operand(thread, 2)
    state.pending |= {Delivery(thread.name, thread.progress, instruction.line, place, *release, 0, size)}
    state.advance(thread, view=view)


def commit_stores(state, thread):
    state.advance(thread, stores=(*thread.stores, (0, 0)))


def wait_for_stores(state, thread):
    only_reads = "read" in state.instruction(thread).parts
    groups = thread.stores[: -1 - state.operand(thread, 0)]
    done = sum(reads if only_reads else reads | writes for reads, writes in groups)
    state.advance(thread, view=thread.view.learn(Past.of(done)))
