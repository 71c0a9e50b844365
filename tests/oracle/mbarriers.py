"""mbarrier objects, after section 9.7.13.15 of the PTX manual."""

from typing import NamedTuple

from tests.oracle.memory_model import CLUSTER, CTA, GPU, Fault, Past, Release, Site

UNSEEN_PHASE = "arrival before any wait saw the phase before end"


class Mbarrier(NamedTuple):
    """`completed` holds the releases of the phases that have ended, and `releases` those of this one too."""

    expected: int
    pending: int
    phase: int = 0
    transactions: int = 0
    was_awaited: bool = True
    releases: frozenset = frozenset()
    completed: frozenset = frozenset()


class Delivery(NamedTuple):
    """What an asynchronous operation does to an mbarrier when it ends."""

    thread: tuple
    progress: int
    line: int
    place: tuple
    site: Site
    past: Past
    arrivals: int
    size: int


def use(state, thread, index):
    """An operation on an mbarrier races with its `init`, and never with another. Gives the place and view."""
    place = state.place(thread, index)
    if ("mbarrier", place) not in state.objects:
        raise Fault("mbarrier not initialised", state.instruction(thread).line)
    access = state.touch(thread, place, state.site_with(thread, GPU), writes=False)
    return place, thread.view.learn(Past.of(access.bit))


def init(state, thread):
    place, count = state.place(thread, 0), state.operand(thread, 1)
    access = state.touch(thread, place, state.site_with(thread, None), writes=True)
    state.objects["mbarrier", place] = Mbarrier(count, count)
    state.advance(thread, view=thread.view.learn(Past.of(access.bit)))


def _site(state, thread):
    return state.site_with(thread, CLUSTER) if state.world.lenient else state.site(thread, default=CTA)


def arrive(state, thread):
    instruction = state.instruction(thread)
    place, view = use(state, thread, 1)
    if "relaxed" not in instruction.parts:
        view = view.release(_site(state, thread), place)
    size = state.operand(thread, 2) if "expect_tx" in instruction.parts else 0
    _contribute(state, place, instruction.line, view.releases_at(place), 1, size)
    state.advance(thread, view=view)


def deliver(state, delivery):
    state.pending -= {delivery}
    if delivery.thread[0] != delivery.place[0]:
        state.require_alive(delivery.place[0], delivery.line)
    releases = {Release(delivery.site, delivery.past)}
    _contribute(state, delivery.place, delivery.line, releases, delivery.arrivals, -delivery.size)


def _contribute(state, place, line, releases, arrivals, size):
    old = state.objects["mbarrier", place]
    if arrivals and not old.was_awaited and not state.world.lenient:
        raise Fault(UNSEEN_PHASE, line)
    if arrivals > old.pending:
        raise Fault("more arrivals than the phase expects", line)
    new = old._replace(
        pending=old.pending - arrivals, transactions=old.transactions + size, releases=old.releases | releases
    )
    if new.pending == new.transactions == 0:
        new = new._replace(
            pending=new.expected, phase=new.phase + 1, was_awaited=False, completed=new.releases
        )
    state.objects["mbarrier", place] = new


def parity_waits(state, thread):
    """A `try_wait` may always say no. It may say yes once the phase of that parity has ended."""
    instruction = state.instruction(thread)
    refused, passed = state.copy(), state.copy()
    refused.advance(thread, [(instruction.operands[0], 0)], progresses=False)
    yield refused
    place, view = use(passed, thread, 1)
    mbarrier = state.objects["mbarrier", place]
    if mbarrier.phase % 2 != state.operand(thread, 2):
        view = view.observe(place, mbarrier.completed)
        if "relaxed" not in instruction.parts:
            view = view.acquire(_site(state, thread), place)
            # Beyond the manual: CUTLASS hands a stage back to its peer at CTA scope, so reads need none.
            for release in mbarrier.completed:
                view = view.learn(Past(release.past.ordered & state.world.reads))
        passed.objects["mbarrier", place] = mbarrier._replace(was_awaited=True)
        passed.advance(thread, [(instruction.operands[0], 1)], view=view)
        yield passed
