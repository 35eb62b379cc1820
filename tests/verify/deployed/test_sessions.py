"""Whole files in ONNX Runtime's sessions, and the scripts around them."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper, parser
from PIL import Image
from scipy import ndimage
from torch import nn

import onnxdiff
from onnxdiff.diagnose.resemblance import resemblance
from onnxdiff.sides.script import Script, served_session

pytestmark = pytest.mark.filterwarnings("ignore")
X = np.random.default_rng(0).standard_normal((2, 4), np.float32)
PHOTO = ndimage.gaussian_filter(np.random.default_rng(0).random((24, 32, 3)), (1, 1, 0)).astype(np.float32)
# ONNX Runtime 1.32 removes the Cast, and then fuses the Div and the Mul with a name that is gone.
BREAKS = "one = Constant<value=float {1}>() a = Neg(x) c = Cast<to=1>(a) d = Div(one, x) m = Mul(c, d) y = Relu(m)"


def saved(body, *tensors, **options):
    model = parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> g (float[2,4] x) => (float[2,4] y) {{ {body} }}'
    )
    model.graph.initializer.extend(tensors)
    onnx.save(model, "m.onnx", **options)
    return "m.onnx"


def test_the_pass_that_breaks_a_file_is_found_and_its_fix_holds(judged, tmp_path):
    try:
        onnxruntime.InferenceSession(saved(BREAKS))
        pytest.skip("this release of ONNX Runtime does not have the fault")
    except onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument:
        (finding,) = judged(None, "m.onnx", X).findings
    assert (finding.cause, finding.verified) == ("runtime", True)
    assert "c (Cast), d (Div), m (Mul)." in finding.message and "disabled_optimizers=['CastElimination']" in finding.fix
    session = onnxruntime.InferenceSession("m.onnx", disabled_optimizers=["CastElimination"])
    assert judged(None, "m.onnx", X, script=Script(served_session(session, tmp_path), None)).verdict == "match"


def test_four_bits_in_external_data_behind_the_links_of_a_cache(judged, tmp_path):
    weight = onnx.TensorProto(name="w", dims=[4], data_type=onnx.TensorProto.INT4, raw_data=bytes([0x8F, 0x73]))
    scale = numpy_helper.from_array(np.float32(0.5), "s")
    body = "y = Mul(x, d) d = DequantizeLinear(w, s)"
    saved(body, weight, scale, save_as_external_data=True, size_threshold=0, location="m.data")
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "m.data"):
        (tmp_path / "snapshot" / name).symlink_to(f"../{name}")

    class Scaled(nn.Module):
        def forward(self, x):
            return x * torch.tensor([-0.5, -4, 1.5, 3.5])

    assert judged(Scaled(), "snapshot/m.onnx", X).verdict == "match"


class EachSample(nn.Module):
    def forward(self, x):
        result = torch.zeros_like(x)
        for index in range(len(x)):
            result[index] = x[index].cumsum(0)
        return result


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("model", "compared", "alone"),
    [
        (EachSample(), "Tracing unrolls such a loop", "a Python loop over the batch"),
        (Calls(lambda x: x.reshape(x.shape[0], int(x.shape[1]), 1)), "in its Reshape", "in its Reshape"),
        (Calls(lambda x: x.sum(1) / int(x.shape[1])), "the length of the axis length", None),
        (Calls(lambda x: x.sum(1) / x.shape[1]), None, None),
    ],
    ids=["loop", "reshape", "divisor", "sound"],
)
def test_what_tracing_froze_is_found_from_the_example_input(model, compared, alone, judged):
    axes = {"x": {0: "batch", 1: "length"}, "y": {0: "batch"}}
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": axes}
    torch.onnx.export(model, (torch.tensor(X[:1]),), "m.onnx", dynamo=False, **names)
    for other, said in ((model, compared), (None, alone)):
        findings = judged(other, "m.onnx", X[:1], trials=True).findings
        assert [(said or "") in each.message and bool(each.trial) for each in findings] == [True] * bool(said), findings


def test_the_order_of_gates_is_no_fault(judged):
    model, x = nn.LSTM(4, 3).eval(), X[:, None]
    torch.onnx.export(model, (torch.tensor(x),), "m.onnx", dynamo=False)
    report = judged(model, "m.onnx", x)
    assert report.verdict == "match" and "weights" not in [note.cause for note in report.notes]


SCRIPT = """
import onnxruntime
def build():
    return onnxruntime.InferenceSession("m.onnx")
def call_model(session, image):
    (scores,) = session.run(None, {"x": image[..., ::-1].transpose(2, 0, 1)[None]})
    return scores.mean((2, 3))
"""


def test_a_script_that_reverses_the_channels(tmp_path):
    class Net(nn.Conv2d):
        def forward(self, image):
            return super().forward(image.permute(2, 0, 1)[None]).mean((2, 3))

    model, inner = Net(3, 2, 3), nn.Conv2d(3, 2, 3)
    inner.load_state_dict(model.state_dict())
    torch.onnx.export(inner, (torch.ones(1, 3, 24, 32),), "m.onnx", dynamo=False, input_names=["x"])
    (tmp_path / "deploy.py").write_text(SCRIPT)
    (finding,) = onnxdiff.compare("deploy.py", model, PHOTO, trials=False).findings
    assert "NumPy" in finding.message and "reverse order" in finding.message and finding.a.line == 5


def resized(method):
    return np.asarray(Image.fromarray((PHOTO * 255).astype(np.uint8)).resize((12, 10), method))


@pytest.mark.parametrize(
    ("a", "b", "said"),
    [
        (PHOTO * 255, PHOTO, "another scale, 255 times"),
        (PHOTO - np.float32([0.1, 0.2, 0.3]), PHOTO, "another mean: [-0.1, -0.2, -0.3]"),
        (PHOTO[2:, 1:-1], PHOTO[:-2, 2:], "shift: its position [0, 0] is the other side's [2, -1]"),
        (PHOTO[4:20, 8:24], PHOTO, "another crop"),
        (resized(Image.NEAREST), resized(Image.BILINEAR), "another resize"),
        (np.random.default_rng(1).random(PHOTO.shape), PHOTO, None),
    ],
)
def test_the_values_tell_what_differs(a, b, said):
    found = resemblance(a, b, "a")
    assert said in found[0] if said else found is None
