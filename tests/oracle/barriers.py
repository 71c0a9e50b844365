"""Warp, CTA and cluster barriers, after sections 9.7.13.1 to 9.7.13.3 of the PTX manual.

A thread waits by standing at its instruction. Each `open_` function says whether it let any go on.
"""

from collections import defaultdict
from functools import reduce
from operator import or_
from typing import NamedTuple

from tests.oracle.memory_model import CLUSTER, CTA, Fault, Past


class Round(NamedTuple):
    """The warps that have arrived at a barrier with a count, and those of their threads that wait."""

    count: int
    warps: tuple = ()
    sleepers: frozenset = frozenset()
    past: Past = Past()


def _teams(state, key):
    teams = defaultdict(list)
    for thread in state.threads.values():
        teams[key(thread)].append(thread)
    return teams.values()


def _past_of(threads):
    return reduce(or_, (thread.view.past for thread in threads))


def _let_go(state, threads, past):
    for thread in threads:
        state.advance(thread, view=thread.view.learn(past))


def _request(state, thread):
    """The number and the count, if any, of the CTA barrier at which a thread stands."""
    instruction = state.instruction(thread)
    if instruction.parts[0] in ("bar", "barrier") and instruction.parts[1] in ("sync", "arrive"):
        return tuple(state.operand(thread, index) for index in range(len(instruction.operands)))
    return None


def _common_request(state, threads):
    request = _request(state, threads[0])
    return request if request and all(_request(state, each) == request for each in threads) else None


def _require_aligned(state, threads):
    """`bar` is `barrier.aligned`: the lanes of a warp must all run the same one."""
    first_of_warp = {}
    for thread in threads:
        own, other = (
            state.instruction(thread),
            state.instruction(first_of_warp.setdefault(thread.warp, thread)),
        )
        if own is not other and "bar" in (own.parts[0], other.parts[0]) and not state.world.lenient:
            raise Fault("aligned barrier in a split warp", other.line, own.line)


def _warp_request(state, thread):
    """The opcode and the mask of the `bar.warp.sync` or the shuffle at which a thread stands."""
    opcode = state.instruction(thread).opcode
    return (opcode, state.operand(thread, -1)) if opcode in ("bar.warp.sync", "shfl.sync.idx.b32") else None


def open_warp_barrier(state):
    for thread in state.threads.values():
        if (request := _warp_request(state, thread)) is None:
            continue
        opcode, mask = request
        if not mask >> thread.number % 32 & 1:
            raise Fault("lane outside its own mask", state.instruction(thread).line)
        warp = (each for each in state.threads.values() if each.warp == thread.warp)
        members = [each for each in warp if mask >> each.number % 32 & 1]
        if all(_warp_request(state, each) == request for each in members):
            if opcode == "bar.warp.sync":
                _let_go(state, members, _past_of(members))
            else:
                _shuffle(state, members)
            return True
    return False


def _shuffle(state, members):
    """9.7.9.6: it orders no memory."""
    offered = {each.number % 32: state.operand(each, 1) for each in members}
    for thread in members:
        instruction, source = state.instruction(thread), state.operand(thread, 2)
        if source not in offered and not state.world.lenient:
            raise Fault("shuffle from an absent lane", instruction.line)
        state.advance(thread, [(instruction.operands[0], offered.get(source, 0))])


def open_whole_cta_barrier(state):
    for threads in _teams(state, lambda thread: thread.cta):
        if len(_common_request(state, threads) or ()) == 1:
            _require_aligned(state, threads)
            _let_go(state, threads, _past_of(threads))
            return True
    return False


def counted_arrivals(state):
    """A next state for each warp that can arrive at a barrier with a count. It counts as 32 threads."""
    for threads in _teams(state, lambda thread: thread.warp):
        request, first = _common_request(state, threads), threads[0]
        if len(request or ()) != 2:
            continue
        name, instruction = ("barrier", first.cta, request[0]), state.instruction(first)
        old = state.objects.get(name, Round(request[1]))
        if first.name in old.sleepers:
            continue
        if (first.warp in old.warps and not state.world.lenient) or old.count != request[1]:
            raise Fault("barrier misuse", instruction.line)
        _require_aligned(state, threads)
        after = state.copy()
        sleepers = {each.name for each in threads if "sync" in state.instruction(each).parts}
        _let_go(after, [each for each in threads if each.name not in sleepers], Past())
        warps = tuple(sorted((*old.warps, first.warp)))
        new = Round(old.count, warps, old.sleepers | sleepers, old.past | _past_of(threads))
        after.objects[name] = new
        if 32 * len(new.warps) == new.count:
            _let_go(after, [after.threads[each] for each in after.objects.pop(name).sleepers], new.past)
        yield after


def cluster_arrive(state, thread):
    instruction, site = state.instruction(thread), state.site_with(thread, CLUSTER)
    if thread.cluster_arrivals > thread.cluster_waits:
        raise Fault("barrier misuse", instruction.line)
    name, view = ("cluster barrier", site.cluster, thread.cluster_arrivals), thread.view
    if "relaxed" not in instruction.parts:
        view = view.release(site, name)
    elif state.world.lenient:
        view = view.release(state.site_with(thread, CTA), name)
    state.objects[name] = state.objects.get(name, frozenset()) | view.releases_at(name)
    state.advance(thread, cluster_arrivals=thread.cluster_arrivals + 1)


def open_cluster_barrier(state):
    for threads in _teams(state, lambda thread: thread.cta // state.world.cluster):
        complete = min(thread.cluster_arrivals for thread in threads)
        waiting = (
            each for each in threads if state.instruction(each).opcode.startswith("barrier.cluster.wait")
        )
        ready = [thread for thread in waiting if thread.cluster_waits < complete]
        for thread in ready:
            site = state.site_with(thread, CLUSTER)
            name = "cluster barrier", site.cluster, thread.cluster_waits
            view = thread.view.observe(name, state.objects[name]).acquire(site, name)
            state.advance(thread, view=view, cluster_waits=thread.cluster_waits + 1)
        if ready:
            return True
    return False
