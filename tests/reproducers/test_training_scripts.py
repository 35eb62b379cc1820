import paddle
import pytest
import torch

import onnxdiff


@pytest.fixture(scope="module")
def scripts(written, models, x):
    branches = {
        "cut": (lambda x: x * x.detach(), lambda x: x * x),
        "norm": (paddle.nn.BatchNorm2D(8, momentum=0.1), torch.nn.BatchNorm2d(8, momentum=0.1)),
        "dropout": (paddle.nn.Dropout(0.1), torch.nn.Dropout(0.2)),
    }
    optimizers = (
        lambda model: paddle.optimizer.Momentum(
            paddle.optimizer.lr.ExponentialDecay(0.01, 0.5),
            parameters=model.parameters(),
            grad_clip=paddle.nn.ClipGradByGlobalNorm(0.1),
        ),
        lambda model: torch.optim.SGD(model.parameters(), 0.01, momentum=0.9),
    )
    return written(onnxdiff.compare, *models(branches), x, train=True, steps=2, optimizer=optimizers)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("cut", "x.detach()", "x"),
        ("norm", "momentum=0.1, epsilon", "momentum=0.9, epsilon"),
        ("dropout", "p=0.1", "p=0.2"),
        ("", "paddle.nn.ClipGradByGlobalNorm(0.1)", "None"),
    ],
)
def test_each_phase_has_a_script_that_a_repair_turns_to_0(scripts, name, old, new):
    assert (scripts[name].status(), scripts[name].status(old, new)) == (1, 0)
