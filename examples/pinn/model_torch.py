"""A physics-informed network for the heat equation u_t = 0.1 u_xx. Each input row is a point (x, t)."""

import torch
from torch import nn

DIFFUSIVITY = 0.1


class HeatNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, points):
        points.requires_grad_(True)
        u = self.layers(points)
        (slopes,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        (curvatures,) = torch.autograd.grad(slopes[:, 0].sum(), points, create_graph=True)
        return u, slopes[:, 1] - DIFFUSIVITY * curvatures[:, 0]


def loss(output, label):
    u, residual = output
    return ((u - label) ** 2).mean() + (residual**2).mean()


def optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=1e-3)


def build():
    torch.manual_seed(0)
    return HeatNet()
