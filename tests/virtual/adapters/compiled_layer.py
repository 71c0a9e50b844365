"""One function that compiles, forward and backward, one with a graph break, and one that opts out."""

import torch


@torch.compile
def normalise(x):
    return (x * torch.arange(1024, device="cuda")).softmax(-1) if x.is_cuda else x


@torch.compile
def broken_up(x):
    print("between two graphs")
    return x + 1


@torch.compile
def left_alone(x):
    return torch.compiler.disable(torch.relu)(x.T)


@torch.compile
class Negate(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return -x


x = (torch.rand(32, 1024, device="cuda") / 512).requires_grad_()
y, expected = normalise(x), (x * torch.arange(1024, device="cuda")).softmax(-1)
gradients = [torch.autograd.grad(each, x, torch.ones_like(y).triu()) for each in (y, expected)]
torch.testing.assert_close((y, gradients[0]), (expected, gradients[1]), atol=1e-4, rtol=1e-3)
shorter = x.detach()[:5]  # A second shape is compiled with symbolic sizes.
torch.testing.assert_close(normalise(shorter), expected[:5], atol=1e-4, rtol=1e-3)
assert torch.equal(Negate.apply(x), -x)
assert normalise(on_host := torch.ones(2, 1024)) is on_host
assert broken_up(x).shape == left_alone(x).T.shape == x.shape
with torch.autocast("cuda", torch.bfloat16):
    assert torch.compile(lambda x: (x @ x.T).relu())(x).dtype == torch.bfloat16
