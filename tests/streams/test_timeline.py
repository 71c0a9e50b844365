import gc
import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from unrace import Finding, Gap
from unrace.streams.clocks import Stream
from unrace.streams.judging import judge
from unrace.streams.timeline import History, Timeline, Touch
from unrace.streams.uses import Operation, View

WHOLE = View(0, (4,))
STREAM = st.integers(0, 3)  # the legacy stream, two blocking ones and one that is not
STEPS = st.lists(
    st.tuples(st.sampled_from(["read", "write", "write", "record", "wait", "sync", "sync_event"]), STREAM),
    max_size=25,
)


def expected_pairs(steps):
    """By plain reachability: each stream, the event and the host hold the set of all that is known to be
    done.
    """
    done, event, host, work, pairs = [set() for _ in range(4)], set(), set(), [], set()
    for number, (step, stream) in enumerate(steps):
        if step in ("read", "write", "record", "sync"):
            done[stream] |= host.union(*(done[other] for other in {0: (1, 2), 3: ()}.get(stream, (0,))))
        if step in ("read", "write"):
            pairs |= {
                (other, number) for other, did in work if other not in done[stream] and "write" in (did, step)
            }
            work.append((number, step))
            done[stream].add(number)
        elif step == "record":
            event = set(done[stream])
        elif step == "wait":
            done[stream] |= event
        else:
            host |= done[stream] if step == "sync" else event
    return pairs


@given(STEPS)
def test_exactly_the_unordered_conflicting_pairs_meet(steps):
    met, history, event = [], History(), {}
    timeline = Timeline(met.append)
    streams = [timeline.legacy, *(Stream(str(each), is_blocking=each < 3) for each in (1, 2, 3))]
    for number, (step, index) in enumerate(steps):
        stream = streams[index]
        if step in ("read", "write"):
            timeline.kernel(stream, Operation(str(number)), [Touch(history, WHOLE, step == "write")])
        elif step == "record":
            event = timeline.record(stream)
        elif step == "wait":
            timeline.wait(stream, event)
        else:
            timeline.synchronize(stream) if step == "sync" else timeline.wait_on_host(event)
    assert {
        (int(each.earlier.operation.name), int(each.later.operation.name)) for each in met
    } == expected_pairs(steps)


def test_ten_thousand_launches_take_no_more_memory_than_a_hundred():
    timeline, history = Timeline(print), History()
    one, other = timeline.legacy, Stream("side")

    def held_after(launches):
        for number in range(launches):
            first, second = (one, other) if number % 2 else (other, one)
            timeline.kernel(
                first,
                Operation(f"k{number % 10}"),
                [Touch(history, WHOLE, True), Touch(History(), WHOLE, True)],
            )
            timeline.wait(second, timeline.record(first))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        few, many = held_after(100), held_after(10_000)
    finally:
        tracemalloc.stop()
    assert many - few < 10_000


def test_a_pair_with_a_host_function_between_them_is_undecided():
    met, history = [], History()
    timeline, side = Timeline(met.append), Stream("side")
    for name in ("before", "after"):
        timeline.kernel(side, Operation(name), [Touch(history, WHOLE, True)])
        if name == "before":
            timeline.call_back(side)
    timeline.on_host(Operation("load"), [Touch(history, WHOLE, False)])

    judged = {each.earlier.operation.name: [type(problem) for problem in judge(each, {})] for each in met}
    assert judged == {"before": [Gap], "after": [Finding]}
