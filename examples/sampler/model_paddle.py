import numpy as np
import paddle
from paddle import nn


class Denoiser(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x, sigma):
        return self.last(nn.functional.silu(self.first(x / (sigma**2 + 1) ** 0.5)))


def call_model(model, noise):
    """Three Euler steps."""
    sigmas = paddle.to_tensor(np.append(np.geomspace(9, 0.5, 3), 0.03).astype("float32"))
    x = noise * sigmas[0]
    for step in range(3):
        x = x + model(x, sigmas[step]) * (sigmas[step + 1] - sigmas[step])
    return x
