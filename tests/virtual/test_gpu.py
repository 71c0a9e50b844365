import numpy as np
import pytest

from tests.virtual.support import virtual_gpu
from unrace import Buffer, Launch, executor
from unrace.virtual import repeats
from unrace.virtual.gpu import Start
from unrace.virtual.memory import Block

INCREMENT = """.version 8.0
.target sm_90
.address_size 64
.visible .entry increment(.param .u64 source, .param .u64 target) {
  .reg .b64 %a<2>; .reg .b32 %v;
  ld.param.u64 %a0, [source]; ld.param.u64 %a1, [target];
  ld.global.u32 %v, [%a0]; add.u32 %v, %v, 1; st.global.u32 [%a1], %v; ret;
}"""


def increment(gpu, source, target):
    names = ("source", "source" if source is target else "target")
    launch = Launch(
        INCREMENT, "increment", "sm_90", block=(1, 1, 1), args=dict(enumerate(map(Buffer, names)))
    )
    gpu.run(Start(launch, dict(zip(names, (source, target), strict=True)), names[1:]), gpu.queues.stream())
    return target.contents().view(np.uint32)[0]


def test_only_a_repeat_that_would_change_nothing_is_spared(monkeypatch):
    calls, execute = [], executor.execute
    monkeypatch.setattr(repeats, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(executor, "execute", lambda *args, **options: calls.append(execute(*args, **options)))
    gpu, source, target = virtual_gpu(), Block(4), Block(4)

    assert [increment(gpu, source, target) for _ in range(9)] == [1] * 9 and len(calls) == 2
    assert [increment(gpu, source, source) for _ in range(5)] == [1, 2, 3, 4, 5]
    assert increment(gpu, source, target) == 6


@pytest.mark.parametrize(
    ("options", "why"), [({"arch": "gfx950"}, "AMD"), ({"limit_seconds": 0}, "raises the limit")]
)
def test_what_is_not_executed_leaves_its_outputs_and_what_follows_from_them_uncomputed(options, why):
    gpu, (source, target, later) = virtual_gpu(**options), (Block(4) for _ in range(3))
    increment(gpu, source, target)
    increment(virtual_gpu(), target, later)

    assert source.uncomputed is None and why in target.uncomputed and why in later.uncomputed
