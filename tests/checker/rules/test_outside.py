"""Calls, surfaces, multimem and the grid before."""

import pytest

from tests.checker.support import check, codes, errors

OWN_WORD = "mad.lo.u32 %r1, %cta, 64, %t; mul.wide.u32 %rd1, %r1, 4; add.u64 %rd1, %rd1, %out;"


def call(argument, kind="b32", callee="f"):
    return f"""{{ .param .{kind} given; .param .b32 got; st.param.{kind} [given], {argument};
    call.uni (got), {callee}, (given); ld.param.b32 %r9, [got]; }}"""


def external(kind):
    return f".extern .func (.param .b32 r) f(.param .{kind} x);"


def recursive(work):
    return f""".func (.param .b32 r) f(.param .b32 x) {{ .reg .b32 %r9; .reg .pred %q; ld.param.b32 %r9, [x];
    setp.eq.u32 %q, %r9, 0; @%q bra END; {work} {call("%r9")} END: st.param.b32 [r], %r9; ret; }}"""


@pytest.mark.parametrize(
    ("body", "prelude", "assumed"),
    [
        (call("%t"), external("b32"), "neither synchronises"),
        ("cvt.u64.u32 %rd1, %t;" + call("%rd1", "b64"), external("b64"), "neither synchronises"),
        (call("%t"), recursive("sub.u32 %r9, %r9, 1;"), "comes to an end"),
    ],
)
def test_a_function_of_numbers_is_clean_under_a_stated_assumption(body, prelude, assumed):
    result = check(body, prelude=prelude)
    assert result.verdict == "clean"
    assert any(assumed in assumption for assumption in result.coverage.assumptions)


@pytest.mark.parametrize(
    ("body", "prelude", "reason"),
    [
        (call("%out", "b64"), external("b64"), "external"),
        ("cvta.shared.u64 %rd1, tile;" + call("%rd1", "b64"), external("b64"), "external"),
        ("call.uni f;", ".extern .func f();", "external"),
        (call("%t"), recursive("bar.sync 0;"), "recursive"),
        ("ld.global.u64 %rd1, [%data];" + call("%t", callee="%rd1"), "", "indirect"),
        (call("%t") + "st.shared.u32 [%r9], 0;", external("b32"), "the result of call"),
    ],
)
def test_any_other_call_is_incomplete(body, prelude, reason):
    result = check(body, prelude=prelude)
    assert result.verdict == "incomplete"
    assert reason in result.gaps[0].reason


@pytest.mark.parametrize(
    ("accesses", "verdict"),
    [
        ("sust.b.2d.b32.trap [%out, {%r1, %cta}], %t;", "clean"),
        ("sust.b.2d.b32.trap [%out, {%r1, 0}], %t;", "incomplete"),
        (
            "sust.b.2d.b64.trap [%out, {%r1, %cta}], %data; sust.b.2d.b32.trap [%data, {%r1, %cta}], 0;",
            "incomplete",
        ),
        ("sust.p.2d.b32.trap [%out, {%t, %cta}], %t;", "clean"),
        ("sured.b.add.2d.u32.trap [%out, {0, 0}], %t;", "clean"),
        (
            "suld.b.2d.b32.trap {%r2}, [%out, {%r1, %cta}]; sust.b.2d.b32.trap [%out, {%r1, %cta}], %r2;",
            "clean",
        ),
        ("suld.b.2d.b32.trap {%r2}, [%data, {0, 0}]; sust.b.2d.b32.trap [%out, {%r1, %cta}], %r2;", "clean"),
        (
            "suld.b.2d.b32.trap {%r2}, [%out, {0, 0}]; sust.b.2d.b32.trap [%out, {%r1, %cta}], %r2;",
            "incomplete",
        ),
    ],
)
def test_a_surface_is_decided_unless_threads_meet_at_a_written_texel(accesses, verdict):
    assert check("shl.b32 %r1, %t, 2;" + accesses, ctas=3).verdict == verdict


