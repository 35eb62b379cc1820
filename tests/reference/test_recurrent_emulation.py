"""An LSTM as a tensor core runs it, with the state rounded at every step too."""

import numpy as np
import pytest
from scipy.special import expit

from onnxdiff.core.capture import Call, Capture
from onnxdiff.core.place import Place
from onnxdiff.evaluation.audit import audit_call
from onnxdiff.explaining.modes import ReducedPrecision


def lstm(x, w, r, narrow):
    h = c = np.zeros((x.shape[1], r.shape[2]), np.float32)
    outputs = []
    for row in x:
        entry, output, forget, new = np.split(narrow(row) @ narrow(w[0]).T + narrow(h) @ narrow(r[0]).T, 4, -1)
        c = expit(forget) * c + expit(entry) * np.tanh(new)
        outputs.append(h := expit(output) * np.tanh(c))
    return np.stack(outputs)[:, None]


@pytest.mark.parametrize(("steps", "size"), [(6, 32), (40, 64)])
@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (ReducedPrecision("tf32", "away"), "tf32"),
        (ReducedPrecision("tf32", "truncate"), "tf32"),
        (ReducedPrecision("bfloat16"), "bfloat16"),
        (ReducedPrecision("tf32", scale=1.37), None),
    ],
)
def test_the_format_is_named_and_unrelated_errors_of_its_size_are_not(build, draw, steps, size, mode, expected):
    inputs = [draw(steps, 4, size), *(draw(1, 4 * size, size, scale=size**-0.5) for _ in "wr")]
    fragment = build(f"y = LSTM<hidden_size={size}>(a, b, c)", inputs)
    call = Call(0, Place("", "LSTM", None, None), {}, tuple("xwr"), tuple("xwr"), ("y",), fragment)
    tensors = dict(zip("xwry", [*inputs, lstm(*inputs, mode.round)], strict=True))
    audit = audit_call(Capture((call,), {}, tensors, {}, {}, {}), call, None)
    assert audit.excess > 1 and audit.precision == expected
