"""Indices that reach their use by way of cp.async, as in Triton's pipelined loops."""

import numpy as np
import pytest

from tests.checker.support import check
from unrace import Buffer

SCATTER = """mad.lo.u32 %r1, %cta, 64, %t; mad.wide.u32 %rd1, %r1, 4, %data; setp.lt.u32 %p1, %r1, {copied};
    selp.b32 %r2, 4, 0, %p1; cp.async.ca.shared.global [%own], [%rd1], 4, %r2; cp.async.wait_all; bar.sync 0;
    ld.shared.u32 %r3, [%other]; mad.wide.u32 %rd2, %r3, 4, %out; st.global.u32 [%rd2], %r1;"""


@pytest.mark.parametrize(
    ("indices", "verdict"),
    [
        ([*range(127, -1, -1)], "clean"),
        ([*range(1, 128)], "clean"),  # the one that is not copied reads as 0
        ([*range(127)], "hazard"),
        ([*range(127), 5], "hazard"),
        ([*range(127), 128], "hazard"),
        (None, "incomplete"),
    ],
)
def test_a_scatter_is_decided_by_the_indices_that_were_copied(indices, verdict):
    table = Buffer("indices", data=indices and np.array(indices, np.int32).tobytes())
    body = SCATTER.format(copied=len(indices or range(128)))
    assert check(body, ctas=2, args={0: table, 1: Buffer("out", size_bytes=512)}).verdict == verdict
