"""N launches on two streams, with no wait by the host. With `distinct`, no two are alike."""

import sys

import torch
import triton
import triton.language as tl

launches, is_distinct = int(sys.argv[1]), "distinct" in sys.argv


@triton.jit(do_not_specialize=["step"])
def advance(source, target, step):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(target + at, tl.load(source + at) + (step >= 0))


streams, state = (torch.cuda.current_stream(), torch.cuda.Stream()), torch.zeros(1024, device="cuda")
for step in range(launches):
    now, before = streams[step % 2], streams[1 - step % 2]
    now.wait_stream(before)
    with torch.cuda.stream(now):
        advance[4,](state, fresh := torch.empty_like(state), step * is_distinct)
    state.record_stream(now)
    state = fresh
torch.cuda.synchronize()
assert state[0].item() == launches
