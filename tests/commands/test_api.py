import random
import subprocess
import sys

import numpy as np
import paddle
import pytest
import torch

import onnxdiff

X = np.random.default_rng(0).standard_normal((4, 3), dtype="float32")


class TorchNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(3, 5)
        self.drop = torch.nn.Dropout()

    def forward(self, x, extra=None, squash=False):
        print("chatter", random.random(), np.random.rand())
        y = self.drop(self.fc(x if extra is None else x + extra["shift"][0]))
        return torch.tanh(y) if squash else y


class PaddleNet(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.head = paddle.nn.Linear(3, 5)
        self.drop = paddle.nn.Dropout()

    def forward(self, x, extra=None, squash=False):
        y = self.drop(self.head(x if extra is None else x + extra["shift"][0]))
        return paddle.tanh(y) if squash else y


def operations(report):
    return {place.op.rpartition(".")[2].lower() for region in report.regions for place in region.a}


def test_the_public_names():
    assert onnxdiff.__all__ == [
        "Finding",
        "OnnxdiffError",
        "Report",
        "capture",
        "check",
        "compare",
        "explain",
        "record",
        "search",
    ]
    assert all(getattr(onnxdiff, name).__name__ == name for name in onnxdiff.__all__)


def test_importing_is_light():
    code = "import sys, onnxdiff; print({'numpy', 'onnx', 'networkx', 'torch', 'paddle'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_everything_is_left_as_it_was_found():
    a, b = PaddleNet(), TorchNet()
    b.fc.eval()
    a(paddle.to_tensor(X)).sum().backward()
    b(torch.tensor(X)).sum().backward()

    def state():
        return [
            [layer.training for layer in (a, a.drop, b, b.fc, b.drop)],
            [tensor.tolist() for weight in (a.head.weight, b.fc.weight) for tensor in (weight, weight.grad)],
            [random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]],
            [torch.get_rng_state().tolist(), paddle.get_rng_state()[0].__getstate__()],
            [paddle.tanh, paddle.Tensor.__add__, paddle.nn.Layer.__call__, torch.tanh, torch.nn.Module.__call__],
        ]

    before = state()
    report = onnxdiff.compare(a, b, X)
    assert state() == before
    assert report.verdict == "mismatch" and {finding.cause for finding in report.findings} == {"weights"}
    assert [side.model for side in report.sides.values()] == ["PaddleNet", "TorchNet"]


@pytest.mark.parametrize(
    ("inputs", "kwargs", "squashed"),
    [
        (torch.tensor(X, requires_grad=True), None, False),
        ([paddle.to_tensor(X), None, True], None, True),
        ({"x": X.astype("float64"), "squash": True}, None, True),
        (X, {"extra": {"shift": [torch.ones(4, 3)]}, "squash": True}, True),
    ],
)
def test_inputs_in_every_form(inputs, kwargs, squashed):
    a, b = PaddleNet(), TorchNet()
    report = onnxdiff.compare(a, b, inputs, kwargs=kwargs, sync_weights=True)
    assert report.verdict == "match", report
    assert ("tanh" in operations(report)) == squashed
    np.testing.assert_array_equal(a.head.weight.numpy(), b.fc.weight.detach().numpy().T)


def test_a_script_with_no_main_guard_faces_a_live_model_with_a_file_in_silence(tmp_path):
    (tmp_path / "net.py").write_text("import paddle\nprint('chatter')\ndef build(): return paddle.nn.Linear(3, 5)")
    (tmp_path / "script.py").write_text(
        "import torch, onnxdiff\n"
        "live = torch.nn.Sequential(torch.nn.Linear(3, 5))\n"
        "live.register_forward_hook(lambda *_: print('chatter'))\n"
        "print(onnxdiff.compare(live, 'net', torch.randn(4, 3), sync_weights=True).verdict)"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("match\n", "")


def test_a_wrong_shape_is_an_error_with_the_users_line():
    model = TorchNet()
    with pytest.raises(onnxdiff.OnnxdiffError, match=r"(?s)\(TorchNet\).*float32 \[3, 4\].*test_api.py:\d+: y = self"):
        onnxdiff.compare(model, model, X.T)
    assert model.training


@pytest.mark.parametrize("kind", [TorchNet, PaddleNet])
def test_an_unavailable_device_is_an_error(kind):
    with pytest.raises(onnxdiff.OnnxdiffError, match="cuda:99"):
        onnxdiff.compare(kind(), kind(), X, device="cuda:99")


def test_what_is_no_model_is_refused():
    with pytest.raises(onnxdiff.OnnxdiffError, match=r"side b .* not a model"):
        onnxdiff.compare(TorchNet(), {}, X)


@pytest.mark.parametrize("x", [np.float64(0.5), np.array([[1, np.nan, -2]], np.float32)], ids=["scalar", "nan"])
def test_an_odd_input_hides_no_fault(x):
    assert onnxdiff.compare(paddle.nn.ELU(), torch.nn.ELU(), -np.asarray(x)).verdict == "match"
    report = onnxdiff.compare(paddle.nn.ELU(), torch.nn.ELU(0.5), -np.asarray(x))
    assert [finding.cause for finding in report.findings] == ["definition"]
    assert any("holds the NaN" in note.message for note in report.notes) == bool(np.isnan(x).any())
