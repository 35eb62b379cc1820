"""Training checkpoints as people have them. Each is converted for Paddle, and loaded into a fresh torch model."""

import argparse
import collections
import enum
import re
from pathlib import Path

import numpy as np
import paddle
import pytest
import torch
import torch.utils.serialization
from torch import nn
from typer.testing import CliRunner

import onnxdiff
from onnxdiff.cli import app
from onnxdiff.storage.checkpoint_names import is_pretrained

X = np.random.default_rng(0).standard_normal((4, 3), "float32")
# As the first release wrote it.
MAP = """\
format = 1
rule = [
    {to = "0.weight", from = ["0.weight"], shapes = [[5, 3]], transform = "x.T"},
    {to = "0.bias", from = ["0.bias"], shapes = [[5]]},
    {to = "2.weight", from = ["2.weight"], shapes = [[2, 5]], transform = "x.T"},
    {to = "2.bias", from = ["2.bias"], shapes = [[2]]},
]
"""


class Settings(dict):
    pass


class Stage(enum.Enum):
    FIT = 1


def network():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))


TRAINED, OTHER = network(), network()
STATE, EXPECTED = TRAINED.state_dict(), TRAINED(torch.tensor(X)).detach().numpy()


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("map.toml").write_text(MAP)


def under(prefix, model=TRAINED):
    return {prefix + key: tensor for key, tensor in model.state_dict().items()}


def training_state():
    optimizer = torch.optim.Adam((model := network()).parameters())
    model(torch.tensor(X)).sum().backward()
    optimizer.step()
    config = argparse.Namespace(output=Path("runs"), stage=Stage.FIT, activation=torch.relu, layers=range(2))
    config.parent = config
    return {
        "optimizer": optimizer.state_dict(),
        "lr_scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3]).state_dict(),
        "args": config,
        "history": [collections.deque([1.0]), collections.defaultdict(list, loss=[np.float32(1)]), {"stem"}],
        "classes": np.array(["cat", "dog"]),
        "best": np.float64(0.9),
        "version": torch.__version__,
    }


def convert(checkpoint, *flags):
    result = CliRunner().invoke(app, ["convert", checkpoint, "--map", "map.toml", "--output", "a.pdparams", *flags])
    assert Path("a.pdparams").exists() == (result.exit_code == 0)
    return " ".join(result.output.split())


def assert_is_read(checkpoint, key=None):
    said = convert(checkpoint, *(["--checkpoint-key", key] if key else []))
    assert "Wrote 4 tensors" in said
    port = paddle.nn.Sequential(paddle.nn.Linear(3, 5), paddle.nn.Tanh(), paddle.nn.Linear(5, 2))
    assert port.set_state_dict(paddle.load("a.pdparams")) == ([], [])
    np.testing.assert_allclose(port(paddle.to_tensor(X)).numpy(), EXPECTED, atol=1e-6)
    report = onnxdiff.compare(network(), TRAINED, X, weights_a=checkpoint, checkpoint_key=key)
    assert report.verdict == "match", report
    return said


ONE_SET = {
    "training state": lambda: {"model": STATE, **training_state()},
    "flat, with training state": lambda: {**STATE, **training_state()},
    "a kind of dict": lambda: Settings(weights=Settings(STATE)),
    "data parallel": lambda: under("module."),
    "DeepSpeed": lambda: {"module": STATE, "loss": torch.ones(())},
    "compiled and parallel": lambda: under("module._orig_mod."),
    "a compiled block": lambda: {key.replace("2.", "2._orig_mod."): x for key, x in STATE.items()},
    "Lightning": lambda: {"state_dict": {**under("net."), "criterion.weight": torch.ones(2)}},
    "only an average": lambda: {"params_ema": STATE},
    "the whole model": lambda: {"model": TRAINED},
}


@pytest.mark.parametrize("name", ONE_SET)
def test_one_set_of_weights_is_found(name):
    torch.save(ONE_SET[name](), "b.pt")
    assert ("leaves out" in assert_is_read("b.pt")) == (name in ("DeepSpeed", "Lightning"))


TWO_SETS = [
    ({"state_dict": under("", OTHER), "state_dict_ema": STATE}, "state_dict", "state_dict_ema"),
    ({"student": under("", OTHER), "teacher": STATE}, "student", "teacher"),
    ({"state_dict": under("model.", OTHER) | under("ema.module.")}, "state_dict.model", "ema"),
    ({"model": STATE, "ema": {"model": OTHER}}, "ema.model", "model"),
    ({"model": STATE, "ema": {"shadow_params": [*OTHER.parameters()]}}, "ema", "model"),
    ({**STATE, "model_ema.0weight": OTHER[0].weight}, "model_ema", "."),
]


@pytest.mark.parametrize(("saved", "other", "key"), TWO_SETS)
def test_two_sets_are_named_and_the_key_chooses(saved, other, key):
    torch.save(saved, "b.pt")
    assert re.search(f"2 sets of weights: (?=.*'{other}')(?=.*{key}).*--checkpoint-key", convert("b.pt"))
    with pytest.raises(onnxdiff.OnnxdiffError, match="2 sets of weights"):
        onnxdiff.compare(network(), network(), X, weights_b="b.pt")
    assert "no tensors under best" in convert("b.pt", "--checkpoint-key", "best")
    assert_is_read("b.pt", key)


