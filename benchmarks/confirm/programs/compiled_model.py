"""A small model under `torch.compile`, forward and backward, for `unrace run`."""

import torch
from torch import nn

model = nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 512), nn.GELU(), nn.Softmax(-1)).bfloat16().cuda()
torch.compile(model)(torch.randn(256, 512).bfloat16().cuda()).square().sum().backward()
torch.cuda.synchronize()
