"""Races between launches, on a card or without one. With the argument `fixed`, each has its missing step.

The two lines that a finding must name are marked with the twin's name, at their end or just above.
"""

import sys

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

FIXED = "fixed" in sys.argv
main, side = torch.cuda.current_stream(), torch.cuda.Stream()


@triton.jit
def fill(target, start, TRIGGER: tl.constexpr = False):
    if TRIGGER:
        gdc_launch_dependents()
    where = target + start + tl.arange(0, 128)
    # @ launches overlapping_halves early_residual chain graph stale_event captured_dependent
    tl.store(where, 1.0)


@triton.jit
def copy(source, target):
    # @ launches operator reuse graph handed_to_a_side_stream stale_event replayed never_waits resized
    values = tl.load(source + tl.arange(0, 128))
    tl.store(target + tl.arange(0, 128), values)


@triton.jit
def add_residual(x, residual, out):
    early = tl.load(residual + tl.arange(0, 128))  # @ early_residual chain captured_dependent
    gdc_wait()
    tl.store(out + tl.arange(0, 128), tl.load(x + tl.arange(0, 128)) + early)


@triton.jit
def middle(target, EARLY: tl.constexpr):
    if EARLY:
        gdc_launch_dependents()
    gdc_wait()
    gdc_launch_dependents()
    tl.store(target + tl.arange(0, 128), 2.0)


@triton.jit
def count(total):
    tl.atomic_add(total, 1, sem="relaxed")


def tensors(number, size=256):
    made = [torch.zeros(size, device="cuda") for _ in range(number)]
    torch.cuda.synchronize()
    return made


def launches():
    x, y = tensors(2)
    fill[1,](x, 0)
    if FIXED:
        side.wait_stream(main)
    with torch.cuda.stream(side):
        copy[1,](x, y)
    return x, y


def overlapping_halves():
    (x,) = tensors(1)
    fill[1,](x, 0)
    with torch.cuda.stream(side):
        fill[1,](x, 128 if FIXED else 127)
    return x


def operator():
    x, y = tensors(2)
    done = torch.cuda.Event()
    with torch.cuda.stream(side):
        copy[1,](x, y)
        done.record()
    if FIXED:
        done.wait()
    x[64:].add_(1)  # @ operator
    return x, y


def columns():
    x = tensors(1)[0].view(16, 16)
    x[:, :8].add_(1)  # @ columns
    with torch.cuda.stream(side):
        x[:, 8 if FIXED else 7 :].mul_(2)  # @ columns
    return x


def host_read():
    (x,) = tensors(1)
    on_host = x.to("cpu", non_blocking=True)  # @ host_read
    if FIXED:
        main.synchronize()
    return on_host + 1  # @ host_read


def reuse():
    (y,), (x,) = tensors(1), tensors(1, 77_000)
    with torch.cuda.stream(side):
        copy[1,](x, y)
    if FIXED:
        x.record_stream(side)
    del x
    return y, torch.empty(77_000, device="cuda").fill_(3)  # @ reuse


def early_residual():
    x, residual, out = tensors(3)
    fill[1,](x if FIXED else residual, 0)
    add_residual[1,](x, residual, out, launch_pdl=True)


def chain():
    x, residual, out = tensors(3)
    fill[1,](residual, 0, TRIGGER=True)
    middle[1,](x, not FIXED, launch_pdl=True)
    add_residual[1,](x, residual, out, launch_pdl=True)


def graph():
    (x, y), captured = tensors(2), torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        origin = torch.cuda.current_stream()
        side.wait_stream(origin)
        fill[1,](x, 0)
        if FIXED:
            side.wait_stream(origin)
        with torch.cuda.stream(side):
            copy[1,](x, y)
        origin.wait_stream(side)
    captured.replay()
    return x, y, y + 1


def handed_to_a_side_stream():
    """A new tensor's memory may still be in use on the stream that allocated it."""
    (y,), (old,) = tensors(1), tensors(1, 55_000)
    copy[1,](old, y)
    del old
    new = torch.empty(55_000, device="cuda")
    if FIXED:
        side.wait_stream(main)
    with torch.cuda.stream(side):
        new.fill_(3)  # @ handed_to_a_side_stream
    return y, new


