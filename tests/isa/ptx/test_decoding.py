import runpy

import pytest

from tests.checker.support import check
from unrace.checker.rules.table import EFFECTS
from unrace.ir import ops


def test_the_page_of_instructions_is_current(root):
    generated = runpy.run_path(str(root / "docs" / "generate_instructions.py"))["page"]()
    page = (root / "docs" / "instructions.md").read_text(encoding="utf-8")
    assert page == generated, "run docs/generate_instructions.py"


def test_every_kind_of_operation_has_a_rule_or_is_listed_as_having_no_effect():
    kinds = {kind for kind in vars(ops).values() if isinstance(kind, type) and issubclass(kind, ops.Op)}
    assert kinds - {ops.Op, ops.MemoryOp, ops.MbarrierOp} <= EFFECTS.keys()


@pytest.mark.parametrize(
    "instruction",
    [
        "ld.shared.novel.u32 %r1, [%own];",
        "bar.sync.novel 0;",
        "mbarrier.arrive.novel.shared.b64 _, [bars];",
        "cp.async.bulk.wait_group.novel 0;",
        "fence.novel.gpu;",
        "tex.2d.novel.v4.f32.f32 {%f1, %f2, %f3, %f4}, [%data, {%f5, %f6}];",
        "sust.b.1d.novel.b32.trap [%out, {%t}], %t;",
        "multimem.st.novel.b32 [%out], %t;",
        "prefetch.global.novel [%data];",
    ],
)
def test_an_unknown_modifier_is_incomplete(instruction):
    result = check(instruction)
    assert result.verdict == "incomplete"
    assert "modifier .novel" in result.gaps[0].reason


@pytest.mark.parametrize(
    "instruction",
    [
        "tex.2d.v4.f32.f32 {%f1, %f2, %f3, %f4}|%p1, [%data, {%f5, %f6}];",
        "ld.global.u32 %r1, [%data].unified;",
        "stacksave.u64 %rd1; alloca.u64 %rd2, 16, 8; stackrestore.u64 %rd1;",
        "createpolicy.fractional.L2::evict_last.b64 %rd1, 1.0;",
        "applypriority.global.L2::evict_normal [%data], 128;",
        "suld.b.1d.b32.trap {%r1}, [%data, {0}]; suq.width.b32 %r2, [%data];",
    ],
)
def test_what_cannot_matter_is_clean(instruction):
    assert check(instruction).verdict == "clean"
