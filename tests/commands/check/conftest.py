"""Small Paddle models of one shape, so that the tests share their exports."""

import json
from importlib.resources import files

import jsonschema
import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import onnxdiff
from onnxdiff.core.registry import load_converter

X = np.random.default_rng(0).standard_normal((6, 4, 4), dtype=np.float32)
SCHEMA = jsonschema.Draft202012Validator(json.loads(files("onnxdiff.report").joinpath("schema.json").read_text()))


class Net(paddle.nn.Layer):
    def __init__(self, middle):
        super().__init__()
        paddle.seed(0)
        self.first, self.middle, self.last = paddle.nn.Linear(4, 4), middle, paddle.nn.Linear(4, 4)

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


@pytest.fixture(scope="session")
def net():
    return Net


@pytest.fixture(scope="session")
def exported():
    """Each run that exports anything starts paddle2onnx. After this one, most tests find their calls in the cache."""

    def all_calls(x):
        scaled = F.gelu(x * 0, approximate=True) + F.log_softmax(x * 100)
        return scaled + F.relu(x) + F.relu6(x) + paddle.tanh(x) + F.group_norm(x, 2) + F.dropout(x)

    onnxdiff.check(Net(all_calls), X)


@pytest.fixture(scope="module")
def check(exported):
    """Patching Paddle takes longer than a check of these models, so it is held for the module."""

    def checked(model, x=X, **options):
        report = onnxdiff.check(model, x, **options)
        SCHEMA.validate(json.loads(report.to_json()))
        return report

    with load_converter("paddle").prepare():
        yield checked