def pinned_source():
    (x,), staging = tensors(1), torch.zeros(256).pin_memory()
    x.copy_(staging, non_blocking=True)  # @ pinned_source
    if FIXED:
        main.record_event().synchronize()
    staging.fill_(2)  # @ pinned_source
    return x, staging


def numpy_source():
    (x,), staging = tensors(1), torch.zeros(256).pin_memory()
    view = staging.numpy()
    x.copy_(staging, non_blocking=True)  # @ numpy_source
    if FIXED:
        main.synchronize()
    view[7] = 2
    main.synchronize()  # @ numpy_source


def statistics():
    (x,), norm, generic = tensors(1), torch.nn.BatchNorm1d(4).cuda(), torch.Stream(device="cuda")
    torch.cuda.synchronize()
    with generic:
        normalised = norm(x.view(64, 4))  # @ statistics
    if FIXED:
        generic.synchronize()
    return x, normalised, norm, norm.running_mean + 1  # @ statistics


def resized():
    (y,), (x,) = tensors(1), tensors(1, 99_000)
    with torch.cuda.stream(side):
        copy[1,](x, y)
    if FIXED:
        main.wait_stream(side)
    x.untyped_storage().resize_(0)
    return y, torch.empty(99_000, device="cuda").fill_(3)  # @ resized


def gathered():
    (table,), rows = tensors(1), torch.tensor([3, 5]).cuda()
    with torch.cuda.stream(side):
        table.mul_(2)  # @ gathered
    if FIXED:
        main.wait_stream(side)
    return table, table[rows]  # @ gathered


def backward():
    (weight,), (x,) = tensors(1), tensors(1)
    loss = (weight.requires_grad_() * x).sum()
    torch.cuda.synchronize()
    loss.backward()  # @ backward
    if FIXED:
        side.wait_stream(main)
    with torch.cuda.stream(side):
        return weight, x, weight.grad + 1  # @ backward


def stale_event():
    x, y = tensors(2)
    done = main.record_event()
    fill[1,](x, 0)
    if FIXED:
        done.record()
    with torch.cuda.stream(side):
        done.wait()
        copy[1,](x, y)
    return x, y


def replayed():
    (x, y), captured = tensors(2), torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        copy[1,](x, y)
    with torch.cuda.stream(side):
        x.add_(1)  # @ replayed
    if FIXED:
        main.wait_stream(side)
    captured.replay()
    return x, y


def captured_dependent():
    (x, residual, out), captured = tensors(3), torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        fill[1,](x if FIXED else residual, 0)
        add_residual[1,](x, residual, out, launch_pdl=True)
    captured.replay()
    return x, residual, out


def never_waits():
    x, y = tensors(2)
    x.add_(1)  # @ never_waits
    copy[1,](x, y, launch_pdl=not FIXED)


def prefetching():
    """A data loader's double buffer, and a forward pass on a side stream, as torch's manual has them."""
    weight, total = torch.ones(256, device="cuda", requires_grad=True), 0
    side.wait_stream(main)
    for step in range(4):
        with torch.cuda.stream(side):
            batch = torch.full((256,), float(step)).pin_memory().cuda(non_blocking=True) * 2
        main.wait_stream(side)
        batch.record_stream(main)
        total = total + (batch * weight).sum()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        extra = (weight * 3).sum()
    main.wait_stream(side)
    (total + extra).backward()
    assert weight.grad[0].item() == 15


def harmless():
    """Shared reads, atomics, empty tensors, and order that goes through the host."""
    (x, y, z), total, empty = tensors(3), torch.zeros(1, device="cuda").int(), torch.zeros(0, device="cuda")
    assert total.item() == 0
    for stream, target in ((main, y), (side, z)):
        with torch.cuda.stream(stream):
            copy[1,](x, target)
            count[1,](total)
            empty.add_(1)
    while not side.query():
        pass
    assert total.item() == 2
    return x.add_(z), y


for twin in (
    launches,
    overlapping_halves,
    operator,
    columns,
    host_read,
    reuse,
    early_residual,
    chain,
    graph,
    handed_to_a_side_stream,
    pinned_source,
    numpy_source,
    statistics,
    resized,
    gathered,
    backward,
    stale_event,
    replayed,
    captured_dependent,
    never_waits,
    prefetching,
    harmless,
):
    kept = twin()
    torch.cuda.synchronize()
