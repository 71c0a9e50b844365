from hypothesis import given, settings
from hypothesis import strategies as st

from unrace.ordering.holdings import Holdings

SLOTS = st.integers(0, 3)
TOKENS = st.sampled_from([0b0001, 0b0100])
SITES = st.integers(1, 15).map(lambda bits: bits << 4)
STEPS = st.one_of(
    st.tuples(st.just("set"), SLOTS, st.integers(0, 255)),
    st.tuples(st.just("read"), SLOTS),
    st.tuples(st.just("forget"), SITES),
    st.tuples(st.just("age"), TOKENS),
    st.tuples(st.just("infer"), SITES, TOKENS),
)


@settings(max_examples=300)
@given(st.lists(st.integers(0, 255), min_size=4, max_size=4), st.lists(STEPS, min_size=5, max_size=40))
def test_deferred_changes_give_what_immediate_ones_would(plain, steps):
    held = Holdings(plain)
    for step in steps:
        match step:
            case "set", slot, bits:
                held[slot] = plain[slot] = bits
            case "read", slot:
                assert held[slot] == plain[slot]
            case "forget", lost:
                held.forget(lost)
                plain = [bits & ~lost for bits in plain]
            case "age", token:
                held.age(token)
                plain = [bits & ~(3 * token) | (bits & token) << 1 for bits in plain]
            case "infer", premises, token:
                held.infer(premises, token)
                plain = [bits | token if bits & premises == premises else bits for bits in plain]
    assert held.all() == plain
