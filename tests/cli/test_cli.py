import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from onnxdiff.cli import app
from onnxdiff.commands import skeleton
from onnxdiff.core.files import replacing
from onnxdiff.core.result import Result

ROOT = Path(__file__).parents[2]
PAIR = ["compare", "model_paddle", "model_torch", "--input", "x.npy"]


@pytest.fixture(autouse=True)
def port(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples/port", tmp_path / "my 模型"))


@pytest.fixture
def started(monkeypatch):
    """The comparisons that the command has started, for the tests of what happens before and after one."""
    comparisons = []

    def run(comparison, policy):
        comparisons.append(comparison)
        return Result()

    monkeypatch.setattr(skeleton, "_run", run)
    return comparisons


def onnxdiff(*arguments, **environment):
    command = [sys.executable, "-m", "onnxdiff", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environment})


def test_the_readmes_command_finds_the_three_faults():
    [command] = [line for line in (ROOT / "README.md").read_text().splitlines() if line.startswith("onnxdiff compare")]
    done = onnxdiff(*shlex.split(command)[1:], "--json", "out/report.json")
    assert done.returncode == 1, done.stderr
    assert done.stdout.startswith("MISMATCH  3 findings")
    assert all(line.startswith("[") for line in done.stderr.splitlines()), "only progress"
    findings = json.loads(Path("out/report.json").read_text())["findings"]
    assert [(finding["cause"], finding["a"]["file"], finding["a"]["line"]) for finding in findings] == [
        ("definition", "model_paddle.py", line) for line in (17, 18, 19)
    ]


def test_the_mended_port_matches_and_its_weights_are_saved():
    import paddle
    import torch

    mended = (
        Path("model_paddle.py")
        .read_text()
        .replace("BatchNorm2D(16)", "BatchNorm2D(16, epsilon=1e-3)")
        .replace("stride=2, padding=1", "stride=2, padding=1, exclusive=False")
        .replace("self.body(x))", "self.body(x), 0.1)")
    )
    Path("移植.py").write_text(mended)
    np.save("x.npy", np.asfortranarray(np.load("x.npy").astype(">f8")))
    saving = ["--sync-weights", "--save-weights", "a.pdparams", "--save-onnx", "graphs", "--all"]
    done = onnxdiff("compare", "移植", "model_torch", "--input", "x=x.npy", *saving, PYTHONIOENCODING="ascii")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("MATCH") and "error/bound" in done.stdout and r"\u79fb\u690d" in done.stdout
    assert len(list(Path("graphs").glob("*.onnx"))) == 2
    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = torch.nn.Conv2d(3, 16, 3).weight.detach().numpy()
    np.testing.assert_array_equal(paddle.load("a.pdparams")["stem.weight"].numpy(), expected)


def test_a_missing_batch_axis_is_an_error_with_the_users_line():
    np.save("x.npy", np.load("x.npy")[0])
    done = onnxdiff("compare", "model_paddle", "model_paddle", "--input", "x.npy", "--json", "report.json")
    assert (done.returncode, done.stdout) == (2, "")
    assert "float32 [3, 16, 16]" in done.stderr and "model_paddle.py:17" in done.stderr and "x[None]" in done.stderr
    assert "Traceback" not in done.stderr and not Path("report.json").exists()


@pytest.mark.parametrize("arguments", [["--help"], ["compare", "--help"], ["--version"]])
def test_help_imports_nothing_heavy(arguments):
    done = onnxdiff(*arguments, PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "onnxdiff" in done.stdout and "typer" in imported
    assert imported.isdisjoint({"numpy", "onnx", "networkx", "torch", "paddle"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--input", "absent.npy"], "absent.npy does not exist"),
        (["--json", "x.npy"], "would overwrite"),
        (["--json", "./model_torch.py"], "would overwrite"),
        (["--json", "."], "it is a folder"),
        (["--json", "x.npy/report.json"], "Cannot write"),
        (["--save-onnx", "README.md"], "Cannot write"),
        (["--sync-weights", "--save-weights", "out", "--json", "out"], "two outputs"),
        (["--save-weights", "a.pdparams"], "--sync-weights"),
        (["--device", "gpu"], "cpu, cuda or cuda:N"),
        (["--pair", "head"], "a.head=b.fc"),
        (["--timeout", "0"], "positive"),
    ],
)
def test_bad_arguments_are_refused_before_the_run(arguments, message, started):
    result = CliRunner().invoke(app, [*PAIR, *arguments])
    assert (result.exit_code, started) == (2, [])
    assert message in result.stderr


def test_options_reach_the_run_and_inconclusive_is_3(started):
    options = shlex.split("--pair a.head=b.fc --pair x=y --ignore aux* --device cpu --device-b cuda:1 --timeout 5")
    assert CliRunner().invoke(app, [*PAIR, *options]).exit_code == 3
    [run] = started
    assert (run.options.pairs, run.options.ignore, run.options.timeout) == ((("head", "fc"), ("x", "y")), ("aux*",), 5)
    assert [each.device for each in run.subjects.values()] == ["cpu", "cuda:1"]


@pytest.mark.parametrize("verbose", [False, True])
def test_an_internal_error_is_2(verbose, monkeypatch):
    monkeypatch.setattr(skeleton, "_run", lambda *_: 1 / 0)
    result = CliRunner().invoke(app, PAIR + ["--verbose"] * verbose)
    assert result.exit_code == 2 and "internal error" in result.stderr
    assert ("Traceback" in result.stderr) == verbose


def test_a_failed_write_keeps_the_old_output():
    Path("report.json").write_text("old")
    before = set(Path().iterdir())
    with pytest.raises(KeyboardInterrupt), replacing(Path("report.json")) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert Path("report.json").read_text() == "old" and set(Path().iterdir()) == before
