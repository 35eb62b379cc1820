import numpy as np
import onnx
import paddle
import pytest
import torch
from onnx import numpy_helper, parser

from onnxdiff.core.inputs import Inputs
from onnxdiff.core.registry import framework_named
from onnxdiff.errors import OnnxdiffError
from onnxdiff.reference.whole_graph import save_whole_graph
from onnxdiff.sides.onnx_side import OnnxSide
from onnxdiff.sides.opening import open_sides
from onnxdiff.sides.program_side import ProgramSide
from onnxdiff.sides.subject import Subject
from onnxdiff_torch.archive import load_archive

X = np.random.default_rng(0).standard_normal((3, 2, 6, 6)).astype(np.float32)
INPUTS = Inputs((X,))


class Net(torch.nn.Module):
    def __init__(self, slope=0.1):
        super().__init__()
        torch.manual_seed(0)
        nn = torch.nn
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.LeakyReLU(slope))
        self.head = nn.Linear(64, 5)
        for tensor in (*self.stem[1].parameters(), self.stem[1].running_mean, self.stem[1].running_var):
            tensor.data.uniform_(0.5, 1.5)

    def forward(self, x):
        return self.head(self.stem(x).reshape(x.shape[0], -1))


@pytest.fixture(scope="module")
def live():
    with open_sides({"a": Subject(Net()), "b": Subject(Net(0.2))}, INPUTS, verbose=True) as sides:
        yield sides


def check_against_live(side, live, compared, place):
    right, wrong = live
    for report in (compared(side, right), compared(right, side)):
        assert (report.verdict, report.coverage.not_judged) == ("match", 0), report
    assert [(each.cause, each.a.module, each.a.op) for each in compared(side, wrong).findings] == [
        ("definition", *place)
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_an_export_with_a_folded_norm_and_a_dynamic_axis(dynamo, live, compared, tmp_path):
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "opset_version": 18 if dynamo else 11}
    torch.onnx.export(Net().eval(), (torch.ones(2, 2, 6, 6),), tmp_path / "m.onnx", dynamo=dynamo, **options)
    side = OnnxSide(tmp_path / "m.onnx", INPUTS, folder=tmp_path)
    assert "onnx.BatchNormalization" not in [call.place.op for call in side.capture().calls]
    assert {audit.result for audit in side.audit()} == {"clean"}
    check_against_live(side, live, compared, ("stem.2", "onnx.LeakyRelu"))


def test_a_saved_graph(live, compared, tmp_path):
    save_whole_graph(live[0].capture(), tmp_path / "m.onnx")
    side = OnnxSide(tmp_path / "m.onnx", INPUTS, folder=tmp_path)
    check_against_live(side, live, compared, ("stem.2", "onnx.LeakyRelu"))


def test_a_pt2_archive(live, compared, tmp_path):
    torch.export.save(torch.export.export(Net().eval(), (torch.tensor(X),)), tmp_path / "m.pt2")
    with open_sides({"a": Subject(load_archive(tmp_path / "m.pt2"))}, INPUTS) as (side,):
        check_against_live(side, live, compared, ("stem.2", "torch.ops.aten.leaky_relu"))
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "m.pt2").read_bytes()[:100])
    with pytest.raises(OnnxdiffError, match="cannot load"):
        load_archive(tmp_path / "cut.pt2")


@pytest.mark.filterwarnings("ignore")
def test_a_paddle_inference_model(live, compared, tmp_path):
    nn = paddle.nn
    layers = [nn.Conv2D(2, 4, 3, bias_attr=False), nn.BatchNorm2D(4), nn.LeakyReLU(0.1), nn.Flatten(), nn.Linear(64, 5)]
    model = nn.Sequential(*layers)
    weights = [tensor.numpy() for tensor in Net().state_dict().values() if tensor.ndim]
    for own, weight in zip(model.state_dict().values(), weights, strict=True):
        own.set_value(weight.T if weight.ndim == 2 else weight)
    model.eval()
    paddle.jit.save(model, str(tmp_path / "net"), [paddle.static.InputSpec([None, 2, 6, 6])])
    (tmp_path / "work").mkdir()
    side = ProgramSide(framework_named("paddle"), tmp_path / "net.pdiparams", INPUTS, folder=tmp_path / "work")
    check_against_live(side, live, compared, ("LeakyRelu.0", "onnx.LeakyRelu"))
    assert "at the outputs only" in side.capture().remarks[0].message


