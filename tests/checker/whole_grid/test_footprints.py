"""Races and bounds in global memory, for every CTA of a launch."""

from collections import defaultdict
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.checker.support import check, codes, errors, launch_of
from unrace import Buffer, InputError
from unrace.checker.launch_check import check_launch
from unrace.footprints.runs import Runs
from unrace.model.launch import NO_GRID

THREADS, WORDS = 32, 4096
INDEX = "mad.lo.u32 %r1, %cta, {}, %t; mul.wide.u32 %rd1, %r1, 4; add.u64 %rd1, %rd1, %out;".format
steps = st.fixed_dictionaries(
    {
        "writes": st.booleans(),
        "per_cta": st.sampled_from([0, 31, 32, 64, 128]),
        "per_thread": st.sampled_from([1, 2]),
        "start": st.sampled_from([0, 1, 32, 1500, 3000]),
        "period": st.sampled_from([1, 3, 7]),
        "limit": st.sampled_from([40, 333, 4096]),
        "branches": st.booleans(),
        "barrier": st.booleans(),
    }
)


def ptx_of(number, step):
    access = "st.global.u32 [%rd1], %r5;" if step["writes"] else "ld.global.u32 %r6, [%rd1];"
    guarded = f"@!%p1 bra SKIP{number}; {access} SKIP{number}:" if step["branches"] else f"@%p1 {access}"
    keep = "" if step["writes"] else "st.shared.u32 [%own], %r6;"
    return f"""mul.lo.u32 %r1, %t, {step["per_thread"]}; mad.lo.u32 %r1, %cta, {step["per_cta"]}, %r1;
    rem.u32 %r2, %r1, {step["period"]}; setp.eq.u32 %p1, %r2, 0;
    setp.lt.and.u32 %p1, %r1, {step["limit"]}, %p1;
    add.u32 %r1, %r1, {step["start"]}; mul.wide.u32 %rd1, %r1, 4; add.u64 %rd1, %rd1, %out;
    mad.lo.u32 %r5, %cta, {THREADS}, %t; mad.lo.u32 %r5, %r5, 8, {number};
    {guarded} {keep} {"bar.sync 0;" * step["barrier"]}"""


def touched(program, ctas):
    """For each word, the CTA, thread, barrier count and direction of every access to it."""
    words, barriers = defaultdict(list), 0
    for step in program:
        for cta in range(ctas):
            for thread in range(THREADS):
                index = cta * step["per_cta"] + thread * step["per_thread"]
                if index % step["period"] == 0 and index < step["limit"]:
                    words[index + step["start"]].append((cta, thread, barriers, step["writes"]))
        barriers += step["barrier"]
    return words


def races(a, b):
    return (a[3] or b[3]) and (a[0] != b[0] or (a[1] != b[1] and a[2] == b[2]))


@settings(max_examples=40)
@given(st.lists(steps, min_size=1, max_size=3), st.sampled_from([1, 3, 24]))
def test_the_check_agrees_with_listing_every_access(program, ctas):
    words = touched(program, ctas)
    body = "mov.u32 %r6, 0;" + "\n".join(ptx_of(*each) for each in enumerate(program))
    result = check(body, threads=THREADS, ctas=ctas, args={1: Buffer(size_bytes=4 * WORDS)})

    has_race = any(races(a, b) for found in words.values() for a in found for b in found)
    assert not result.gaps
    assert ("global-race" in codes(result)) == has_race
    assert ("out-of-bounds" in errors(result)) == (max(words) >= WORDS)
    boxes = [box for each in result.footprints for box in each.boxes]
    runs = Runs.of_boxes(boxes, 1 << 20)
    assert {4 * word for word in words} <= {
        byte for low, high in zip(*runs, strict=True) for byte in range(low, high)
    }


def test_one_overlap_among_a_million_ctas_is_found():
    body = f"""{INDEX(64)} setp.eq.u32 %p1, %cta, 777777; @%p1 add.u64 %rd1, %rd1, 4;
    st.global.u32 [%rd1], %cta;"""
    (race,) = check(body, ctas=1 << 20).findings
    assert [access.ctas for access in race.accesses] == [(777777,), (777778,)]


def test_a_stray_access_names_the_tensor_and_the_first_bad_index():
    tensor = Buffer("scores", size_bytes=4 * 99 * 64, shape=(99, 64), strides=(64, 1), element_bytes=4)
    body = f"{INDEX(64)} st.global.u32 [%rd1], 0;"
    (stray,) = check(body, ctas=100, args={1: tensor}).findings
    assert "[99, 0], outside its shape of 99 x 64" in stray.message
    masked = body.replace("st.global", "setp.lt.u32 %p1, %cta, 99; @%p1 st.global")
    assert not check(masked, ctas=100, args={1: tensor}).findings


def test_a_misaligned_vector_is_an_error():
    assert errors(
        check(f"{INDEX(64)} ld.global.v2.u32 {{%r2, %r3}}, [%rd1];", args={1: Buffer(size_bytes=512)})
    ) == {"misaligned-access"}


@pytest.mark.parametrize(("offset", "expected"), [(1024, set()), (1020, {"global-race"})])
def test_arguments_may_overlap(offset, expected):
    body = f"{INDEX(64)} ld.global.u32 %r2, [%rd1]; sub.u64 %rd1, %rd1, %out; add.u64 %rd1, %rd1, %data;"
    args = {0: Buffer("x", offset=offset), 1: Buffer("x")}
    assert errors(check(f"{body} st.global.u32 [%rd1], %r2;", ctas=4, args=args)) == expected


def test_a_border_test_does_not_make_a_class_of_each_cta():
    body = f"""st.shared.u32 [%own], %t; bar.sync 0; {INDEX(64)} rem.u32 %r2, %r1, 101;
    setp.lt.u32 %p1, %r2, 3; @%p1 bra SKIP;
    ld.shared.u32 %r3, [tile]; st.global.u32 [%rd1], %r3; SKIP: {{}}"""
    result = check(body.format(""), ctas=500)
    assert (result.verdict, result.coverage.classes) == ("clean", 3)
    assert errors(check(body.format("st.shared.u32 [%own], 0;"), ctas=500)) == {"read-write-race"}


def test_every_cta_must_wait_for_the_grid_before_it():
    body = "setp.eq.u32 %p1, %cta, 900; @%p1 ld.volatile.global.u32 %r1, [%data]; griddepcontrol.wait;"
    assert codes(check(body, ctas=1000)) == {"access-before-grid-wait"}


def test_one_cta_does_not_stand_for_a_grid_that_was_not_given():
    def with_no_grid(body):
        return check_launch(replace(launch_of(body), grid=NO_GRID))

    with pytest.raises(InputError, match="--grid"):
        with_no_grid(f"{INDEX(60)} st.global.u32 [%rd1], %t;")
    assert with_no_grid("st.shared.u32 [tile], %t;").verdict == "hazard"


@pytest.mark.parametrize(("index", "verdict"), [("%t", "clean"), ("%warp", "hazard")])
def test_an_index_may_pass_through_matrix_instructions(index, verdict):
    body = f"""mad.lo.u32 %r1, %warp, 128, %tile; and.b32 %r2, %t, 7; mad.lo.u32 %r3, %r2, 16, %r1;
    stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r3], {{{index}}}; bar.sync 0; xor.b32 %r3, %r3, 16;
    ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%r4}}, [%r3];
    mul.wide.u32 %rd1, %r4, 4; add.u64 %rd1, %rd1, %out; st.global.u32 [%rd1], %t;"""
    assert check(body).verdict == verdict
