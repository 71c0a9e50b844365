"""A training loop that uses streams as torch's manual says to, so that any finding is a false one.

With `nccl`, which needs a card, gradients also pass through a process group of one.
"""

import sys
import tempfile

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
main, loading, saving = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
model = nn.Sequential(
    nn.Embedding(50, 32), nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 50)
).cuda()
optimizer, trained = torch.optim.AdamW(model.parameters(), foreach=True), model
if "nccl" in sys.argv:
    distributed.init_process_group("nccl", f"file://{tempfile.mkdtemp()}/group", world_size=1, rank=0)
    trained = nn.parallel.DistributedDataParallel(model, device_ids=[0])

copies = [torch.empty(each.shape, pin_memory=True) for each in model.parameters()]
for (words,) in DataLoader(TensorDataset(torch.arange(48) % 50), batch_size=16, pin_memory=True):
    with torch.cuda.stream(loading):
        batch = words.to("cuda", non_blocking=True)
    main.wait_stream(loading)
    batch.record_stream(main)
    loss = nn.functional.cross_entropy(trained(batch), batch)
    loss.backward()
    if "nccl" in sys.argv:
        distributed.all_reduce(total := loss.detach() * 1, async_op=True).wait()
        total.add_(1)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    main.wait_stream(saving)
    optimizer.step()
    optimizer.zero_grad()
    saving.wait_stream(main)
    with torch.cuda.stream(saving), torch.no_grad():
        for copy, parameter in zip(copies, model.parameters(), strict=True):
            copy.copy_(parameter, non_blocking=True)
saving.synchronize()
print(
    "saved", all(torch.equal(copy, each.cpu()) for copy, each in zip(copies, model.parameters(), strict=True))
)

layer, given = nn.Linear(16, 4).cuda(), torch.ones(8, 16, device="cuda")
descent, warming, graph = (
    torch.optim.SGD(layer.parameters(), 0.01),
    torch.cuda.Stream(),
    torch.cuda.CUDAGraph(),
)


def step() -> torch.Tensor:
    descent.zero_grad()
    (error := layer(given).square().mean()).backward()
    descent.step()
    return error.detach()


warming.wait_stream(main)
with torch.cuda.stream(warming):
    step(), step()
main.wait_stream(warming)
with torch.cuda.graph(graph):
    error = step()
errors = []
for _ in range(3):
    given.fill_(1)
    graph.replay()
    errors.append(error.item())
print("learns", errors[0] > errors[1] > errors[2])
