import numpy as np
import paddle
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_models import Block, draw, opened, seeded

from onnxdiff.commands.skeleton import report_of
from onnxdiff.core.mode import Mode
from onnxdiff.diagnose.diagnosis import diagnose
from onnxdiff.errors import OnnxdiffError
from onnxdiff.verify.single.compiled import check_compiled
from onnxdiff.verify.single.forward import summary

X = draw(8, 16)
pytestmark = pytest.mark.usefixtures("no_export")


def backend(name, swaps, applies=lambda targets: True):
    """Registers a backend that runs the graph with some functions replaced."""

    def compile_graph(graph, _):
        if applies({node.target for node in graph.graph.nodes}):
            for node in graph.graph.nodes:
                node.target = swaps.get(node.target, node.target)
            graph.recompile()
        return graph.forward

    torch._dynamo.register_backend(compile_graph, name=name)


def skewed_gelu(x, **options):
    return F.gelu(x, **options) * 1.001


def wide_linear(x, weight, bias):
    return F.linear(x.double(), weight.double(), bias.double()).float()


def other_dropout(x, *args):
    return F.dropout(x.flip(0), *args).flip(0)


def broken(targets):
    raise RuntimeError("no C++ compiler")


backend("wrong_gelu", {F.gelu: skewed_gelu})
backend("wrong_fusion", {F.gelu: skewed_gelu}, lambda targets: F.linear in targets)
backend("other_rounding", {F.linear: wide_linear})
backend("other_draws", {F.dropout: other_dropout})
backend("broken", {}, broken)


def network():
    return seeded(lambda: nn.Sequential(nn.Sequential(nn.Linear(16, 16), nn.GELU()), nn.ReLU(inplace=True)))


def check(model, name=None, **options):
    with opened(model, X, **options) as (side, evaluator):
        result = check_compiled(side, evaluator, name, lambda step: None)
        return report_of(result.diagnosed(diagnose(result)) + summary(evaluator, "model"))


def test_a_miscompiled_operator_is_found_in_its_layer():
    [finding] = check(network(), "wrong_gelu").findings
    assert (finding.cause, finding.side, finding.a.module, finding.a.op) == ("kernel", "a", "0.1", "torch.nn.GELU")


def test_a_fault_of_fusion_is_found_in_the_smallest_layer_that_shows_it():
    [finding] = check(network(), "wrong_fusion").findings
    assert finding.a.module == "0" and "fusion" in finding.message


def test_a_model_that_is_compiled_already_is_held_against_its_eager_self():
    assert check(torch.compile(nn.GELU(), backend="wrong_gelu"), "wrong_gelu").verdict == "mismatch"


def test_magnified_rounding_is_no_finding():
    def run(s, x):
        y = s.fc(x)
        return 1 / y, (y + 1000) - 1000, (y * 1e5).floor(), y.argmax(1)

    report = check(seeded(lambda: Block(run, fc=nn.Linear(16, 64))), "other_rounding")
    assert report.verdict == "match" and report.regions[0].excess > 0, str(report)


def test_other_random_draws_are_no_finding_and_no_match():
    report = check(nn.Sequential(nn.Linear(16, 4), nn.Dropout()), "other_draws", mode=Mode(train=True))
    assert report.verdict == "inconclusive"
    assert [region.result for region in report.regions] == ["not judged", "rounding", "not judged"]


@pytest.mark.parametrize(
    ("run", "name", "reason"),
    [(torch.tanh, "broken", "no C++ compiler"), (torch.compiler.disable(torch.tanh), "eager", "no graph")],
)
def test_what_was_not_compiled_is_no_match(run, name, reason):
    report = check(Block(lambda s, x: run(x)), name)
    assert report.verdict == "inconclusive" and reason in report.regions[0].reason


@pytest.mark.parametrize("model", [nn.Tanh(), paddle.nn.Tanh()])
def test_an_unknown_backend_is_refused(model):
    with pytest.raises(OnnxdiffError, match="backend 'indcutor'"):
        check(model, "indcutor")


class StaticSkew(paddle.nn.Layer):
    def forward(self, x):
        return x * (1.0 if paddle.in_dynamic_mode() else 1.001)


def test_paddle_to_static():
    model = paddle.nn.Sequential(paddle.nn.Linear(16, 4), paddle.nn.GELU())
    report = check(model)
    assert report.verdict == "match" and "CINN was not tested" in report.notes[0].message, str(report)
    model.append(StaticSkew())
    before = model(paddle.to_tensor(X)).numpy()
    assert [finding.a.module for finding in check(model).findings] == ["2"]
    assert np.array_equal(model(paddle.to_tensor(X)).numpy(), before)
    assert not any("forward" in vars(layer) for layer in model.sublayers(include_self=True))
