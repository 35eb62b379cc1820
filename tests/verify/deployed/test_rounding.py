"""Files from ONNX Runtime's own quantisers and float16 converter, against the model that they came from."""

import ast
import copy
import re

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
from torch import nn

from onnxdiff.core.arrays import relative_gap

pytestmark = pytest.mark.filterwarnings("ignore")
RANDOM = np.random.default_rng(0)
IMAGE, TOKENS = RANDOM.standard_normal((2, 3, 8, 8), np.float32), RANDOM.standard_normal((2, 5, 32), np.float32)
UNSIGNED = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QUInt8}


class Detector(nn.Module):
    def __init__(self, pixels=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        self.box, self.score, self.pixels = nn.Conv2d(8, 2, 1), nn.Conv2d(8, 2, 1), pixels
        for tensor in (*self.stem[1].parameters(), self.stem[1].running_var):
            tensor.data.uniform_(0.5, 1.5)

    def forward(self, x):
        y = self.stem(x)
        return torch.cat([self.box(y).sigmoid() * self.pixels, self.score(y).sigmoid()], 1)


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = mlp()[0]
        self.embed.weight.data[0], self.embed.bias.data[0] = 1e-30, 0  # The converter stores its least value instead.

    def forward(self, x):
        y = self.embed(x)
        return y / y.pow(2).mean(-1, keepdim=True).sqrt()


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8))


def exported(model, x):
    torch.onnx.export(model.eval(), (torch.tensor(x),), "float.onnx", dynamo=False, opset_version=17, input_names=["x"])
    return "float.onnx"


def static(model, sample=IMAGE, **options):
    class Samples(quantization.CalibrationDataReader):
        left = iter([{"x": sample}])

        def get_next(self):
            return next(self.left, None)

    quantization.quantize_static(exported(model, IMAGE), "m.onnx", Samples(), **UNSIGNED, **options)


def dynamic(model, x, **options):
    quantization.quantize_dynamic(exported(model, x), "m.onnx", **options)


def four_bits(model):
    quantiser = MatMulNBitsQuantizer(onnx.load(exported(model, TOKENS)), block_size=16, is_symmetric=False)
    quantiser.process()
    onnx.save(quantiser.model.model, "m.onnx")


def native(model, x):
    found = onnxruntime.InferenceSession("m.onnx").run(None, {"x": x})[0]
    return found, model(torch.tensor(x)).detach().numpy()


def nodes_in(fix):
    return ast.literal_eval(re.search(r"=(\[.*?\])", fix)[1])


@pytest.mark.parametrize(
    ("model", "x", "quantise"),
    [
        (Detector(2.0), IMAGE, lambda model: static(model, per_channel=True)),
        (Detector(2.0), IMAGE, lambda model: static(model, quant_format=quantization.QuantFormat.QOperator)),
        (Detector(2.0), IMAGE, lambda model: dynamic(model, IMAGE, weight_type=UNSIGNED["weight_type"])),
        (mlp(), TOKENS, four_bits),
    ],
    ids=["qdq", "operators", "dynamic", "four bits"],
)
def test_a_healthy_file_matches_and_shows_its_real_gap(model, x, quantise, judged):
    quantise(model)
    report = judged(model, "m.onnx", x)
    assert report.verdict == "match", report
    assert [note.cause for note in report.notes] == ["rounding"] and "is quantised" in report.notes[0].message
    found, expected = native(model, x)
    assert report.output_gaps[0].largest == pytest.approx(np.abs(found - expected).max(), rel=1e-3)


def test_other_weights_are_not_taken_for_rounding(judged):
    model = mlp()
    dynamic(model, TOKENS, reduce_range=True)
    later = copy.deepcopy(model)
    later[2].weight.data += 0.005 * torch.randn(8, 64)
    (finding,) = judged(later, "m.onnx", TOKENS).findings
    assert (finding.cause, finding.a.module) == ("weights", "2") and "Export this version" in finding.fix


def test_a_range_from_other_data_clips(judged):
    static(Detector(2.0), IMAGE / 8)
    (finding,) = judged(None, "m.onnx", IMAGE).findings
    assert finding.cause == "precision" and finding.message.startswith("The tensor x is clipped")


def test_the_listed_nodes_bring_lost_scores_back(judged):
    model = Detector(640.0)
    static(model)
    (finding,) = judged(model, "m.onnx", IMAGE).findings
    assert (finding.cause, finding.b.op, finding.verified) == ("precision", "onnx.Concat", True)
    assert not native(model, IMAGE)[0][:, 2:].any()
    static(model, nodes_to_exclude=nodes_in(finding.fix))
    assert relative_gap(*(each[:, 2:] for each in native(model, IMAGE))) < 0.02


def test_an_outlier_takes_the_signal(judged):
    model, x = mlp(), TOKENS.copy()
    model[0].weight.data[:, 0], x[..., 0] = 0, 2000
    dynamic(model, x, reduce_range=True)
    (finding,) = judged(model, "m.onnx", x).findings
    assert "lose their signal" in finding.message and nodes_in(finding.fix) == ["/0/MatMul"]


def test_saturation_is_found_where_this_cpu_has_it(judged):
    model = mlp()
    dynamic(model, TOKENS)
    saturates = relative_gap(*native(model, TOKENS)) > 0.05
    found = [(x.cause, "saturate" in x.message, x.verified) for x in judged(model, "m.onnx", TOKENS).findings]
    assert found == [("precision", True, True)] * saturates


def test_an_overflow_of_float16_is_one_finding_and_its_list_cures_it(judged):
    onnx.save(convert_float_to_float16(onnx.load(exported(Normalised(), TOKENS)), keep_io_types=True), "m.onnx")
    assert judged(Normalised(), "m.onnx", TOKENS).verdict == "match"
    (finding,) = judged(Normalised(), "m.onnx", TOKENS * 200).findings
    assert (finding.cause, finding.b.op, finding.verified) == ("precision", "onnx.Pow", True)
    mixed = OnnxModel(onnx.load("float.onnx"))
    mixed.convert_float_to_float16(keep_io_types=True, node_block_list=nodes_in(finding.fix))
    onnx.save(mixed.model, "m.onnx")
    assert judged(None, "m.onnx", TOKENS * 200).verdict == "match"
