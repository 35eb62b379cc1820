"""The calls of a loop whose sizes grow share a few exports."""

from collections import Counter

import pytest
import torch

from onnxdiff.evaluation.audit import audit_capture
from onnxdiff.recording import export
from onnxdiff_torch.adapter import TorchConverter


class Counting(TorchConverter):
    def __init__(self):
        super().__init__()
        self.exports = Counter()

    def export(self, examples):
        self.exports.update(example.operation.name.rpartition(".")[2] for example in examples)
        return super().export(examples)


def growing(_, x):
    cache = x
    for _ in range(7):
        cache = torch.cat([cache, x[:1]])
        last = cache.reshape(2, len(cache), 2).softmax(1)[:, 1 : len(cache) - 1]
    return last


def test_the_fragments_are_those_of_the_exporter(run, layer, x, monkeypatch, tmp_path):
    shared = run(layer(growing), x, converter=(sharing := Counting())).capture
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    monkeypatch.setattr(export, "find_series", lambda *_: [])
    alone = run(layer(growing), x, converter=(plain := Counting())).capture
    assert [call.fragment.data for call in shared.calls] == [call.fragment.data for call in alone.calls]
    assert (sharing.exports["cat"], sharing.exports["reshape"], sharing.exports["softmax"]) == (4, 4, 4)
    assert plain.exports["cat"] == 7


@pytest.mark.parametrize(
    "step",
    [
        pytest.param(lambda x, n: x * n, id="a float constant"),
        pytest.param(lambda x, n: x[0, 0] + torch.arange(n), id="a table"),
        # At 1, 5 and 9 the shift is 1, so these three lie on a line that the others leave.
        pytest.param(lambda x, n: x.roll(n, 1), id="a remainder"),
    ],
)
def test_calls_that_follow_no_line_get_right_fragments(run, layer, x, step):
    recording = run(layer(lambda _, x: [step(x, n) for n in range(1, 10)]), x, converter=TorchConverter())
    assert {audit.result for audit in audit_capture(recording.capture, recording.replay)} == {"clean"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_operands_that_hide_a_wrong_guess_leave_none_in_the_cache(run, layer, dtype):
    model = layer(lambda _, x: [x.roll(n, 1) for n in range(1, 10)])
    run(model, torch.zeros(2, 4, dtype=dtype), converter=TorchConverter())
    recording = run(model, torch.arange(8, dtype=dtype).reshape(2, 4), converter=TorchConverter())
    assert {audit.result for audit in audit_capture(recording.capture, recording.replay)} == {"clean"}
