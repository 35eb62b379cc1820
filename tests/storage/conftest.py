import ml_dtypes
import numpy as np
import pytest
from onnx import parser

from onnxdiff.commands.compare import run
from onnxdiff.commands.options import Options, Request
from onnxdiff.commands.skeleton import report_of
from onnxdiff.core.capture import Call, Capture, Readout, Remark, Value
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.mode import EVAL_ONLY
from onnxdiff.core.place import Place
from onnxdiff.evaluation.audit import audit_capture
from onnxdiff.reference.normalise import normalise
from onnxdiff.sides.subject import Subject
from onnxdiff.storage.schema import RunOptions
from onnxdiff.storage.writing import write_capture


def _fragment(signature, body, inputs, output):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> g {signature} {{ {body} }}')
    return normalise(model, [(shape, "float32") for shape in inputs], [(output, "float32")])


def sample_run():
    """The capture in `format-1/`, with its audit and its arguments."""
    x = np.array([[1, -2, 3], [0.5, 0, -1]], np.float32)
    weight = np.array([[1, 2], [-3, 4], [5, -0.25]], np.float32)
    tensors = {
        "input:0": ("input", x),
        "input:extra.mask": ("input", np.array([True, False, True])),
        "层.weight": ("parameter", weight),
        "half": ("parameter", np.array([1.5, -2], ml_dtypes.bfloat16)),
        "steps": ("parameter", np.array(7, np.int64)),
        "__metadata__": ("constant", np.zeros((0, 3), np.float16)),
        "turn": ("constant", np.array(1 - 2j, np.complex64)),
        "turns": ("constant", np.array([1j, np.inf], np.complex128)),
        "%0": ("result", x @ weight),
        "%1": ("result", np.maximum(x @ weight, 0)),
        "%2": ("result", np.maximum(x @ weight, 0).T),
        "%3": ("result", np.array(8, np.int64)),
    }

    def place(op, line):
        return Place("层", f"torch.{op}", "modèle.py", line)

    product = _fragment("(float[2,3] x, float[3,2] w) => (float[2,2] y)", "y = MatMul(x, w)", [(2, 3), (3, 2)], (2, 2))
    relu, turned = (
        _fragment("(float[2,2] x) => (float[2,2] y)", f"y = {op}(x)", [(2, 2)], (2, 2)) for op in ("Relu", "Transpose")
    )
    limits = {"min": 0.0, "max": np.inf, "others": [-np.inf, None, "inf", {"float": 1}]}
    capture = Capture(
        calls=(
            Call(0, place("matmul", 3), {}, ("input:0", "层.weight"), ("input", "other"), ("%0",), product),
            Call(1, place("clamp", 4), limits, ("%0",), ("input",), ("%1",), relu),
            Call(2, place("permute", 5), {"dims": [1, 0]}, ("%1",), ("input",), ("%2",), turned),
            Call(3, place("add_", 6), {"other": 1}, ("steps",), ("input",), ("%3",), None, "it has no ONNX form"),
        ),
        values={
            name: Value(name, a.shape, a.dtype.name, kind, "weight" in name) for name, (kind, a) in tensors.items()
        },
        tensors={name: array for name, (_, array) in tensors.items()},
        inputs={"0": "input:0", "extra.mask": "input:extra.mask"},
        outputs={"": "%2"},
        environment={"framework": "torch", "version": "2.9.0", "device": "cpu"},
        readouts=(Readout("steps", place("int", 6), 3),),
        remarks=(Remark("A remark.", place("clamp", 4)),),
        state={"steps": "%3"},
    )
    extra = {"mask": tensors["input:extra.mask"][1], "size": (2, 3), 4: None}
    return capture, audit_capture(capture, None), Inputs((x, 0.5), {"extra": extra})


@pytest.fixture(scope="session")
def sample():
    return sample_run()


@pytest.fixture(scope="session")
def write_sample(sample):
    def write(folder, capture=None, inputs=None, **options):
        given = capture or sample[0], sample[1], inputs or sample[2]
        write_capture(folder, *given, model="modèle", options=RunOptions(**options))
        return folder

    return write


@pytest.fixture(scope="session")
def compared():
    def compare(a, b, mode=EVAL_ONLY, **options):
        request = Request("compare", dict.fromkeys("ab", Subject(None)), Options(trials=False, **options), mode=mode)
        return report_of(run({"a": a, "b": b}, request).result)

    return compare
