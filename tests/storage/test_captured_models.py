import pickle
import subprocess
import sys

import numpy as np
import paddle
import pytest
import torch
from ported_models import paddle_model, torch_model
from typer.testing import CliRunner

import onnxdiff
from onnxdiff.cli import app
from onnxdiff.commands.api import capture
from onnxdiff.commands.record import record
from onnxdiff.core.mode import Mode
from onnxdiff.errors import OnnxdiffError
from onnxdiff.sides.capture_side import StoredSide, inputs_of
from onnxdiff.sides.opening import open_sides
from onnxdiff.sides.subject import Subject
from onnxdiff.storage.reading import read_capture

BATCHES = np.random.default_rng(0).standard_normal((4, 8, 6)).astype(np.float32)


def train(model, rate=0.05, batches=BATCHES):
    """Two calls before each backward pass, and two backward passes before each step."""
    in_torch = isinstance(model, torch.nn.Module)
    optimizer = (
        torch.optim.SGD(model.parameters(), rate) if in_torch else paddle.optimizer.SGD(rate, model.parameters())
    )
    seen = []
    for index, batch in enumerate(batches):
        x = torch.tensor(batch) if in_torch else paddle.to_tensor(batch)
        loss = (model(x) * model(x + 1)).mean()
        loss.backward()
        seen += [loss, *(parameter.grad for parameter in model.parameters() if parameter.grad is not None)]
        seen = [each if isinstance(each, np.ndarray) else np.array(each.detach().numpy()) for each in seen]
        if index % 2:
            optimizer.step()
            optimizer.zero_grad() if in_torch else optimizer.clear_grad()
    return [*seen, *(tensor.numpy() for tensor in model.state_dict().values())]


def test_two_captures_give_the_live_findings_with_no_framework(tmp_path):
    a, b = paddle_model(0.2), torch_model()
    b[2].weight.data[1, 2] += 0.5
    live = onnxdiff.compare(a, b, BATCHES[0])
    script = """
import sys
import onnxdiff
report = onnxdiff.compare(*sys.argv[1:])
assert not {"torch", "paddle"} & sys.modules.keys()
print([(each.cause, each.a, each.b, each.message) for each in report.findings])
"""
    folders = capture(a, BATCHES[0], tmp_path / "a"), capture(b, BATCHES[0], tmp_path / "b")
    stored = subprocess.check_output([sys.executable, "-c", script, *folders], text=True)
    assert [finding.cause for finding in live.findings] == ["definition", "weights"]
    assert stored.strip() == str([(each.cause, each.a, each.b, each.message) for each in live.findings])


def test_a_live_model_takes_a_captures_inputs_and_weights(tmp_path, compared):
    stored = read_capture(capture(torch_model(), BATCHES[0], tmp_path / "b"))
    model = paddle_model()
    model[0].weight.set_value(model[0].weight * 2)
    with open_sides({"a": Subject(model)}, inputs_of(stored)) as (live,):
        assert compared(live, StoredSide(stored)).verdict == "mismatch"
        assert compared(live, StoredSide(stored), sync_weights=True).verdict == "match"


def test_train_mode_judges_the_statistics_and_the_gradients(tmp_path, compared):
    def stored(name, momentum, **options):
        model = torch.nn.BatchNorm1d(6, momentum=momentum)
        return StoredSide(read_capture(capture(model, BATCHES[0], tmp_path / name, train=True, **options)))

    a, b = stored("a", 0.1), stored("b", 0.2)
    assert [(each.cause, each.phase) for each in compared(a, b, mode=Mode(train=True)).findings] == [
        ("definition", "state")
    ]
    c = stored("c", 0.1, backward=True, label=BATCHES[1], loss=torch.nn.functional.mse_loss)
    assert compared(c, c, mode=Mode(train=True)).verdict == "match"


def test_the_command_writes_a_capture(tmp_path):
    (tmp_path / "net.py").write_text("import paddle\ndef build(): return paddle.nn.Linear(6, 6)\n")
    np.save(tmp_path / "x.npy", BATCHES[0])
    command = ["capture", str(tmp_path / "net.py"), "--input", str(tmp_path / "x.npy"), "--output"]
    assert CliRunner().invoke(app, [*command, str(tmp_path)]).exit_code == 2
    assert CliRunner().invoke(app, [*command, str(tmp_path / "out")]).exit_code == 0
    assert [call.place.op for call in read_capture(tmp_path / "out").capture.calls] == ["paddle.nn.Linear"]


@pytest.mark.parametrize("framework", [torch, paddle], ids=["torch", "paddle"])
def test_recording_changes_nothing_in_training(framework, tmp_path):
    nn, seed = framework.nn, torch.manual_seed if framework is torch else paddle.seed
    norm = nn.BatchNorm1d if framework is torch else nn.BatchNorm1D

    def build():
        seed(0)
        model = nn.Sequential(nn.Linear(6, 6), norm(6), nn.Dropout(0.5), norm(6))
        model[3].eval()
        model.own = np.random.default_rng(0)
        model.register_forward_pre_hook(lambda layer, args: (args[0] * float(layer.own.integers(1, 3)),))
        return model

    plain = [*train(build(), batches=BATCHES[:2]), framework.rand([3]).numpy()]
    with record(model := build(), tmp_path, every=3):
        recorded = [*train(model, batches=BATCHES[:2]), framework.rand([3]).numpy()]
    assert all(np.array_equal(x, y) for x, y in zip(plain, recorded, strict=True))
    assert [layer.training for layer in model.children()] == [True, True, True, False]
    assert "__call__" not in vars(type(model))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-000000", "step-000003"]
    stored = read_capture(tmp_path / "step-000003")
    assert (stored.options.train, stored.options.step) == (True, 3)
    assert any(call.random for call in stored.capture.calls)
    assert {name.partition(".")[0] for name in stored.capture.state} == {"1"}


def test_recording_leaves_a_model_picklable_and_warns_of_no_call(tmp_path):
    with pytest.warns(UserWarning, match="stored nothing"), record(model := torch_model(), tmp_path):
        assert pickle.loads(pickle.dumps(model))(torch.ones(6)).shape == (6,)


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    def run(model, **options):
        with record(model, folder := tmp_path_factory.mktemp("series"), every=4):
            train(model, **options)
        return folder

    return run


@pytest.fixture(scope="module")
def reference(series):
    return series(torch_model())


def test_equal_loops_match(series, reference):
    report = onnxdiff.compare(series(paddle_model(), rate=0.05), reference)
    assert (report.verdict, report.coverage.judged) == ("match", 6)
    assert {note.cause for note in report.notes} <= {"rounding"}


def test_a_fault_is_said_once(series, reference):
    (finding,) = onnxdiff.compare(series(paddle_model(0.2)), reference).findings
    assert (finding.cause, finding.a.module) == ("definition", "1")
    assert finding.message.endswith("Seen in every step.")


def test_another_learning_rate_is_named(series, reference):
    report = onnxdiff.compare(series(paddle_model(), rate=0.06), reference)
    (finding,) = report.findings
    assert finding.phase == "step" and "learning_rate=0.06" in finding.message and "lr=0.05" in finding.message
    assert any("of their size apart" in note.message for note in report.notes)


def test_series_on_other_batches_and_used_folders_are_refused(series, reference):
    with pytest.raises(OnnxdiffError, match="different inputs"):
        onnxdiff.compare(series(torch_model(), batches=BATCHES[::-1]), reference)
    with pytest.raises(OnnxdiffError, match="holds steps already"), record(torch_model(), reference):
        pass