def test_of_two_files_the_key_is_for_the_one_that_has_it():
    torch.save({"params": OTHER.state_dict(), "params_ema": STATE}, "b.pt")
    torch.save(STATE, "a.pt")
    files = {"weights_a": "a.pt", "weights_b": "b.pt"}
    assert onnxdiff.compare(network(), network(), X, checkpoint_key="params_ema", **files).verdict == "match"
    with pytest.raises(onnxdiff.OnnxdiffError, match="no tensors under ema"):
        onnxdiff.compare(network(), network(), X, checkpoint_key="ema", **files)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "upscaler.pth"])
def test_a_trainers_folder(name):
    Path("run").mkdir()
    for extra in ("optimizer.pt", "scheduler.pt", "rng_state_0.pth", "training_args.bin"):
        torch.save(training_state(), f"run/{extra}")
    torch.save(STATE, f"run/{name}")
    assert_is_read("run")
    Path("a.pdparams").unlink()
    torch.save(OTHER.state_dict(), "run/model_ema.pt")
    assert re.search(f"holds both (?=.*{name})(?=.*model_ema.pt)", convert("run"))


@pytest.mark.parametrize("names", [("pytorch_model.bin", "model_state.pdparams"), ("net.pt", "net.pdparams")])
def test_a_folder_with_both_frameworks_files_is_refused(names):
    Path("run").mkdir()
    Path("run/config.json").write_text("{}", "utf-8")
    torch.save(STATE, f"run/{names[0]}")
    paddle.save({key: x.numpy().T for key, x in STATE.items()}, f"run/{names[1]}")
    with pytest.raises(onnxdiff.OnnxdiffError, match=f"holds both (?=.*{names[0]})(?=.*{names[1]})"):
        onnxdiff.compare(network(), network(), X, weights_b="run")
    assert onnxdiff.compare(TRAINED, network(), X, weights_b=f"run/{names[0]}").verdict == "match"
    assert is_pretrained(Path("run", names[0])) == (names[0] == "pytorch_model.bin")


def test_a_folder_with_one_shard_is_refused():
    Path("run").mkdir()
    torch.save(STATE, "run/pytorch_model-00001-of-00002.bin")
    assert "only one shard" in convert("run")


def test_a_partial_load_is_no_match_and_is_not_saved_unless_ignored():
    torch.save({key: x for key, x in STATE.items() if key[0] == "0"}, "b.pt")

    def compare(**options):
        return onnxdiff.compare(network(), network(), X, weights_b="b.pt", sync_weights=True, **options)

    report = compare()
    assert report.verdict == "inconclusive" and "--ignore 2" in str(report), report
    with pytest.raises(onnxdiff.OnnxdiffError, match=r"no value for 2 trained weights of b: 2\.weight, 2\.bias"):
        compare(save_weights="a.pt")
    assert not Path("a.pt").exists()
    assert compare(save_weights="a.pt", ignore="2").verdict == "match"
    assert torch.equal(torch.load("a.pt")["0.weight"], STATE["0.weight"])


@pytest.mark.parametrize(("lost", "verdict"), [("num_batches_tracked", "match"), ("running_var", "inconclusive")])
def test_a_statistic_is_trained_and_a_counter_is_not(lost, verdict):
    model = nn.BatchNorm1d(3)
    torch.save({key: x for key, x in model.state_dict().items() if key != lost}, "b.pt")
    assert onnxdiff.compare(model, model, X, weights_b="b.pt").verdict == verdict


def test_a_damaged_file_is_refused_and_changes_no_weight():
    torch.save(STATE, path := Path("b.pt"))
    whole, last = path.read_bytes(), STATE["2.bias"].numpy().tobytes()
    for damaged in (whole.replace(b"0.bias", b"0.bia5"), whole.replace(last, bytes(len(last)))):
        path.write_bytes(damaged)
        assert "checksum" in convert("b.pt")
    before = (model := network())[0].weight.clone()
    with pytest.raises(onnxdiff.OnnxdiffError, match="checksum"):
        onnxdiff.compare(model, TRAINED, X, weights_a=path)
    assert torch.equal(model[0].weight, before)


def test_a_file_saved_without_checksums_is_read():
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(STATE, "b.pt")
    assert_is_read("b.pt")


@pytest.mark.parametrize(
    ("changed", "says"),
    [(torch.eye(3), "differ in"), (torch.eye(3).to_sparse(), "cannot be read"), (torch.eye(3).char(), "as int8")],
)
def test_a_weight_that_cannot_serve_is_refused(changed, says):
    tied = nn.Sequential(*[nn.Linear(3, 3)] * 2)
    torch.save({**tied.state_dict(), "1.weight": changed}, "b.pt")
    with pytest.raises(onnxdiff.OnnxdiffError, match=says):
        onnxdiff.compare(tied, tied, X, weights_b="b.pt")
