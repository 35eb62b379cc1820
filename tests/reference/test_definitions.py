"""Two float64 evaluations agree when only constants were rounded, and differ on the smallest real change."""

import numpy as np
import pytest

from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.deviation import deviation
from onnxdiff.reference.evaluate import evaluate


def numbers(**values):
    return "".join(f"{name} = Constant<value_float={value:.10f}>() " for name, value in values.items())


def tanh_gelu(root):
    return (
        numbers(r=root, k=0.044715, h=0.5, one=1, three=3)
        + "p = Pow(a, three) q = Mul(p, k) s = Add(a, q) u = Mul(s, r) t = Tanh(u) g = Add(t, one) "
        + "m = Mul(a, h) y = Mul(m, g)"
    )


def written_out_norm(epsilon):
    return (
        numbers(eps=epsilon) + "x = Constant<value_ints=[-1]>() m = ReduceMean(a, x) d = Sub(a, m) q = Mul(d, d) "
        "v = ReduceMean(q, x) w = Add(v, eps) s = Sqrt(w) n = Div(d, s) y = Mul(n, b)"
    )


@pytest.fixture
def between(build):
    def between(first, second, inputs, other_inputs=None):
        sides = [
            evaluate(build(body, arrays, opset=20), [*map(exact, arrays)], native=False)[0]
            for body, arrays in ((first, inputs), (second, other_inputs or inputs))
        ]
        return deviation(*sides)

    return between


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("y = HardSigmoid<alpha=0.1666667>(a)", numbers(t=3, s=6, z=0) + "p = Add(a,t) q = Clip(p,z,s) y = Div(q,s)"),
        (tanh_gelu(0.7978845608), 'y = Gelu<approximate="tanh">(a)'),
        (tanh_gelu(0.7978845608), tanh_gelu(0.7978846)),
        (written_out_norm(1e-5), "y = LayerNormalization(a, b)"),
        (
            numbers(k=768**-0.25) + "q = Mul(a, k) t = Transpose(q) y = MatMul(q, t)",
            numbers(k=768**0.5) + "t = Transpose(a) p = MatMul(a, t) y = Div(p, k)",
        ),
    ],
)
def test_spellings_agree(between, draw, first, second):
    assert between(first, second, [draw(16, 768), draw(768)]).excess < 0.6


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("y = LayerNormalization<epsilon=0.000001>(a, b)", "y = LayerNormalization(a, b)"),
        (written_out_norm(1e-6), "y = LayerNormalization(a, b)"),
        (written_out_norm(1e-6), written_out_norm(1e-5)),
        (tanh_gelu(0.7978845608), "y = Gelu(a)"),
    ],
)
def test_small_changes_show(between, draw, first, second):
    assert between(first, second, [draw(16, 768), draw(768)]).excess > 1.5


def test_a_folded_batch_norm_agrees(between, draw):
    x, w, gain, bias, mean = draw(1, 32, 12, 12) + 1, draw(16, 32, 3, 3), draw(16), draw(16), draw(16)
    variance = np.abs(draw(16)) + 0.1
    scale = gain / np.sqrt(variance + np.float32(1e-5))
    separate = "t = Conv(a, b) y = BatchNormalization(t, c, d, e, f)"
    folded = [x, w * scale[:, None, None, None], bias - mean * scale]
    assert between(separate, "y = Conv(a, b, c)", [x, w, gain, bias, mean, variance], folded).excess < 0.5


def test_one_weight_off_by_a_thousandth_shows(between, draw):
    x, w = draw(1, 512, 7, 7), draw(4, 512, 3, 3)
    w[1, 2, 1, 1] = 0.7
    changed = w.copy()
    changed[1, 2, 1, 1] *= 1.001
    found = between("y = Conv(a, b)", "y = Conv(a, b)", [x, w], [x, changed])
    assert found.excess > 2
    assert "all at index 1 of axis 1" in found.describe()


def test_a_tie_is_uncertain_only_after_an_error(build):
    x = np.array([0.5, 2.5, 1.2], "f")
    fragment, away = build("y = Round(a)", [x]), exact(np.array([1.0, 3.0, 1.0]))
    assert not deviation(away, *evaluate(fragment, [exact(x)], native=True)).agrees
    assert deviation(away, *evaluate(fragment, [Bounded(x.astype("d"), np.full(3, 1e-7))], native=True)).agrees


def test_an_uncertain_index_makes_what_it_picks_unknown(build):
    scores, table = np.array([[1, 1], [0, 1]], "f"), np.array([10, 20], "f")
    fragment = build("i = ArgMax<axis=1, keepdims=0>(a) y = Gather(b, i)", [scores, table])
    (y,) = evaluate(fragment, [Bounded(scores.astype("d"), np.full((2, 2), 1e-7)), exact(table)], native=False)
    assert y.error.tolist() == [np.inf, 0]
    assert deviation(y, y).vacuous == 0.5
