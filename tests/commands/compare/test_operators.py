"""Many operators at once: each pair is one branch of a model, so that one export serves them all."""

import numpy as np
import paddle
import paddle.nn.functional as P
import pytest
import torch
import torch.nn.functional as T
from expectations import IMAGE
from kits import PADDLE, TORCH, weight

import onnxdiff

W = weight("transposed", 8, 4, 3, 3)

# fmt: off
SAME = {
    "softplus": (P.softplus, T.softplus),
    "log sigmoid": (P.log_sigmoid, T.logsigmoid),
    "selu": (P.selu, T.selu),
    "celu": (lambda x: P.celu(x, 2.0), lambda x: T.celu(x, 2.0)),
    "hardtanh": (lambda x: P.hardtanh(x, -2, 3), lambda x: T.hardtanh(x, -2, 3)),
    "softshrink": (P.softshrink, T.softshrink),
    "tanhshrink": (P.tanhshrink, T.tanhshrink),
    "glu": (lambda x: P.glu(x, 1), lambda x: T.glu(x, 1)),
    "normalize": (P.normalize, T.normalize),
    "softmax": (lambda x: P.softmax(x, 1), lambda x: T.softmax(x, 1)),
    "logsumexp": (lambda x: paddle.logsumexp(x, 1), lambda x: torch.logsumexp(x, 1)),
    "cumsum": (lambda x: paddle.cumsum(x, -1), lambda x: torch.cumsum(x, -1)),
    "std": (lambda x: x.std(1), lambda x: x.std(1)),
    "norm": (paddle.linalg.norm, torch.linalg.norm),
    "prod": (lambda x: x.prod(2), lambda x: x.prod(2)),
    "tan": (paddle.tan, torch.tan),
    "expm1": (lambda x: paddle.expm1(x / 9), lambda x: torch.expm1(x / 9)),
    "log1p": (lambda x: paddle.log1p(x.abs()), lambda x: torch.log1p(x.abs())),
    "power": (lambda x: x.abs() ** 1.5, lambda x: x.abs() ** 1.5),
    "remainder": (lambda x: x % 0.7, lambda x: x % 0.7),
    "argmax": (lambda x: x.argmax(1), lambda x: x.argmax(1)),
    "topk": (lambda x: paddle.topk(x, 3)[0], lambda x: torch.topk(x, 3)[0]),
    "sort": (lambda x: paddle.sort(x, 1), lambda x: torch.sort(x, 1)[0]),
    "where": (lambda x: paddle.where(x > 0, x, x * x), lambda x: torch.where(x > 0, x, x * x)),
    "masked select": (lambda x: paddle.masked_select(x, x > 0), lambda x: x[x > 0]),
    "roll": (lambda x: paddle.roll(x, 2, 3), lambda x: torch.roll(x, 2, 3)),
    "einsum": (lambda x: paddle.einsum("ncij,ndij->ncd", x, x), lambda x: x.flatten(2) @ x.flatten(2).mT),
    "nearest": (lambda x: P.interpolate(x, scale_factor=3), lambda x: T.interpolate(x, scale_factor=3)),
    "bicubic": (lambda x: P.interpolate(x, [7, 9], mode="bicubic"), lambda x: T.interpolate(x, [7, 9], mode="bicubic")),
    "pixel shuffle": (lambda x: P.pixel_shuffle(x, 2), lambda x: T.pixel_shuffle(x, 2)),
    "unfold": (lambda x: P.unfold(x, 3), lambda x: T.unfold(x, 3)),
    "circular": (lambda x: P.pad(x, [1, 2, 0, 1], "circular"), lambda x: T.pad(x, [1, 2, 0, 1], "circular")),
    "adaptive max": (lambda x: P.adaptive_max_pool2d(x, 3), lambda x: T.adaptive_max_pool2d(x, 3)),
    "instance norm": (P.instance_norm, T.instance_norm),
    "local response": (lambda x: P.local_response_norm(x, 5), lambda x: T.local_response_norm(x, 5)),
    "transposed conv": (
        lambda x: P.conv2d_transpose(x, paddle.to_tensor(W), stride=2, padding=1, output_padding=1),
        lambda x: T.conv_transpose2d(x, torch.tensor(W), stride=2, padding=1, output_padding=1),
    ),
    "grid sample": (
        lambda x: P.grid_sample(x, paddle.tanh(x[:, :, :, :2]), align_corners=False),
        lambda x: T.grid_sample(x, torch.tanh(x[:, :, :, :2]), align_corners=False),
    ),
    "spectrum": (lambda x: paddle.fft.rfft(x).abs(), lambda x: torch.fft.rfft(x).abs()),
    "cosine": (lambda x: P.cosine_similarity(x, x * x, eps=0), lambda x: T.cosine_similarity(x, x * x, eps=0)),
    "smooth l1": (lambda x: P.smooth_l1_loss(x, x.sin()), lambda x: T.smooth_l1_loss(x, x.sin())),
}

