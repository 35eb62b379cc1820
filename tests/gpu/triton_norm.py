"""A Triton kernel that is launched outside any autograd function."""

import torch
import triton
import triton.language as tl


@triton.jit
def _norm(source, target, epsilon, WIDTH: tl.constexpr):
    places = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    row = tl.load(source + places)
    tl.store(target + places, row / tl.sqrt(tl.sum(row * row) / WIDTH + epsilon))


def norm(x, epsilon):
    out = torch.empty_like(x)
    _norm[(len(x),)](x, out, epsilon, x.shape[1])
    return out
