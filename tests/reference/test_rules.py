"""Each rule against ONNX Runtime: an honest kernel must be inside the bound, and a slightly wrong one outside."""

import ml_dtypes
import numpy as np
import pytest
import scipy

from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.deviation import deviation
from onnxdiff.reference.evaluate import evaluate
from onnxdiff.reference.runtime import run_fragment

IMAGE, ROWS = (2, 4, 9, 10), (6, 40)
UNARY = """Relu Abs Neg Exp Erf Sin Cos Tan Atan Sinh Cosh Tanh Asinh Sigmoid Softplus Softsign LeakyRelu Elu Selu Celu
HardSigmoid HardSwish Mish Reciprocal Floor Ceil Round Sign Softmax LogSoftmax ReduceMax ReduceMin ReduceL1 ReduceL2
ReduceSumSquare ReduceLogSumExp Trilu Shrink ThresholdedRelu Sqrt Log Asin Acos Atanh Acosh"""


def ints(name, *values):
    return f"{name} = Constant<value=int64[{len(values)}] {{{', '.join(map(str, values))}}}>() "


def resize(options, sizes=(2, 4, 13, 7)):
    return ints("s", *sizes) + f"y = Resize<{options}>(a, , , s)", [IMAGE]


CASES = [
    *[(f"y = {op}(a)", [ROWS]) for op in UNARY.split()],
    *[(f"y = {op}(a, b)", [ROWS, (40,)]) for op in ("Add", "Sub", "Mul", "Div", "Max", "PRelu", "Mod<fmod=1>")],
    ("m = Abs(a) y = Pow(m, b)", [ROWS, (40,)]),
    ("y = MatMul(a, b)", [(3, 5, 700), (700, 8)]),
    ("y = MatMul(a, b)", [(70,), (70,)]),
    ("y = Gemm<transB=1, alpha=0.3, beta=2.0>(a, b, c)", [ROWS, (7, 40), (7,)]),
    ('y = Einsum<equation="...ij,...kj->...ik">(a, b)', [IMAGE, IMAGE]),
    ("y = Conv<pads=[1,0,2,1], strides=[2,1], dilations=[1,2], group=2>(a, b, c)", [IMAGE, (6, 2, 3, 3), (6,)]),
    ('y = Conv<auto_pad="SAME_LOWER", group=4>(a, b)', [IMAGE, (4, 1, 2, 4)]),
    ("y = Conv(a, b)", [(2, 3, 20), (4, 3, 5)]),
    ("y = Conv(a, b)", [(1, 2, 5, 6, 7), (3, 2, 2, 3, 2)]),
    ("y = ConvTranspose<strides=[2,3], pads=[1,0,1,2], output_padding=[1,0], group=2>(a, b)", [IMAGE, (4, 3, 3, 3)]),
    ("y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(a)", [IMAGE]),
    ("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(a)", [IMAGE]),
    ("y = MaxPool<kernel_shape=[2,3], strides=[2,2], ceil_mode=1>(a)", [IMAGE]),
    ("m, i = MaxPool<kernel_shape=[2,2], pads=[1,1,1,1]>(a) y = Cast<to=1>(i)", [IMAGE]),
    ("y = GlobalAveragePool(a)", [IMAGE]),
    (ints("x", 1) + "y = ReduceProd(a, x)", [IMAGE]),
    ("x = Constant<value_int=1>() y = CumSum<reverse=1, exclusive=1>(a, x)", [ROWS]),
    ("v = Abs(c) y = BatchNormalization(a, b, c, b, v)", [IMAGE, (4,), (4,)]),
    ("v = Abs(c) y, m, s = BatchNormalization<training_mode=1>(a, b, c, b, v)", [IMAGE, (4,), (4,)]),
    ("y = InstanceNormalization(a, b, c)", [IMAGE, (4,), (4,)]),
    ("y = LayerNormalization<axis=2>(a, b, c)", [IMAGE, (9, 10), (9, 10)]),
    ("l = ArgMax<axis=1, keepdims=0>(b) y = SoftmaxCrossEntropyLoss<ignore_index=1>(a, l)", [IMAGE, IMAGE]),
    (ints("k", 3) + "y, i = TopK(a, k)", [ROWS]),
    (ints("k", 3) + "v, i = TopK<largest=0>(a, k) y = GatherElements<axis=1>(b, i)", [ROWS, ROWS]),
    ("c = Less(a, b) y = Where(c, a, b)", [ROWS, (40,)]),
    (ints("p", 0, 0, 2, -1, 0, 0, 1, 3) + "y = Pad(a, p, b)", [IMAGE, ()]),
    (ints("p", 0, 0, 2, 1, 0, 0, 1, 3) + 'y = Pad<mode="reflect">(a, p)', [IMAGE]),
    resize('mode="nearest"'),
    resize('mode="linear", coordinate_transformation_mode="align_corners"'),
    resize('mode="cubic"'),
    resize('mode="linear", antialias=1, exclude_outside=1', (2, 4, 4, 3)),
    ("y = GridSample(a, b)", [IMAGE, (2, 5, 5, 2)]),
    ("y = LRN<size=3, alpha=0.1>(a)", [IMAGE]),
]


