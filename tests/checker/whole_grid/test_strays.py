"""Accesses that land in no buffer at all, or in the wrong kind of memory."""

import pytest

from tests.checker.support import check
from unrace import Buffer

LOAD, STORE = "ld.global.u32 %r1, [%rd1];", "st.global.u32 [%rd1], 1;"
TABLE = ".const .align 4 .b8 taps[36];"
COPY = "cp.async.cg.shared.global [tile], [{}], 16, %r2; cp.async.wait_all;".format


def said(body, **options):
    result = check(body, threads=1, **options)
    assert not result.gaps
    return " ".join(each.message for each in result.errors)


@pytest.mark.parametrize("access", [LOAD, STORE])
@pytest.mark.parametrize(("pointer", "words"), [(0, "null pointer"), (0x7F0000000000, ""), (Buffer(), "")])
def test_only_a_null_pointer_is_known_to_lead_nowhere(access, pointer, words):
    found = said(f"add.u64 %rd1, %out, 4000000; {access}", args={1: pointer})
    assert words in found if words else not found


def test_a_null_pointer_that_is_tested_first_is_no_fault():
    assert not said(f"mov.u64 %rd1, %out; setp.ne.u64 %p1, %rd1, 0; @%p1 {LOAD}", args={1: 0})


def test_a_null_pointer_in_a_table_is_found():
    assert "null pointer" in said(f"ld.global.u64 %rd1, [%data]; {STORE}", args={0: Buffer(data=bytes(8))})


def test_an_access_can_miss_every_buffer():
    assert "far outside" in said(f"add.u64 %rd1, %out, {1 << 50}; {STORE}")


@pytest.mark.parametrize(("ctas", "words"), [(9, ""), (10, "byte 36 of taps")])
def test_constant_memory_has_bounds(ctas, words):
    body = "mov.u64 %rd1, taps; mad.wide.u32 %rd1, %cta, 4, %rd1; ld.const.u32 %r1, [%rd1];"
    found = said(body, prelude=TABLE, ctas=ctas)
    assert words in found if words else not found


@pytest.mark.parametrize("access", [LOAD, STORE, "mov.u32 %r2, 16; " + COPY("%rd1")])
def test_a_global_access_cannot_reach_shared_memory(access):
    assert "on-chip" in said(f"mov.u64 %rd2, tile; cvta.shared.u64 %rd1, %rd2; {access}")


def test_an_atomic_cannot_reach_the_stack():
    body = """.local .b32 own; st.local.u32 [own], 0; mov.u64 %rd2, own; cvta.local.u64 %rd1, %rd2;
    atom.add.u32 %r1, [%rd1], 1;"""
    assert "stack" in said(body)


@pytest.mark.parametrize(("length", "words"), [(16, ""), (17, "told to read more")])
def test_a_copy_reads_no_more_than_it_writes(length, words):
    found = said(f"ld.param.u32 %r2, [n]; {COPY('%data')}", args={2: length})
    assert words in found if words else not found
