"""A value that threads or CTAs have in common is held once. That must never change a result."""

from itertools import product

import numpy as np
import pytest

from benchmarks.execution.probes import arithmetic, comparing
from tests.executor.running import run_snippet
from unrace.ir.arithmetic import lane_function
from unrace.ir.arithmetic.lanes import U64, read_as

TILE = ".shared .align 128 .b8 tile[2048]; .local .align 16 .b8 own[128];"
SETUP = """mad.lo.u32 slot, tid, 32, tile; st.shared.v4.u32 [slot], {x, tid, cta, index};
    st.shared.v4.u32 [slot+16], {index, x, 5, tid}; st.local.v4.u32 [own], {x, tid, cta, index}; bar.sync 0;
    and.b32 a, {A}, 3; and.b32 b, {B}, 3; setp.ne.u32 p, b, 1; mad.lo.u32 near, a, 16, tile;
    mad.wide.u32 far, a, 16, start; add.u64 far, far, 512;
    mov.u32 c, 0; mov.u32 d, 0; mov.u32 e, 0; mov.u32 f, 0;"""
FINISH = "mad.lo.u32 x, c, 7, d; mad.lo.u32 x, x, 7, e; mad.lo.u32 x, x, 7, f;"
READ_BACK = "bar.sync 0; ld.shared.v4.u32 {c, d, e, f}, [slot];"
MMA = "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"


@pytest.mark.parametrize(
    "body",
    [
        "@p ld.global.v4.u32 {c, d, e, f}, [far];",
        "@p ld.shared.v2.s16 {c, d}, [near];",
        "cvta.shared.u64 g, near; selp.b64 g, g, far, p; ld.v4.u32 {c, d, e, f}, [g];",
        "@p st.local.v2.u32 [own+8], {a, b}; ld.local.v4.u32 {c, d, e, f}, [own];",
        "bar.sync 0; @p st.shared.v4.u32 [near], {a, b, 1, a};" + READ_BACK,
        "bar.sync 0; @p atom.shared.max.u32 g, [near], a; @p red.shared.add.u32 [near+4], b;" + READ_BACK,
        "bar.sync 0; mul.lo.u32 g, b, 5; cp.async.cg.shared.global [near], [far], 16, g;" + READ_BACK,
        "bar.sync 0; cp.async.ca.shared.global [slot], [far], 8, p;" + READ_BACK,
        "ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {c, d}, [near];"
        "movmatrix.sync.aligned.m8n8.trans.b16 e, b;",
        "bar.sync 0; stmatrix.sync.aligned.m8n8.x1.shared.b16 [near], {b};" + READ_BACK,
        "shfl.sync.idx.b32 c, a, b, 31, -1; redux.sync.add.u32 d, a, -1; vote.sync.ballot.b32 e, p, -1;",
        "match.any.sync.b32 c, a, -1; @p activemask.b32 d; bar.red.popc.u32 e, 0, p;",
        MMA + " {c, d, e, f}, {a, b, a, 3}, {b, a}, {a, 0, b, 0};",
    ],
)
def test_an_instruction_gives_the_same_however_its_operands_are_held(body):
    def result(a, b, spread):
        text = SETUP.replace("{A}", a).replace("{B}", b)
        zero = "shr.u32 z, x, 31; add.u32 a, a, z; add.u32 b, b, z;" * spread
        text = text.replace("setp.ne.u32 p", zero + "setp.ne.u32 p")
        data = np.arange(160, dtype=np.uint32) * 77777
        return run_snippet(text + body + FINISH, data, ctas=2, threads=64, declarations=TILE).tolist()

    for a, b in product(("2", "tid", "cta"), repeat=2):
        assert result(a, b, spread=False) == result(a, b, spread=True), (a, b)


@np.errstate(all="ignore")
def test_a_lane_function_gives_the_same_for_a_scalar_as_for_an_array():
    for name in (name for name in comparing.load(comparing.SAMPLE) if "/" in name):
        takes, compute, _ = lane_function(arithmetic.operation_named(name))
        columns = np.frombuffer(arithmetic.probe(name).data, U64).reshape(-1, 1, arithmetic.CASES)[..., ::200]
        operands = [read_as(column, dtype) for column, dtype in zip(columns, takes, strict=False)]
        if name.startswith("lop3"):
            operands[3] = np.uint32(0x96)

        def bits(*values, compute=compute):
            results = compute(*values)
            return [read_as(each, U64) for each in (results if isinstance(results, tuple) else [results])]

        together = bits(*operands)
        for at in range(columns.shape[2]):
            alone = bits(*(each[0, at] if each.ndim else each for each in operands))
            assert [int(each) for each in alone] == [each[0, at] for each in together], name
