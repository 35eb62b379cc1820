import json

import numpy as np
import paddle
import pytest
import torch

import onnxdiff


def of_paddle(name, rate=0.01, **settings):
    return lambda model: getattr(paddle.optimizer, name)(rate, parameters=model.parameters(), **settings)


def of_torch(name, clip=None, gamma=None, **settings):
    def make(model):
        def clip_first(*_):
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)

        optimizer = getattr(torch.optim, name)(model.parameters(), 0.01, **settings)
        if clip:
            optimizer.register_step_pre_hook(clip_first)
        return (optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma)) if gamma else optimizer

    return make


def decaying(gamma):
    return lambda model: of_paddle("SGD", paddle.optimizer.lr.ExponentialDecay(0.01, gamma))(model)


AGREEING = {
    "nesterov": (
        of_paddle("Momentum", use_nesterov=True, weight_decay=0.1),
        of_torch("SGD", momentum=0.9, nesterov=True, weight_decay=0.1),
    ),
    "adam": (of_paddle("Adam", weight_decay=0.1), of_torch("Adam", weight_decay=0.1)),
    "clipping": (of_paddle("AdamW", grad_clip=paddle.nn.ClipGradByGlobalNorm(0.1)), of_torch("AdamW", clip=0.1)),
    "schedule": (decaying(0.5), of_torch("SGD", gamma=0.5)),
}
DIFFERING = {
    "beta2=0.99 ": (of_paddle("Adam", beta2=0.99), of_torch("Adam"), True),
    "weight_decay=0.01": (of_paddle("AdamW"), of_torch("AdamW", weight_decay=0.0), True),
    "use_nesterov=False": (of_paddle("Momentum"), of_torch("SGD", momentum=0.9, nesterov=True), True),
    "under the square root": (of_paddle("RMSProp"), of_torch("RMSprop", alpha=0.95, eps=1e-6), False),
    "grad_clip": (of_paddle("SGD", grad_clip=paddle.nn.ClipGradByGlobalNorm(0.1)), of_torch("SGD"), False),
    "from step 2": (decaying(0.5), of_torch("SGD", gamma=0.6), False),
}


@pytest.mark.parametrize("name", AGREEING)
def test_equal_optimizers_drift_by_rounding_only(pair, compare, name):
    report = compare(*pair(), steps=3, optimizer=AGREEING[name])
    assert report.verdict == "match", report
    steps = json.loads(report.to_json())["steps"]
    assert [step["rounding"] for step in steps] == [True] * 3
    assert steps[2]["loss_a"] == pytest.approx(steps[2]["loss_b"], abs=1e-5)
    assert steps[2]["loss_a"] < steps[0]["loss_a"]


@pytest.mark.parametrize("words", DIFFERING)
def test_the_hyperparameter_is_named(pair, compare, only, words):
    *optimizers, verified = DIFFERING[words]
    finding = only(compare(*pair(), steps=3, optimizer=optimizers), "definition", "step")
    assert words in finding.message
    assert (finding.verified, finding.a.file) == (verified, __file__)


def test_live_models_are_left_as_found(pair, compare):
    a, b = pair(paddle.nn.BatchNorm1D(4, momentum=0.1), torch.nn.BatchNorm1d(4))
    b.eval()
    b.first.bias.grad = torch.ones(4)
    before = {name: tensor.clone() for name, tensor in b.state_dict().items()}
    report = compare(a, b, train=True, steps=2, optimizer=AGREEING["adam"])
    assert "Model a is in train mode and model b in eval mode" in str(report)
    assert all(torch.equal(before[name], tensor) for name, tensor in b.state_dict().items())
    assert (b.training, b.first.bias.grad.tolist(), b.last.bias.grad, a.last.bias.grad) == (False, [1] * 4, None, None)
    np.testing.assert_array_equal(a.last.bias, before["last.bias"])
    np.testing.assert_array_equal(a.middle._mean, before["middle.running_mean"])


def cosine(model):
    sgd = torch.optim.SGD(model.parameters(), 0.01)
    return sgd, torch.optim.lr_scheduler.CosineAnnealingLR(sgd, 50)


def scheduled(schedule, length):
    def make(model):
        sgd = torch.optim.SGD(model.parameters(), 0.01)
        return sgd, schedule(sgd, length)

    return make


HIDDEN = {
    "from step 11 of the schedule": (
        lambda x: of_paddle("SGD", paddle.optimizer.lr.CosineAnnealingDecay(0.01, 10))(x),
        scheduled(torch.optim.lr_scheduler.CosineAnnealingWarmRestarts, 10),
    ),
    "from step 14 of the schedule": (
        lambda x: of_paddle("SGD", paddle.optimizer.lr.PolynomialDecay(0.01, 12, end_lr=0, cycle=True))(x),
        scheduled(torch.optim.lr_scheduler.PolynomialLR, 12),
    ),
    "from step 21 of the schedule": (
        lambda x: of_paddle("SGD", paddle.optimizer.lr.StepDecay(0.01, 20))(x),
        of_torch("SGD"),
    ),
    "the norms 1000 and 5000": (
        of_paddle("Adam", grad_clip=paddle.nn.ClipGradByGlobalNorm(1e3)),
        of_torch("Adam", clip=5e3),
    ),
    "amsgrad": (of_paddle("Adam", amsgrad=True), of_torch("Adam")),
}


@pytest.mark.parametrize("words", HIDDEN)
def test_a_setting_that_these_steps_hide_is_a_finding(pair, compare, only, words):
    finding = only(compare(*pair(), steps=1, optimizer=HIDDEN[words]), "definition", "step")
    assert words in finding.message and not finding.verified


def test_a_schedule_is_compared_to_its_end_only(pair, compare):
    def clamped(model):
        rates = paddle.optimizer.lr.LambdaDecay(0.01, lambda step: (1 + np.cos(np.pi * min(step / 50, 1))) / 2)
        return of_paddle("SGD", rates)(model)

    assert compare(*pair(), steps=1, optimizer=(clamped, cosine)).verdict == "match"


class Distilling(torch.nn.Module):
    def __init__(self, warm_up=10, momentum=0.99):
        super().__init__()
        torch.manual_seed(0)
        self.student, self.teacher = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4).requires_grad_(False)
        self.calls, self.warm_up, self.momentum = 0, warm_up, momentum

    def forward(self, x):
        weight, self.calls = self.calls / self.warm_up, self.calls + 1
        own = torch.nn.functional.dropout(self.student(x), 0.5) + torch.randn_like(x)
        return (own - self.teacher(x)).square().mean() + weight * own.square().mean()

    def optimizer(self):
        adam = torch.optim.Adam(self.student.parameters(), 1e-3)
        adam.register_step_post_hook(lambda *_: self.teacher.weight.lerp_(self.student.weight.data, 1 - self.momentum))
        return adam


@pytest.mark.parametrize(
    ("changed", "words"), [({}, None), ({"warm_up": 100}, "=0.01"), ({"momentum": 1}, "never updates teacher.weight")]
)
def test_later_steps_are_judged_on_equal_weights(changed, words):
    x, optimizers = np.eye(4, dtype=np.float32), (Distilling.optimizer,) * 2
    report = onnxdiff.compare(Distilling(**changed), Distilling(), x, train=True, steps=3, optimizer=optimizers)
    assert report.verdict == ("mismatch" if words else "match"), report
    assert all(words in each.message and each.a.file == __file__ for each in report.findings)
