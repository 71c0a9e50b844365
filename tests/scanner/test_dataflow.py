"""The core against a search of every path, on small random programs."""

from hypothesis import given, settings
from hypothesis import strategies as st

from unrace.ir.machine_program import Guard, Instruction, Program
from unrace.scanner.dataflow import Track, overlaps
from unrace.scanner.paths import Paths
from unrace.scanner.predicates import feasible

SIZE = 9
PREDICATE = 1 << 8
registers = st.sampled_from([0, 0, 1, 2, 3])


@st.composite
def programs(draw, guards=(None,)):
    program = Program("kernel", "", "", width=9, labels={index: index for index in range(SIZE)})
    for index in range(SIZE):
        target = draw(st.none() | st.none() | st.integers(0, SIZE - 1))
        guard = draw(st.sampled_from(guards))
        if target is None:
            writes = draw(st.sampled_from([0, 0, 0, PREDICATE]))
            program.add(Instruction("op", "", writes=writes, guard=guard), index, None)
        else:
            falls = not guard and draw(st.booleans())
            program.add(Instruction("jump", "", guard=guard, targets=(target,), falls=falls), index, None)
    plain = [index for index, each in enumerate(program.instructions) if not each.targets]
    holds = {index: held for index in plain if (held := draw(registers))}
    waits = {index: draw(st.integers(0, 2)) for index in plain if index not in holds and draw(st.booleans())}
    ticks = [draw(st.integers(0, 1)) if index in plain and index not in waits else 0 for index in range(SIZE)]
    return program, holds, [draw(registers) for _ in range(SIZE)], ticks, waits


def every_path(program, track):
    """Runs the machine from the entry, an operation at a time, with both values of the predicate."""
    youngest, seen = {}, set()
    stack = [(0, value, None, 0) for value in (False, True)]
    while stack:
        state = index, value, first, age = stack.pop()
        if state in seen or index >= SIZE:
            continue
        seen.add(state)
        instruction = program.instructions[index]
        if instruction.guard and instruction.guard.value != value:
            stack.append((index + 1, value, first, age))
            continue
        if age > min(track.waits.get(index, age), track.horizon):
            first = None
        if first is not None and track.holds[first] & track.touches[index]:
            youngest[first, index] = min(age, youngest.get((first, index), age))
        flying = [(None, 0)] + ([(index, track.ticks[index])] if index in track.holds else [])
        flying += [] if first is None else [(first, min(age + track.ticks[index], 20))]
        for following in (*instruction.targets, *([index + 1] if instruction.falls else [])):
            for each in (False, True) if instruction.writes else (value,):
                stack += ((following, each, *operation) for operation in flying)
    return youngest


@settings(max_examples=200)
@given(programs(), st.integers(1, 6))
def test_without_predicates_the_overlaps_and_their_ages_are_exact(drawn, horizon):
    program, *fields = drawn
    track = Track(*fields, horizon)
    reachable = Paths(program, range(SIZE)).from_position(0)
    ages = {(first, second): age for first, second, age in overlaps(program, track) if first in reachable}
    assert ages == every_path(program, track)


@settings(max_examples=200)
@given(programs(guards=(None, Guard(PREDICATE, True), Guard(PREDICATE, False))))
def test_predicates_never_hide_an_overlap_that_can_happen(drawn):
    program, *fields = drawn
    track = Track(*fields)
    pairs = overlaps(program, track)
    real = every_path(program, track).keys()
    assert {pair[:2] for pair in pairs if feasible(program, track, [pair])} >= real
    assert {pair.first for pair in feasible(program, track, pairs)} >= {first for first, _ in real}