def graph(body, functions=""):
    header = '<ir_version: 10, opset_import: ["": 18, "own": 1]>'
    return parser.parse_model(f"{header} g (float[n,2,6,6] x) => (float[] y) {{ {body} }} {functions}")


def opened(model, folder, inputs=INPUTS):
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return OnnxSide(folder / "m.onnx", inputs, folder=folder)


def test_sequences_branches_and_scalars(tmp_path):
    body = """one = Constant<value_int=1>() half = Constant<value=float[1] {0.5}>() yes = Constant<value=bool {1}>()
        parts = SplitToSequence<axis=1>(x, one) part = SequenceAt(parts, one) scaled = Mul(part, half)
        y = If(yes) <then_branch = a () => (float[] p) { p = Neg(scaled) },
            else_branch = b () => (float[] q) { q = Abs(x) }>"""
    side = opened(graph(body), tmp_path)
    capture = side.capture()
    assert [call.place.op for call in capture.calls] == ["onnx.SequenceAt", "onnx.Mul", "onnx.If"]
    assert {value.kind for value in capture.values.values()} == {"input", "result"}
    assert np.array_equal(capture.tensors[capture.outputs[""]], -0.5 * X[:, 1:])
    assert {audit.result for audit in side.audit()} == {"clean"}


def test_external_data_stays_inside_the_folder(tmp_path):
    folder, weight = tmp_path / "model", np.arange(6, dtype=np.float32)
    folder.mkdir()
    for place in (tmp_path, folder):
        weight.tofile(place / "w.bin")
    (folder / "link.bin").symlink_to(tmp_path / "w.bin")

    def side(location):
        model, tensor = graph("y = Mul(x, w)"), numpy_helper.from_array(weight, "w")
        onnx.external_data_helper.set_external_data(tensor, location)
        tensor.ClearField("raw_data")
        model.graph.initializer.append(tensor)
        return opened(model, folder)

    assert np.array_equal(side("w.bin").capture().tensors["y"], X * weight)
    for location in ("../w.bin", "link.bin", str(tmp_path / "w.bin")):
        with pytest.raises(OnnxdiffError, match="nothing outside"):
            side(location)


def _doubling(depth):
    header = '<domain: "own", opset_import: ["": 18, "own": 1]>'
    return " ".join(f"{header} f{n} (a) => (c) {{ b = own.f{n + 1}(a) c = own.f{n + 1}(b) }}" for n in range(depth))


@pytest.mark.parametrize(
    ("model", "inputs", "reason"),
    [
        (graph("y = Relu(x)"), Inputs((X[0],)), r"takes x in the shape \['n', 2, 6, 6\]"),
        (graph("y = Relu(x)"), Inputs((X, X)), "one array for each input"),
        (graph("y = own.Mystery(x)"), INPUTS, "its Mystery node y fails"),
        (graph("y = Add(x, nothing)"), INPUTS, "its Add node y fails"),
        (graph("s = Constant<value=int64[2] {99999, 99999}>() y = ConstantOfShape(s)"), INPUTS, "the limit is"),
        (graph("y = own.f0(x)", _doubling(20)), INPUTS, "nodes, and the limit is"),
        (onnx.ModelProto(), INPUTS, "not an ONNX model"),
    ],
    ids=["shape", "count", "operator", "undefined", "huge", "inlining", "empty"],
)
def test_what_cannot_run_is_refused(model, inputs, reason, tmp_path):
    with pytest.raises(OnnxdiffError, match=reason):
        opened(model, tmp_path, inputs).capture()
