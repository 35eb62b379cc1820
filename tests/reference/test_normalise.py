import pickle

import numpy as np
import onnx.parser
import pytest

from onnxdiff.errors import NotEvaluable
from onnxdiff.reference.evaluate import move
from onnxdiff.reference.normalise import normalise
from onnxdiff.reference.runtime import run_fragment

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
HEADER = '<ir_version: 10, opset_import: ["": 18, "local": 1]>'


def test_two_spellings_get_the_same_bytes(build):
    plain = build("y = LeakyRelu<alpha=0.01>(a)", [X])
    padded = build(
        """one = Constant<value_int=1>() k = CastLike(one, a) m = Mul(k, a) s = Shape(m) r = Reshape(m, s)
        dead = Exp(r) d, unused = Dropout(r) l = LeakyRelu(d) y = Identity(l)""",
        [X],
    )
    assert padded == plain == pickle.loads(pickle.dumps(plain))


def test_a_constant_branch_is_taken(build):
    fragment = build(
        """n = Size(a) k = Constant<value_int=24>() c = Equal(n, k)
        y = If(c) <then_branch = t () => (float[2,3,4] p) { p = Relu(a) },
                   else_branch = e () => (float[2,3,4] q) { q = Neg(a) }>""",
        [X],
    )
    assert fragment.op_types == ("Relu",)


def test_functions_are_inlined_and_outputs_adapted():
    model = onnx.parser.parse_model(
        HEADER + "g (float[4] x) => (float[1] m, int64 i) { m = local.f(x) i = ArgMax<keepdims=0>(x) }"
        '<domain: "local", opset_import: ["": 18]> f (p) => (q) { q = ReduceMean(p) }'
    )
    fragment = normalise(model, [((4,), "float32")], [((), "float32"), ((), "int32")])
    mean, index = run_fragment(fragment, [X[0, 0]])
    assert (mean.shape, mean, index.dtype, index) == ((), 1.5, np.int32, 3)


def test_a_huge_constant_stays_a_recipe(build):
    fragment = build("s = Shape(a) z = ConstantOfShape<value=float[1]{2}>(s) y = Add(a, z)", [np.ones((500, 500), "f")])
    assert len(fragment.data) < 1000


@pytest.mark.parametrize("graph", ["g (x, z) => (y) { y = Relu(x) }", "g (x) => (y) { y = Relu(nothing) }"])
def test_an_unusable_model_is_refused(graph):
    with pytest.raises(NotEvaluable):
        normalise(onnx.parser.parse_model(HEADER + graph), [((4,), "float32")], [((4,), "float32")])


def test_the_runtime_refuses_other_shapes_in_silence(build, capfd):
    fragment = build("y = Relu(a)", [X])
    for wrong in (X[0], X.astype(np.int8)):
        with pytest.raises(NotEvaluable):
            run_fragment(fragment, [wrong])
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "body",
    [
        "y = Identity(a)",
        "t = Transpose<perm=[2,0,1]>(a) y = Flatten<axis=-1>(t)",
        "p, q = Split<axis=1, num_outputs=2>(a) y = Concat<axis=1>(q, p)",
        "i = Constant<value_ints=[2,0]>() y = Gather<axis=2>(a, i)",
        "s = SplitToSequence<axis=1, keepdims=0>(a) i = Constant<value_int=-1>() y = SequenceAt(s, i)",
        "m = Constant<value_ints=[-1]>() e = Constant<value_ints=[-99]>() y = Slice(a, m, e, m, m)",
        's = Constant<value_ints=[1,4,3,2]>() r = Reshape(a, s) y = DepthToSpace<blocksize=2, mode="CRD">(r)',
        "s = Constant<value_ints=[1,3,2,4]>() r = Reshape(a, s) y = SpaceToDepth<blocksize=2>(r)",
    ],
)
def test_moves_apply_to_integers(build, body):
    fragment = build(body, [X])
    (moved,) = move(fragment, [X.astype(np.int32)])
    assert moved.dtype == np.int32
    np.testing.assert_array_equal(moved, run_fragment(fragment, [X])[0])


@pytest.mark.parametrize(
    "body", ["y = Neg(a)", "y = Gather(a, b)", "c = Constant<value_ints=[1]>() y = Concat<axis=0>(b, c)"]
)
def test_computing_is_not_moving(build, body):
    assert not build(body, [X, np.array([0])]).moves_only
