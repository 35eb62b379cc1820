"""An index out of range never reaches a GPU, and a device that breaks all the same is noticed."""

import numpy as np
import paddle
import pytest
from kits import PADDLE, TORCH, weight
from simulated_gpu import SimulatedGpu
from torch_models import opened

import onnxdiff
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.program import BackwardPass, Program
from onnxdiff.errors import NotEvaluable
from onnxdiff.sides.variant import Variant

IDS = np.array([0, 3, 1])
CUSTOM_LOOKUP = """\
import paddle
from simulated_gpu import SimulatedGpu

SimulatedGpu(setattr)

class Lookup(paddle.autograd.PyLayer):
    forward = staticmethod(lambda context, ids: paddle.nn.functional.one_hot(ids, 4))
    backward = staticmethod(lambda context, gradient: None)

class Net(paddle.nn.Layer):
    def forward(self, ids):
        return Lookup.apply(Lookup.apply(ids).argmax(-1))
"""


class Lookup(paddle.autograd.PyLayer):
    """Custom code is not tried on the CPU, so a bad index reaches the device."""

    forward = staticmethod(lambda context, ids: PADDLE.F.one_hot(ids, 4))
    backward = staticmethod(lambda context, gradient: None)


@pytest.fixture
def gpu(monkeypatch):
    return SimulatedGpu(monkeypatch.setattr)


def test_the_search_for_a_fix_makes_no_index_out_of_range(gpu):
    port = PADDLE.block(lambda s, x, y: PADDLE.F.cross_entropy(x, y, reduction="sum"))
    reference = TORCH.block(lambda s, x, y: TORCH.F.cross_entropy(x, y, reduction="sum", label_smoothing=0.1))
    [finding] = onnxdiff.compare(port, reference, (weight("logits", 3, 4), np.array([0, -100, 2]))).findings
    assert "label_smoothing" in finding.message and not gpu.broken


def test_a_replay_and_a_backward_pass_refuse_a_row_that_the_table_lacks(gpu, no_export):
    model = PADDLE.block(lambda s, ids: PADDLE.F.embedding(ids, s.table), table=weight("table", 4, 2))
    with opened(model, IDS) as (side, evaluator):
        [call], table = evaluator.capture.calls, evaluator.capture.tensors["table"]
        with pytest.raises(NotEvaluable, match="embedding"):
            side.replay(0, [IDS + 1, table])
        leaves = dict(zip(call.inputs, (IDS + 1, table), strict=True))
        backward = BackwardPass.of(Program.of([call], call.outputs), leaves.get, "table".__eq__, [table[:3]])
        with pytest.raises(NotEvaluable, match="embedding"):
            side.differentiate(backward)
        np.testing.assert_array_equal(side.replay(0, [IDS[::-1], table])[0], table[IDS[::-1]])


def test_a_replay_refuses_a_probability_above_one(gpu, no_export):
    p = np.full(3, 0.5, "float32")
    with opened(PADDLE.block(lambda s, p: PADDLE.F.binary_cross_entropy(p, p)), p) as (side, _):
        with pytest.raises(NotEvaluable):
            side.replay(0, [p * 3, p])
        assert not gpu.broken


def test_an_input_that_is_too_long_for_a_table_is_refused(gpu, no_export):
    def run(s, ids):
        return PADDLE.F.embedding(paddle.arange(len(ids)), s.positions)

    with opened(PADDLE.block(run, positions=weight("positions", 4, 2)), IDS) as (side, _):
        with pytest.raises(NotEvaluable, match="embedding"):
            side.trace_variant(Variant(Inputs((np.tile(IDS, 2),))))
        assert side.trace_variant(Variant(Inputs((IDS[:2],)))).calls and not gpu.broken


def swallowing(side):
    """A job that takes a failed call for harmless."""
    with pytest.raises(NotEvaluable):
        side.recording.replay(0, [IDS + 1])


@pytest.mark.parametrize("ask", [lambda x: x.replay(0, [IDS + 1]), lambda x: x.perform(swallowing, "trying")])
def test_a_live_model_stops_clearly_after_a_device_error(gpu, no_export, ask):
    stopped = pytest.raises(onnxdiff.OnnxdiffError, match=r"A kernel failed on cuda:0(.|\n)*Start Python again")
    with stopped, opened(PADDLE.block(lambda s, ids: Lookup.apply(ids)), IDS) as (side, _):
        ask(side)


def test_a_worker_is_replaced_after_a_device_error(tmp_path):
    (tmp_path / "lookup.py").write_text(CUSTOM_LOOKUP)
    with opened(tmp_path / "lookup.py", IDS) as (side, _):
        with pytest.raises(NotEvaluable, match="met a device error while replaying Lookup"):
            side.replay(0, [IDS + 1])
        np.testing.assert_array_equal(side.replay(2, [IDS])[0], np.eye(4)[IDS])
