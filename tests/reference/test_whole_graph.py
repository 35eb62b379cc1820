import numpy as np
import onnx
import onnxruntime
import pytest

from onnxdiff.core.capture import Call, Capture, Value
from onnxdiff.core.place import Place
from onnxdiff.reference import whole_graph


@pytest.fixture
def capture(build, draw):
    x, w = draw(4, 32), draw(32, 32)
    tensors = {"x": x, "fc.weight": w, "h": x @ w, "m": np.median(x @ w, 0)}
    tensors["y"] = tensors["h"] * 3 - tensors["m"]
    kinds = {"x": "input", "fc.weight": "parameter"}
    steps = [
        ("fc", "Linear", ("x", "fc.weight"), "h", "y = MatMul(a, b)"),
        ("", "median", ("h",), "m", None),
        ("", "sub", ("h", "m"), "y", "k = Constant<value_float=3.0>() t = Mul(a, k) y = Sub(t, b)"),
    ]
    calls = [
        Call(i, Place(module, op, "m.py", i), {}, ins, ins, (out,), body and build(body, [tensors[n] for n in ins]))
        for i, (module, op, ins, out, body) in enumerate(steps)
    ]
    values = {name: Value(name, a.shape, "float32", kinds.get(name, "result")) for name, a in tensors.items()}
    return Capture(tuple(calls), values, tensors, {"0": "x"}, {"": "y"}, {"framework": "test"})


@pytest.mark.parametrize("external", [False, True])
def test_the_saved_graph_gives_every_recorded_value(capture, tmp_path, monkeypatch, external):
    if external:
        monkeypatch.setattr(whole_graph, "_LARGEST_INLINE", 0)
    path = tmp_path / "model.onnx"
    whole_graph.save_whole_graph(capture, path)
    onnx.checker.check_model(path, full_check=True)
    assert (tmp_path / "model.onnx.data").exists() == external
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert [output.name for output in session.get_outputs()] == ["output", "fc/Linear_0:0", "median_1:0"]
    for found, name in zip(session.run(None, {"input.0": capture.tensors["x"]}), "yhm", strict=True):
        np.testing.assert_allclose(found, capture.tensors[name], atol=1e-4)
