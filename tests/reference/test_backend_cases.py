"""The node cases that the onnx package ships, through the float64 evaluator. Each result must be within its bound."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnxdiff.core import protos
from onnxdiff.errors import NotEvaluable
from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.deviation import deviation
from onnxdiff.reference.evaluate import evaluate
from onnxdiff.reference.normalise import normalise
from onnxdiff.reference.runtime import run_fragment

CASES = Path(onnx.__file__).parent / "backend/test/data/node"
FOUR_DECIMALS = ("test_gridsample_bicubic", "test_roialign_aligned")
"""Their expected values were typed in."""
AS_ONNX_RUNTIME = (
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_maxunpool_export_with_output_shape",
    "test_qlinearmatmul_2D_int8",
    "test_qlinearmatmul_3D_int8",
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
)
"""ONNX Runtime departs from the stored result too, and we must agree with it."""
OTHER_EPSILON = "test_adam_multiple"
"""Its result was made with an epsilon of 0.01, which its node does not carry."""
READ_AS_INT8 = "test_quantizelinear_int4"
"""A 4-bit zero point is read as an 8-bit one, so the node no longer saturates at 4 bits."""
REFUSED = ("bernoulli", "training_dropout", "max_empty_set", "min_empty_set", "float8", "e4m3", "e5m2", "int4")


def arrays(folder, kind, declared):
    found = [protos.to_array(onnx.load_tensor(folder / f"{kind}_{at}.pb")) for at in range(len(declared))]
    # The files hold bfloat16 as uint16.
    halved = [value.type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16 for value in declared]
    return [x.view(ml_dtypes.bfloat16) if flag else x for x, flag in zip(found, halved, strict=True)]


def agrees(name, model):
    data, graph = CASES / name / "test_data_set_0", model.graph
    inputs, expected = arrays(data, "input", graph.input), arrays(data, "output", graph.output)
    if name == OTHER_EPSILON:
        graph.node[0].attribute.append(onnx.helper.make_attribute("epsilon", 0.01))
    fragment = normalise(model, *([(x.shape, x.dtype.name) for x in each] for each in (inputs, expected)))
    results = evaluate(fragment, [*map(exact, inputs)], native=True)
    if name.startswith(AS_ONNX_RUNTIME):
        expected = run_fragment(fragment, inputs)
    stored = [exact(x) for x in expected]
    if name.startswith(FOUR_DECIMALS):
        stored = [Bounded(x.value, np.full(x.shape, 1e-4)) for x in stored]
    if "castlike_FLOAT_to_BFLOAT16" in name or "cast_FLOAT_to_BFLOAT16" in name:  # These truncate, and kernels round.
        stored = [Bounded(x.value, np.nan_to_num(np.abs(x.value), posinf=0) / 128) for x in stored]
    return all(deviation(*pair).agrees for pair in zip(stored, results, strict=True))


@pytest.mark.skipif(onnx.__version__ != "1.17.0", reason="the exceptions above are those of this release's cases")
def test_each_case_of_tensors_agrees_or_is_refused_for_a_known_reason():
    outcomes = {}
    for folder in sorted(CASES.iterdir()):
        model = onnx.load(folder / "model.onnx")
        kinds = {value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)}
        if kinds.isdisjoint({onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING}):
            try:
                outcomes[folder.name] = "agrees" if agrees(folder.name, model) else "differs"
            except (NotEvaluable, ValueError) as error:
                outcomes[folder.name] = "refused" if any(x in folder.name.lower() for x in REFUSED) else str(error)
    assert {x: found for x, found in outcomes.items() if found not in ("agrees", "refused")} == {
        READ_AS_INT8: "differs"
    }
    assert (len(outcomes), list(outcomes.values()).count("agrees")) == (1227, 1162)
