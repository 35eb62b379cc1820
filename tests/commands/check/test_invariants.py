"""The tests that need no reference, on defects that Paddle 3.3.1 really has, and on calls that only look wrong."""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
import torch

import onnxdiff
from onnxdiff.reproducers import verification
from onnxdiff.reproducers.script_runner import run_script

X = np.random.default_rng(0).standard_normal((3, 4), dtype=np.float32)


def found(report):
    return [(x.cause, x.phase, x.a.op.rpartition(".")[2], x.faults[0].name) for x in report.findings]


@pytest.fixture
def scripts(monkeypatch, tmp_path):
    monkeypatch.setattr(verification, "run_scripts", lambda paths, python: [*map(run_script, paths)])
    # A script's own hook would stay in this process, and end it at the next error that torch prints.
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    return tmp_path


def test_a_misread_view_is_the_kernels_fault_and_not_the_exporters(net, check, scripts):
    report = check(net(lambda x: paddle.tile(x.t()[:, [1, 0]], [1, 2])), X, reproducers=scripts)
    assert found(report) == [("kernel", "forward", "__getitem__", "fails the test 'view'")]
    assert "as_strided" in (scripts / "1" / "reproduce.py").read_text(encoding="utf-8")


def test_a_call_with_no_onnx_form_is_tested_on_its_view(net, check):
    class FirstInMemory(paddle.autograd.PyLayer):
        @staticmethod
        def forward(context, x):
            return paddle.as_strided(x, x.shape, [4, 1]).clone()

        @staticmethod
        def backward(context, upstream):
            return upstream

    assert check(net(lambda x: FirstInMemory.apply(x[0])), X[None].repeat(2, 0)).findings == ()
    report = check(net(lambda x: FirstInMemory.apply(x[0].t())), np.stack([X[[0, 1, 2, 0]]] * 2))
    assert found(report) == [("kernel", "forward", "apply", "fails the test 'view'")]


def test_a_missing_gradient_is_not_taken_as_meant(net, check, scripts):
    model = net(paddle.nn.BatchNorm1D(4))
    assert check(model, X, backward=True).verdict == "match"
    model.middle.bias.stop_gradient = True
    [finding] = check(model, X, backward=True, reproducers=scripts).findings
    assert (finding.cause, finding.phase, finding.a.module) == ("kernel", "backward", "middle")
    assert "no gradient for its weight" in finding.message
    assert (scripts / "1" / "bug_report.md").exists()


def test_a_call_that_overwrites_its_operand(net, check, scripts):
    def reflect(x):
        return paddle.linalg.householder_product(x.detach().t() * 1, paddle.full([3], 0.5)).t()

    report = check(net(reflect), X, reproducers=scripts)
    assert found(report) == [("kernel", "forward", "householder_product", "fails the test 'operand'")]
    assert (scripts / "1" / "reproduce.py").exists()


def test_a_call_that_broadcasts_wrongly(net, check, scripts):
    model = net(lambda x: paddle.gammainc(x.abs() + 1, paddle.full([1], 2.5)))
    report = check(model, X, reproducers=scripts)
    assert found(report) == [("kernel", "forward", "gammainc", "fails the test 'broadcast'")]
    assert (scripts / "1" / "reproduce.py").exists()


def test_calls_that_only_look_wrong_raise_no_alarm(net, check):
    def awkward(x):
        covariance = x.t() @ x + paddle.eye(4)
        factors = paddle.linalg.cholesky(covariance).sum(0) + paddle.linalg.eigvalsh(covariance)
        filled = paddle.masked_fill(x.detach(), x > 0, x.mean())
        ties = paddle.sign(x * 0) + paddle.median(F.relu(x - 9).reshape([4, 3]), axis=1)
        return factors + filled + ties + (x.astype("float64") * 3).astype("float32")

    report = check(net(awkward), X, backward=True)
    assert report.verdict == "match", report


def test_a_gradient_of_zero_that_torch_keeps_in_no_memory():
    class Signed(torch.nn.Linear):
        def forward(self, x):
            return torch.sgn(super().forward(x))

    assert onnxdiff.check(Signed(4, 4), X, backward=True).findings == ()


def test_results_that_go_to_out_raise_no_alarm(net, check):
    def into_buffers(x):
        total, largest, places = paddle.zeros([3, 4]), paddle.zeros([3, 4]), paddle.zeros([3, 4], "int64")
        paddle.add(x, x, out=total)
        paddle.topk(x, 4, out=(largest, places))
        return total + largest

    report = check(net(into_buffers), X)
    assert report.verdict == "match", report
    assert report.coverage.opaque_calls == {"a": 0}


class Around(torch.nn.Linear):
    def __init__(self, function, width=4):
        torch.manual_seed(0)
        super().__init__(4, width)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


def test_an_order_that_is_left_open_is_no_fault():
    model = Around(lambda x: torch.topk((3 * x).round().T, 9, dim=0, sorted=False), width=40)
    report = onnxdiff.check(model, X)
    assert report.verdict == "match", report


def connectionist(x):
    return torch.nn.functional.ctc_loss(x.log_softmax(1), torch.tensor([1, 2]), [3], [2])


def from_a_factor(x):
    return torch.cholesky_inverse(x[:, :3].tril() + 3 * torch.eye(3))


def written_twice(x):
    return torch.zeros_like(x).scatter(1, torch.tensor([[0, 1, 1, 2]] * 3), x)


def with_singular_values(x):
    return torch.linalg.lstsq(x.T, torch.ones(4, 1), driver="gelsd").solution


def at_many_kinks(x):
    image = torch.arange(125.0).sin().reshape(1, 1, 5, 5, 5)
    return torch.nn.functional.grid_sample(image, (0 * x[0, :3]).expand(1, 20, 20, 20, 3), align_corners=True)


@pytest.mark.parametrize("function", [connectionist, from_a_factor, written_twice, with_singular_values, at_many_kinks])
def test_a_gradient_is_owed_only_where_the_function_defines_one(function):
    assert onnxdiff.check(Around(function), X, backward=True).findings == ()


@pytest.mark.parametrize(
    ("prepare", "compute"),
    [
        (lambda x: x.log_softmax(1), torch.sin),
        (lambda x: x[:, :3].tril(), lambda x: x.tril().sin()),
        (lambda x: x, written_twice),
    ],
)
def test_a_wrong_gradient_is_found_there_too(prepare, compute):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(context, index, x):
            context.save_for_backward(x)
            return compute(x)

        @staticmethod
        def backward(context, upstream):
            return None, 2 * torch.func.vjp(compute, *context.saved_tensors)[1](upstream)[0]

    model = Around(lambda x: Doubled.apply(torch.tensor([1, 1]), prepare(x)))
    assert [x.phase for x in onnxdiff.check(model, X, backward=True).findings] == ["backward"]


class Unmasked(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.tril()

    @staticmethod
    def backward(context, upstream):
        return upstream


class Leaking(torch.autograd.Function):
    @staticmethod
    def forward(context, index, x):
        return x[index]

    @staticmethod
    def backward(context, upstream):
        return None, torch.stack([upstream[0], upstream.sum(0), upstream[1]])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: Unmasked.apply(x[:, :3]),
        lambda x: Unmasked.apply(x[:, :3] - x[:, :3].detach() + torch.eye(3)),
        lambda x: Leaking.apply(torch.tensor([1, 1]), x),
    ],
)
def test_a_gradient_for_elements_that_are_not_read_is_wrong(function):
    assert [x.phase for x in onnxdiff.check(Around(function), X, backward=True).findings] == ["backward"]
