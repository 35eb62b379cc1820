"""Models that an ordinary run suits, and that a careless recording would break."""

import numpy as np
import paddle
import torch
from paddle.distributed.fleet.utils import recompute

import onnxdiff
from onnxdiff.recording.export import _MOST_EXPORTS_OF_A_LINE
from onnxdiff.reference.runtime import run_fragment


class ReadOnly(dict):
    def refuse(self, *args, **kwargs):
        raise TypeError("this is read-only")

    __setitem__ = __delitem__ = pop = update = clear = refuse


def test_a_read_only_config_is_not_written_to(run, layer, x):
    capture = run(layer(lambda s, x: x * s.config["scale"], config=ReadOnly(scale=2)), x).capture
    np.testing.assert_array_equal(capture.tensors[capture.outputs[""]], 2 * x)


def test_state_that_starts_as_none_is_none_again(run, layer, x):
    def accumulate(s, x):
        s.total = x + 0 if s.total is None else s.total + x
        return s.total

    for model in (layer(accumulate, total=None), buffered := layer(accumulate)):
        buffered.register_buffer("total", None)
        capture = run(model, x).capture
        np.testing.assert_array_equal(capture.tensors[capture.outputs[""]], x)
        assert model.total is None


def test_a_loop_over_elements_is_not_exported_one_by_one(run, layer, x):
    def fill(_, x):
        table = torch.zeros(12, 4)
        for row, column in np.ndindex(12, 4):
            table[row, column] = row - column / 2
        return table @ x.T

    capture = run(layer(fill), x).capture
    written = [call for call in capture.calls if call.fragment]
    assert len(written) == 48 - _MOST_EXPORTS_OF_A_LINE
    for call in written:
        [result] = run_fragment(call.fragment, [capture.tensors[name] for name in call.inputs])
        np.testing.assert_array_equal(result, capture.tensors[call.outputs[0]])


def test_paddles_recompute_hides_no_weights(x):
    a, b = paddle.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    calls = (lambda model, x: recompute(model, x, use_reentrant=False), None)
    report = onnxdiff.compare(a, b, x, sync_weights=True, backward=True, call_model=calls)
    assert report.verdict == "match" and not any(report.coverage.unpaired_parameters.values()), report
