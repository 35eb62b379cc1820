import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import onnxdiff

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        if RANKS > 1:
            dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(8, 32).chunk(RANKS, 1)[RANK] / 3)
        self.down = nn.Parameter(torch.randn(32, 4).chunk(RANKS, 0)[RANK] / 6)
        self.bias = nn.Parameter(torch.randn(4))

    def forward(self, x):
        hidden = torch.tanh(x @ self.up)
        return Reduce.apply(hidden @ self.down + self.bias)


if RANKS > 1:
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = Network()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with onnxdiff.record(model, sys.argv[1], steps=1):
    for x, y in zip(torch.randn(2, 16, 8), torch.randn(2, 16, 4), strict=True):
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
if RANKS > 1:
    dist.destroy_process_group()
