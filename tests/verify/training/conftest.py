"""Small pairs of one shape, so that the tests share their exports."""

import numpy as np
import paddle
import pytest
import torch

import onnxdiff

X = np.random.default_rng(0).standard_normal((6, 4, 4), dtype=np.float32)


class PaddleNet(paddle.nn.Layer):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = paddle.nn.Linear(4, 4), middle, paddle.nn.Linear(4, 4)

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


class TorchNet(torch.nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = torch.nn.Linear(4, 4), middle, torch.nn.Linear(4, 4)

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


@pytest.fixture
def pair():
    def make(a=paddle.tanh, b=torch.tanh):
        torch.manual_seed(0)
        return PaddleNet(a), TorchNet(b)

    return make


@pytest.fixture
def compare():
    return lambda a, b, **options: onnxdiff.compare(a, b, X, sync_weights=True, **options)


@pytest.fixture
def only():
    def finding(report, cause, phase):
        assert [(each.cause, each.phase) for each in report.findings] == [(cause, phase)], report
        return report.findings[0]

    return finding