DIFFERENT = {
    "ceil mode": (lambda x: P.max_pool2d(x, 3, 2), lambda x: T.max_pool2d(x, 3, 2, ceil_mode=True)),
    "corners": (
        lambda x: P.interpolate(x, [7, 9], mode="bilinear", align_corners=True),
        lambda x: T.interpolate(x, [7, 9], mode="bilinear"),
    ),
    "pad order": (lambda x: P.pad(x, [1, 0, 0, 1]), lambda x: T.pad(x, [0, 1, 1, 0])),
    "pad value": (lambda x: P.pad(x, [1, 1, 1, 1], value=0.5), lambda x: T.pad(x, [1, 1, 1, 1])),
    "hardtanh": (lambda x: P.hardtanh(x, -2, 2), T.hardtanh),
    "threshold": (lambda x: P.softplus(x, threshold=1), T.softplus),
    "biased": (lambda x: x.var(1, unbiased=False), lambda x: x.var(1)),
    "median": (lambda x: paddle.median(x, 1), lambda x: torch.median(x, 1)[0]),
    "epsilon": (lambda x: P.layer_norm(x, [6], epsilon=1e-6), lambda x: T.layer_norm(x, [6])),
    "truncation": (paddle.floor, torch.trunc),
    "sum": (lambda x: x.sum(2), lambda x: x.mean(2)),
    "flip": (lambda x: paddle.flip(x, 2), lambda x: torch.flip(x, [3])),
    "slice": (lambda x: x[:, :4], lambda x: x[:, 4:]),
    "tile": (lambda x: paddle.tile(x, [1, 2, 1, 1]), lambda x: x.repeat_interleave(2, 1)),
    "operand order": (lambda x: x - x.sin(), lambda x: x.sin() - x),
    "constant": (lambda x: x * 1.0001, lambda x: x * 1.0),
    "random": (P.dropout, lambda x: T.dropout(x, training=False)),
}
# fmt: on


def branching(kit, functions):
    def branch(function):
        return kit.block(lambda s, x: function(x))

    branches = {name: branch(pair[not kit.is_paddle]) for name, pair in functions.items()}
    return kit.block(lambda s, x: {name: getattr(s, name)(x) for name in functions}, **branches)


def compare(functions, x):
    functions = {f"{name}-branch": pair for name, pair in functions.items()}
    return onnxdiff.compare(branching(PADDLE, functions), branching(TORCH, functions), x)


@pytest.mark.parametrize("scale", [1, 1e-4, 12])
def test_equal_definitions_raise_no_alarm(scale):
    report = compare(SAME, IMAGE * np.float32(scale))
    assert report.verdict == "match", str(report)
    assert report.coverage.not_judged <= 1, str(report)


def test_each_differing_definition_is_one_finding():
    report = compare(DIFFERENT, IMAGE)
    found = [(finding.cause, (finding.a or finding.b).module) for finding in report.findings]
    assert sorted(found) == sorted(("definition", f"{name}-branch") for name in DIFFERENT), str(report)