@pytest.mark.parametrize(
    ("accesses", "found"),
    [
        ("multimem.ld_reduce.add.f32 %f1, [%rd1]; multimem.st.f32 [%rd1], %f1;", set()),
        ("multimem.red.add.u32 [%out], 1;", set()),
        ("multimem.st.b32 [%out], %t;", {"global-race"}),
        ("multimem.ld_reduce.add.f32 %f1, [%rd1+4]; multimem.st.f32 [%rd1], %f1;", {"global-race"}),
        (
            "st.global.u32 [%rd1], %t; setp.eq.u32 %p1, %r1, 0; @%p1 discard.global.L2 [%out], 128;",
            {"global-race"},
        ),
    ],
)
def test_multimem_and_discard_touch_global_memory(accesses, found):
    result = check(OWN_WORD + accesses, ctas=2)
    assert (errors(result), result.gaps) == (found, ())


def test_a_flag_set_through_multimem_is_not_taken_for_a_hang():
    spin = "A: ld.acquire.sys.u32 %r1, [%data]; setp.eq.u32 %p1, %r1, 0; @%p1 bra A;"
    result = check("multimem.red.release.sys.add.u32 [%out], 1;" + spin, threads=1)
    assert (result.verdict, result.findings) == ("incomplete", ())


@pytest.mark.parametrize(
    ("wait", "found"), [("", {"operand-overwritten"}), ("cp.async.bulk.wait_group.read 0;", set())]
)
def test_a_multimem_copy_reads_its_source_until_a_wait(wait, found):
    body = f"""st.shared.v4.b32 [tile], {{1, 2, 3, 4}}; fence.proxy.async;
    multimem.cp.async.bulk.global.shared::cta.bulk_group [%out], [tile], 16; cp.async.bulk.commit_group;
    {wait} st.shared.b32 [tile], 7; cp.async.bulk.wait_group 0;"""
    assert errors(check(body, threads=1)) == found


@pytest.mark.parametrize(
    ("loads", "rises"),
    [
        ("ld.global.nc.u32 %r1, [%data];", True),
        ("bar.sync 0; ld.global.nc.u32 %r1, [%data];", True),
        ("ld.global.u32 %r1, [%data];", False),
        ("fence.acq_rel.gpu; ld.global.nc.u32 %r1, [%data];", False),
        ("ld.global.u8 %rd1, [%out]; add.u64 %rd1, %rd1, %data; ld.global.nc.u8 %r1, [%rd1];", False),
    ],
)
def test_a_read_only_load_can_rise_above_the_grid_wait(loads, rises):
    assert codes(check("griddepcontrol.wait;" + loads)) == ({"access-before-grid-wait"} if rises else set())


@pytest.mark.parametrize(
    ("form", "found"),
    [
        ("release.sync_restrict::shared::cta", set()),
        ("acquire.sync_restrict::shared::cluster", {"missing-proxy-fence"}),
    ],
)
def test_only_the_releasing_one_way_proxy_fence_covers_a_store(form, found):
    body = f"""st.shared.v4.b32 [tile], {{1, 2, 3, 4}}; fence.proxy.async::generic.{form}.cluster;
    cp.async.bulk.global.shared::cta.bulk_group [%out], [tile], 16; cp.async.bulk.commit_group;
    cp.async.bulk.wait_group 0;"""
    assert errors(check(body, threads=1)) == found


def indirect(pointer):
    return f"""{pointer} st.shared.u32 [%own], %t; {{ shape: .callprototype _ (); call %rd1, (), shape; }}
    ld.shared.u32 %r2, [%other]; {OWN_WORD} st.global.u32 [%rd1], %r2;"""


@pytest.mark.parametrize(
    ("pointer", "verdict"),
    [
        ("mov.u64 %rd1, meets;", "clean"),
        ("ld.global.u64 %rd1, [table];", "clean"),
        ("ld.global.u64 %rd1, [table+8];", "hazard"),
    ],
)
def test_an_indirect_call_runs_the_function_that_its_pointer_names(pointer, verdict):
    functions = ".func meets() { bar.sync 0; ret; } .func passes() { ret; }"
    table = ".global .align 8 .u64 table[2] = {meets, passes};"
    assert check(indirect(pointer), prelude=functions + table).verdict == verdict
