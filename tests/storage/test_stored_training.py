import numpy as np
import paddle
import pytest
import torch

import onnxdiff
from onnxdiff.errors import OnnxdiffError
from onnxdiff.storage.reading import read_capture

RANDOM = np.random.default_rng(0)
X, FIRST, SECOND = (RANDOM.standard_normal(shape).astype(np.float32) for shape in [(8, 6), (6, 6), (6, 6)])


def build(framework, fault=None):
    class Net(torch.nn.Module if framework is torch else paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.second = framework.nn.Linear(6, 6), framework.nn.Linear(6, 6)

        def forward(self, x):
            hidden = framework.tanh(self.first(x))
            return hidden + self.second(hidden.detach() if fault == "detach" else hidden)

    model = Net()
    for layer, weight in ((model.first, FIRST), (model.second, SECOND)):
        for tensor, array in ((layer.weight, weight.T if framework is torch else weight), (layer.bias, weight[0])):
            tensor.data.copy_(torch.tensor(array)) if framework is torch else tensor.set_value(array)
    if fault == "frozen":
        model.second.bias.stop_gradient = True
    if fault == "hook":
        model.second.weight.register_hook(lambda gradient: gradient * 1.5)
    return model


def loop(model, folder, rate=0.01, **options):
    in_torch = isinstance(model, torch.nn.Module)
    adam = (
        torch.optim.Adam(model.parameters(), rate)
        if in_torch
        else paddle.optimizer.Adam(rate, parameters=model.parameters())
    )
    with onnxdiff.record(model, folder, **options):
        for step in range(3):
            (model((torch.tensor if in_torch else paddle.to_tensor)(X + step)) ** 2).mean().backward()
            adam.step()
            adam.zero_grad() if in_torch else adam.clear_grad()
    return folder


def found(report):
    return report.verdict, [(x.phase, x.a and x.a.module, x.b and x.b.module) for x in report.findings]


@pytest.mark.parametrize("fault", [None, "detach", "frozen", "hook"])
def test_captures_give_the_live_gradient_findings(fault, tmp_path):
    a, b = build(paddle, fault), build(torch)
    live = onnxdiff.compare(a, b, X, backward=True)
    stored_a, stored_b = (onnxdiff.capture(x, X, tmp_path / name, backward=True) for name, x in (("a", a), ("b", b)))
    assert len(live.findings) == bool(fault)
    for report in (onnxdiff.compare(stored_a, stored_b), onnxdiff.compare(a, stored_b)):
        assert (report.verdict, [(x.phase, x.a) for x in report.findings]) == (
            live.verdict,
            [(x.phase, x.a) for x in live.findings],
        )


def test_a_golden_run_shows_a_new_detach(tmp_path):
    onnxdiff.check(build(torch), X, reference=tmp_path, update_reference=True, backward=True)
    assert onnxdiff.check(build(torch), reference=tmp_path).verdict == "match"
    (finding,) = onnxdiff.check(build(torch, "detach"), reference=tmp_path).findings
    assert "cuts the gradient" in finding.message


def test_recorded_loops_are_judged_through_their_updates(tmp_path):
    reference = loop(build(torch), tmp_path / "torch")
    assert found(onnxdiff.compare(loop(build(paddle), tmp_path / "same"), reference, steps=3)) == ("match", [])
    (finding,) = onnxdiff.compare(loop(build(paddle), tmp_path / "rate", 0.0102), reference).findings
    assert finding.phase == "step" and "learning rate differs" in finding.message
    (finding,) = onnxdiff.compare(loop(build(paddle, "detach"), tmp_path / "cut"), reference).findings
    assert finding.phase == "backward" and "cuts the gradient" in finding.message


def test_record_skips_and_stops_and_a_damaged_gradient_is_refused(tmp_path):
    (step,) = loop(build(torch), tmp_path, skip=1, steps=1).iterdir()
    assert (step.name, read_capture(step).capture.update.earlier) == ("step-000001", 1)
    (step / "training.safetensors").write_bytes(b"")
    with pytest.raises(OnnxdiffError, match=r"training\.safetensors was truncated"):
        read_capture(step)
