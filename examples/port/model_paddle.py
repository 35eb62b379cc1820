"""A port of model_torch.py to Paddle, with three faults of the kind that ports have."""

import paddle.nn.functional as F
from paddle import nn


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2D(3, 16, 3, padding=1)
        self.norm = nn.BatchNorm2D(16)
        self.pool = nn.AvgPool2D(3, stride=2, padding=1)
        self.body = nn.Conv2D(16, 32, 3, padding=1)
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        x = F.relu(self.norm(self.stem(x)))
        x = self.pool(x)
        x = F.leaky_relu(self.body(x))
        return self.head(x.mean([2, 3]))
