"""Each verdict, from a NumPy kernel with a planted fault."""

import numpy as np
import onnx.parser
import pytest

from onnxdiff.core.capture import Call, Capture, Value
from onnxdiff.core.place import Place
from onnxdiff.evaluation import audit
from onnxdiff.reference.formats import round_to
from onnxdiff.reference.normalise import normalise

RANDOM = np.random.default_rng(0)
A, B = RANDOM.standard_normal((16, 2048), "f"), RANDOM.standard_normal((2048, 16), "f")


def audited(body, kernel, *inputs, replays=True, random=False):
    tensors = dict(zip("ab", inputs, strict=False))
    names, result = tuple(tensors), np.asarray(kernel(*inputs))
    text = f'<ir_version: 10, opset_import: ["": 18, "private": 1]> g ({", ".join(names)}) => (y) {{ {body} }}'
    signatures = [(x.shape, x.dtype.name) for x in (*inputs, result)]
    fragment = body and normalise(onnx.parser.parse_model(text), signatures[:-1], signatures[-1:])
    tensors["y"] = result
    values = {name: Value(name, x.shape, x.dtype.name, "result") for name, x in tensors.items()}
    call = Call(0, Place("", "call", None, None), {}, names, names, ("y",), fragment, random=random)

    def replay(call, arrays, overrides=None, *, contiguous=False):
        return (np.asarray(kernel(*arrays)),)

    return audit.audit_capture(Capture((call,), values, tensors, {}, {}, {}), replay if replays else None)[0]


def clamped_exp(x):
    return np.exp(np.maximum(x, -20))


@pytest.mark.parametrize("scale", [1e-7, 1, 1e9])
def test_scale_changes_no_verdict(scale):
    a = A * np.float32(scale)
    assert audited("y = MatMul(a, b)", np.matmul, a, B).result == "clean"
    assert audited("y = MatMul(a, b)", lambda a, b: a @ b * np.float32(1 + 1e-4), a, B).result == "exporter"


@pytest.mark.parametrize(("name", "stored"), [("tf32", "float32"), ("bfloat16", "float32"), ("float16", "float16")])
def test_a_narrow_format_is_named(name, stored):
    def kernel(a, b):
        return (round_to(a, name).astype("f") @ round_to(b, name).astype("f")).astype(stored)

    found = audited("y = MatMul(a, b)", kernel, A, B)
    assert (found.result, found.precision) == ("precision", name)


def test_a_kernel_that_fails_only_on_this_data():
    found = audited("y = Exp(a)", clamped_exp, A * 10)
    assert found.result == "kernel"
    assert "2.06e-09 against" in found.detail


def test_without_a_replay_the_message_allows_for_both():
    found = audited("y = Exp(a)", clamped_exp, A * 10, replays=False)
    assert found.result == "exporter"
    assert "either the export or the kernel" in found.detail


@pytest.mark.parametrize("kernel", [lambda a: a[:2], lambda a: a > 0])
def test_another_shape_or_kind_is_the_exporter(kernel):
    assert audited("y = Relu(a)", kernel, A).result == "exporter"


def test_onnx_runtime_alone_can_be_off(monkeypatch):
    monkeypatch.setattr(
        audit, "run_in_blocks", lambda fragment, inputs, device: (np.tanh(inputs[0]) * np.float32(1.001),)
    )
    assert audited("y = Tanh(a)", np.tanh, A).result == "runtime"


@pytest.mark.parametrize("body", [None, "y = private.Unknown(a)", "y = RandomNormalLike(a)"])
def test_what_cannot_be_evaluated_is_opaque(body):
    assert audited(body, np.tanh, A).result == "opaque"


def test_a_random_call_is_not_blamed():
    assert audited("y = Identity(a)", lambda a: a * (A > 0), A, random=True).result == "opaque"


def test_bounds_that_check_nothing_do_not_pass_a_fragment():
    assert audited("y = Sin(a)", np.cos, A * np.float32(1e12)).result == "opaque"