@pytest.mark.parametrize(("body", "shapes"), CASES, ids=[body[-40:] for body, _ in CASES])
def test_the_bound_holds_and_is_tight(build, draw, body, shapes):
    fragment = build(body, [np.zeros(shape, "f") for shape in shapes])
    for scale in (1e-7, 30, 1):
        inputs = [draw(*shapes[0], scale=scale), *(np.asarray(draw(*shape)) for shape in shapes[1:])]
        (result,), (reference,) = run_fragment(fragment, inputs), evaluate(fragment, [*map(exact, inputs)], native=True)
        assert deviation(exact(result), reference).agrees, scale
    assert not deviation(exact(result * np.float32(1 + 1e-4)), reference).agrees


@pytest.mark.parametrize(("body", "shapes"), CASES, ids=[body[-40:] for body, _ in CASES])
def test_an_incoming_error_is_passed_on(build, draw, body, shapes):
    inputs = [np.asarray(draw(*shape), np.float64) for shape in shapes]
    fragment = build(body, [x.astype("f") for x in inputs])
    moved = [x + 1e-3 * np.tanh(draw(*x.shape) / 2) for x in inputs]
    (found,) = evaluate(fragment, [*map(exact, moved)], native=False)
    (expected,) = evaluate(fragment, [Bounded(x, np.full(x.shape, 1e-3)) for x in inputs], native=False)
    assert deviation(found, expected).agrees


@pytest.mark.parametrize(("op", "gates"), [("LSTM<", 4), ("GRU<", 3), ("GRU<linear_before_reset=1,", 3), ("RNN<", 1)])
def test_recurrences_stay_tight_over_hundreds_of_steps(build, draw, op, gates):
    weights = [draw(2, 32 * gates, 16, scale=0.2), draw(2, 32 * gates, 32, scale=0.1), draw(2, 64 * gates, scale=0.1)]
    inputs = [draw(300, 2, 16), *weights]
    fragment = build(f'y, h = {op} hidden_size=32, direction="bidirectional">(a, b, c, d)', inputs, "y, h")
    references = evaluate(fragment, [*map(exact, inputs)], native=True)
    for result, reference in zip(run_fragment(fragment, inputs), references, strict=True):
        assert deviation(exact(result), reference).excess < 0.5
        assert not deviation(exact(result * np.float32(1 + 1e-4)), reference).agrees


@pytest.mark.parametrize("fill", [-np.inf, -1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("native", [True, False])
def test_a_mask_leaves_softmax_tight(build, draw, fill, native):
    inputs = [draw(8, 8), np.triu(np.full((8, 8), fill, "f"), 1)]
    fragment = build("s = Add(a, b) y = Softmax(s)", inputs)
    (reference,) = evaluate(fragment, [*map(exact, inputs)], native=native)
    assert reference.error.max() < 5e-6
    assert deviation(exact(run_fragment(fragment, inputs)[0]), reference).agrees


def test_a_sequential_sum_of_a_flat_map_is_rounding(build):
    x = np.full((1, 1, 224, 224), 0.7, "f")
    (reference,) = evaluate(build("y = GlobalAveragePool(a)", [x]), [exact(x)], native=True)
    sequential = np.cumsum(x, dtype="f")[-1] / np.float32(x.size)
    assert abs(sequential / 0.7 - 1) > 1e-4
    assert deviation(exact(sequential.reshape(1, 1, 1, 1)), reference).excess <= 0.5


def test_results_overflow_and_underflow_as_their_dtype_does(build):
    x = np.array([100, -200, 1], "f")
    (y,) = evaluate(build("y = Exp(a)", [x]), [exact(x)], native=False)
    assert y.value.tolist() == [np.inf, 0, np.e]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_the_bound_follows_the_dtype(build, draw, dtype):
    a, b = draw(8, 300).astype(dtype), draw(300, 8).astype(dtype)
    (reference,) = evaluate(build("y = MatMul(a, b)", [a, b]), [exact(a), exact(b)], native=True)
    honest = (a.astype("d") @ b.astype("d")).astype(dtype).astype("d")
    assert deviation(exact(honest), reference).agrees
    assert not deviation(exact(honest * (1 + 200 * float(ml_dtypes.finfo(dtype).eps))), reference).agrees


def test_a_huge_weight_is_not_widened(build, draw):
    a, b = draw(2, 2100), draw(2100, 2100)
    fragment = build("y = Gemm<transB=1>(a, b)", [a, b])
    assert exact(b).value is b
    (reference,) = evaluate(fragment, [exact(a), exact(b)], native=True)
    assert deviation(exact(a @ b.T), reference).agrees


@pytest.mark.parametrize("radius", [1e-6, 0.3, 40.0])
def test_softmax_of_many_rows_carries_the_incoming_error(build, draw, radius):
    x = draw(3, 70, 200)
    error = np.full(x.shape, radius)
    [found] = evaluate(build("y = Softmax<axis=1>(a)", [x]), [Bounded(x.astype(float), error)], native=False)
    # The worst case for one share: its own score moves one way, and all others the other way.
    moved = [
        scipy.special.softmax(x + sign * (error - 2 * error * (np.arange(70) > 0)[:, None]), 1) for sign in (1, -1)
    ]
    assert np.allclose(found.value, scipy.special.softmax(x.astype(float), 1))
    assert np.allclose(found.error[:, 0], np.abs(np.array(moved) - found.value).max(0)[:, 0], rtol=0.2, atol=0)
