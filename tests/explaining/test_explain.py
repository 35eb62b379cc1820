import copy

import numpy as np
import paddle
import pytest
import torch
from torch import nn

import onnxdiff

X = torch.randn(32, 16, generator=torch.Generator().manual_seed(0))


def rounded(x, precision):
    if precision == "tf32":
        return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return x.to(getattr(torch, precision)).float()


@torch.no_grad()
def observe(model, precisions, x=X):
    """The output of a copy whose named layers round their operands."""
    model = copy.deepcopy(model)
    for name, precision in precisions.items():
        layer = model.get_submodule(name)
        layer.weight.copy_(rounded(layer.weight, precision))
        layer.register_forward_pre_hook(lambda _, args, precision=precision: rounded(args[0], precision))
    return model(x).numpy()


class Stack(nn.Module):
    def __init__(self, depth=3, between=torch.tanh):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(depth))
        self.between = between

    def forward(self, x):
        for layer in self.layers:
            x = x + self.between(layer(x))
        return x


def named(report):
    assert {(finding.cause, finding.side) for finding in report.findings} == {("precision", "a")}, report
    return {finding.a.module: finding for finding in report.findings}


def test_the_layer_is_named_with_its_switch_and_the_errors():
    model = Stack()
    [finding] = named(onnxdiff.explain(model, X, observe(model, {"layers.1": "tf32"}))).values()
    assert finding.a.module == "layers.1" and "TF32" in finding.message
    assert "cuda.matmul.fp32_precision" in finding.fix and "brings the error from" in finding.evidence


def test_two_formats_are_told_apart():
    model = Stack()
    found = named(onnxdiff.explain(model, X, observe(model, {"layers.0": "tf32", "layers.2": "bfloat16"})))
    assert found.keys() == {"layers.0", "layers.2"}
    assert "TF32" in found["layers.0"].message and "bfloat16" in found["layers.2"].message


def test_autocast_is_recognised():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh())
    with torch.autocast("cpu", torch.bfloat16):
        observed = model(X)
    found = named(onnxdiff.explain(model, X, observed))
    assert found.keys() == {"0", "2"} and "autocast" in found["0"].fix


def test_layers_before_a_floor_are_found_and_one_that_changes_nothing_is_not_named():
    model = Stack(between=lambda y: torch.floor(y * 50) / 50)
    with torch.no_grad():
        model.layers[0].weight.copy_(rounded(model.layers[0].weight, "tf32"))
    x = rounded(X, "tf32")
    observed = observe(model, dict.fromkeys(["layers.0", "layers.1", "layers.2"], "tf32"), x)
    assert named(onnxdiff.explain(model, x, observed)).keys() == {"layers.1", "layers.2"}


def test_in_a_deep_network_no_layer_is_named_or_cleared_wrongly():
    model = Stack(depth=14)
    truth = {f"layers.{n}" for n in (0, 1, 2, 4, 5, 7, 8, 9, 12)}
    report = onnxdiff.explain(model, X, observe(model, dict.fromkeys(truth, "tf32")))
    cleared = {region.a[0].module for region in report.regions if region.a and region.result == "rounding"}
    assert named(report).keys() <= truth and len(report.findings) >= 6 and not cleared & truth


@pytest.mark.parametrize("between", [torch.tanh, lambda y: torch.floor(y * 20000) / 50])
def test_float32_rounding_is_a_match(between):
    model = Stack(between=between)
    report = onnxdiff.explain(model, X, copy.deepcopy(model).double()(X.double()))
    assert report.verdict == "match" and report.notes[0].cause == "rounding", report


@pytest.mark.parametrize("fault", ["noise", "scale", "element", "nan", "tf32 and noise"])
def test_no_layer_is_blamed_for_another_fault(fault):
    model = Stack()
    observed = observe(model, {"layers.1": "tf32"} if "tf32" in fault else {})
    if "noise" in fault:
        observed += 1e-4 * np.random.default_rng(0).standard_normal(observed.shape, "float32")
    elif fault == "scale":
        observed *= 1.00002
    else:
        observed[3, 4] += np.nan if fault == "nan" else 1e-3
    report = onnxdiff.explain(model, X, observed)
    assert [finding.cause for finding in report.findings] == ["unexplained"], report


def test_a_short_output_of_a_deep_network_names_no_layer():
    model = nn.Sequential(Stack(depth=14), nn.Linear(16, 1))
    observed = observe(model, {f"0.layers.{n}": "tf32" for n in range(14)}, X[:1])
    report = onnxdiff.explain(model, X[:1], observed)
    assert report.verdict == "inconclusive", report


class Attention(nn.Module):
    def forward(self, x):
        heads = x.reshape(1, 1, 32, 16)
        return {"mixed": nn.functional.scaled_dot_product_attention(heads, heads, heads, scale=1.0), "same": x * 2}


def test_products_inside_a_call_and_one_of_several_outputs():
    x = rounded(X / 4, "tf32")
    observed = rounded(torch.softmax(x @ x.T, -1), "tf32") @ x
    report = onnxdiff.explain(Attention(), x, {"mixed": observed})
    assert [finding.a.op.rpartition(".")[2] for finding in report.findings] == ["scaled_dot_product_attention"]
    assert any("output.same" in note.message for note in report.notes)


def test_an_output_of_another_shape_is_refused():
    with pytest.raises(onnxdiff.OnnxdiffError, match=r"shape \[16, 32\].*output \[32, 16\]"):
        onnxdiff.explain(Stack(), X, X.T)


def test_a_half_layer_whose_export_adds_the_bias_apart():
    paddle.seed(0)
    layer = paddle.nn.Linear(16, 2, bias_attr=paddle.nn.initializer.Normal())
    x, weight, bias = (
        np.asarray(each).astype("float16").astype("float32") for each in (X[:4], layer.weight, layer.bias)
    )
    observed = (x @ weight + bias).astype("float16").astype("float32")
    [finding] = onnxdiff.explain(layer, X[:4], observed).findings
    assert finding.cause == "precision" and "float16" in finding.message
