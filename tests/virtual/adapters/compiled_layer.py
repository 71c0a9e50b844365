"""One function that compiles, forward and backward, and one with a graph break."""

import torch


@torch.compile
def normalise(x):
    return (x * torch.arange(1024, device="cuda")).softmax(-1) if x.is_cuda else x


@torch.compile
def broken_up(x):
    print("between two graphs")
    return x + 1


x = torch.empty(512, 1024, device="cuda", requires_grad=True)
y = normalise(x)
y.backward(torch.ones_like(y))
assert x.grad.is_cuda and broken_up(x).shape == x.shape
