import json
from importlib.resources import files
from pathlib import Path

import jsonschema
import numpy as np
import paddle
import pytest
import torch
from typer.testing import CliRunner

import onnxdiff
from onnxdiff.cli import app
from onnxdiff.report.reading import from_json

X = np.random.default_rng(0).standard_normal((1, 2, 4, 4), dtype="float32")
SCHEMA = json.loads(files("onnxdiff.report").joinpath("schema.json").read_text())


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def checked(model, x=X, **options):
    report = onnxdiff.check(model, x, **options)
    jsonschema.validate(json.loads(report.to_json()), SCHEMA)
    assert from_json(report.to_json()).to_json() == report.to_json()
    return report


def test_a_wrong_export_in_a_loop_is_one_finding():
    model = Calls(lambda x: [torch.nn.functional.avg_pool2d(y, 2, divisor_override=3) for y in (x, x.tanh())])
    [finding] = checked(model).findings
    assert (finding.cause, finding.side, Path(finding.a.file).name) == ("exporter", "a", "test_check.py")
    assert checked(model, allow="exporter").verdict == "match"


def test_a_wrong_kernel():
    [finding] = checked(paddle.nn.LogSoftmax(), X * 100).findings
    assert finding.cause == "kernel"


def test_an_opaque_call_is_counted_and_alone_decides_nothing():
    report = checked(Calls(lambda x: x.tanh().median()))
    assert (report.verdict, report.coverage.judged, report.coverage.not_judged) == ("match", 1, 1)
    assert checked(Calls(lambda x: x.median())).verdict == "inconclusive"


def test_nan_is_traced_and_what_it_hides_is_not_judged():
    report = checked(Calls(lambda x: x.sqrt().tanh()), -np.abs(X))
    assert "sqrt first makes the NaN" in report.notes[0].message
    assert (report.verdict, [region.result for region in report.regions]) == (
        "inconclusive",
        ["rounding", "not judged"],
    )


def test_from_a_failing_job_to_an_accepted_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text("import paddle\ndef build(): return paddle.nn.LogSoftmax()")
    check = ["check", "net", "--random-input", "1x2x4x4:float32:-200..200"]
    done = CliRunner().invoke(app, [*check, "--json", "r.json", "--junit", "r.xml", "--markdown", "r.md", "--all"])
    assert done.exit_code == 1 and "error/bound" in done.output, done.output
    assert 'type="kernel"' in Path("r.xml").read_text() and "**kernel**" in Path("r.md").read_text()
    assert CliRunner().invoke(app, ["accept", "r.json", "--output", "ok.toml", "--reason", "Reported."]).exit_code == 0
    done = CliRunner().invoke(app, [*check, "--accept", "ok.toml"])
    assert done.exit_code == 0 and "Accepted: Reported." in done.output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("check net", "needs an input"),
        ("check net --input x.npy --allow kernal", "no cause kernal"),
        ("check net --input x.npy --accept none.toml", "onnxdiff accept"),
        ("check net --input x.npy --junit x.npy", "would overwrite"),
        ("check net --input x.npy --backend eager", "--compiled"),
        ("check net --input x.npy --repeat -1", "1 or more"),
        ("check net --reference golden", "Write it first"),
        ("check net --input x.npy --update-reference", "Add --reference"),
        ("check net --input x.npy --reference y.npy", "is no reference"),
        ("check net --input x.npy --reference y.npy --update-reference", "it is a file"),
        ("check net --input x.npy --reference . --update-reference", "would delete"),
        ("check net --input x.npy --reference g --update-reference --json g/r.json", "part of the reference"),
        ("check net --input x.npy --reference g.onnx --update-reference --train", "no train mode"),
        ("check net --each-input *.npy --reference g --update-reference", "one input"),
        ("explain net --input x.npy --observed y.npy --json y.npy", "would overwrite"),
        ("explain net --input x.npy --observed none.npy", "none.npy does not exist"),
        ("accept x.npy --output ok.toml", "Cannot read the report"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_loaded(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text("raise SystemExit")
    np.save("x.npy", X)
    np.save("y.npy", X)
    done = CliRunner().invoke(app, arguments.split())
    assert done.exit_code == 2 and words in done.output
