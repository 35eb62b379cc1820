"""The same network in Paddle's own idiom."""

import paddle
from paddle import nn

DIFFUSIVITY = 0.1


class HeatNet(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, points):
        points.stop_gradient = False
        u = self.layers(points)
        (slopes,) = paddle.grad(u, points, create_graph=True)
        (curvatures,) = paddle.grad(slopes[:, 0], points, create_graph=True)
        return u, slopes[:, 1] - DIFFUSIVITY * curvatures[:, 0]


def loss(output, label):
    u, residual = output
    return ((u - label) ** 2).mean() + (residual**2).mean()


def optimizer(model):
    return paddle.optimizer.Adam(learning_rate=1e-3, parameters=model.parameters())


def build():
    return HeatNet()
