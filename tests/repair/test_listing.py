import pytest
from hypothesis import given
from hypothesis import strategies as st

from unrace.ir.operands import Address
from unrace.repair import edits
from unrace.repair.dependence import waiting_loops
from unrace.repair.listing import Listing


def kernel(body):
    return Listing(
        ".version 8.0\n.target sm_90\n.address_size 64\n.shared .b8 tile[64];\n"
        ".visible .entry k(.param .u32 n) {\n.reg .b32 %r<9>; .reg .pred %p<3>;\n" + body + "\nret;\n}\n"
    )


COUNTED = (
    "ld.param.u32 %r2, [n]; top: ld.shared.u32 %r3, [tile]; add.u32 %r1, %r1, 1; setp.lt.u32 %p1, %r1, %r2;"
)


@pytest.mark.parametrize(
    ("body", "waits"),
    [
        (COUNTED + "@%p1 bra top;", False),
        ("top: mbarrier.try_wait.parity.shared.b64 %p1, [tile], 0; @!%p1 bra top;", True),
        ("top: ld.shared.u32 %r1, [tile]; bar.sync 0; setp.eq.u32 %p1, %r1, 0; @%p1 bra top;", True),
        ("top: atom.shared.cas.b32 %r1, [tile], 0, 1; setp.eq.u32 %p1, %r1, 0; @%p1 ret; bra top;", True),
        ("top: mov.u32 %r1, %clock; setp.lt.u32 %p1, %r1, 9; @!%p1 bra out; bra top; out:", True),
        ("top: bar.red.or.pred %p1, 0, %p2; @%p1 bra top;", True),
    ],
)
def test_a_loop_waits_if_its_end_depends_on_what_it_observes(body, waits):
    assert bool(waiting_loops(kernel(body))) == waits


def test_between_follows_the_loop_from_a_late_access_to_an_early_one():
    listing = kernel(COUNTED + "@%p1 bra top;")
    assert listing.between(3, 1) == [4]
    assert listing.between(1, 0) == []


def test_an_address_is_fixed_only_if_nothing_else_sets_its_register():
    listing = kernel("mov.u32 %r1, tile; add.s32 %r2, %r1, 8; mov.u32 %r3, tile; add.s32 %r3, %r3, 8;")
    assert listing.fixed_address(0, Address("%r2", 16)) == Address("tile", 24)
    assert listing.fixed_address(0, Address("%r3")) is None


@given(st.dictionaries(st.integers(0, 3), st.sampled_from([edits.before, edits.after, edits.replacing])))
def test_edits_that_keep_lines_leave_every_instruction_on_its_line(chosen):
    listing = kernel("mov.u32 %r1,\n 1;\nmov.u32 %r2, 2; // a comment\n{ mov.u32 %r3, 3; }\nmov.u32 %r4, 4;")
    made = [make(listing[index], "bar.sync 0;", "bar.sync 1;") for index, make in chosen.items()]
    edited = Listing(edits.apply(listing.text, made, keep_lines=True))
    kept = [
        each.ptx_line for index, each in enumerate(listing.body) if chosen.get(index) is not edits.replacing
    ]
    assert [each.ptx_line for each in edited.body if not each.opcode.startswith("bar")] == kept
    assert len(edited.body) == len(kept) + 2 * len(chosen)
