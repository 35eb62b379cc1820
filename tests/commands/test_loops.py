"""Recorded loops of one process. `benchmarks/loops.py` has the loops, and runs all its faults."""

import sys
from pathlib import Path

import jobs
import loops
import numpy as np
import paddle
import pytest
import torch
from typer.testing import CliRunner

import onnxdiff
from onnxdiff.cli import app
from onnxdiff.commands import record_loop
from onnxdiff.storage.steps import steps_in

LINES = {
    "torch: no zero_grad": "scaler.step",
    "torch: no unscale_": "clip_grad_norm_",
    "torch: mean of means": "backward",
    "paddle: another limit": "scaler.step",
    "paddle: scheduler not stepped": "scaler.step",
}


@pytest.mark.parametrize("name", LINES)
def test_the_link_at_fault_is_named_at_its_line(tmp_path, name):
    loop, framework, fault, shared, words = loops.FAULTS[name]
    (finding,) = loops.judged(tmp_path, loop, framework, shared | fault).findings
    assert words in finding.message
    assert LINES[name] in Path(finding.a.file).read_text().splitlines()[finding.a.line - 1]


def test_a_scaler_and_accumulation_match_the_plain_loop_and_keep_their_bits(tmp_path):
    settings = {"scale": 2.0**16, "fused": True, "calls": 2, "clip": None}
    assert loops.plain(torch, tmp_path / "a", **settings) == loops.plain(torch, None, **settings)
    loops.plain(paddle, tmp_path / "b", clip=None)
    assert onnxdiff.compare(tmp_path / "a", tmp_path / "b").verdict == "match"


@pytest.mark.parametrize(("limit", "verdict"), [(200, "mismatch"), (None, "inconclusive")])
def test_a_limit_that_no_step_reaches_is_judged_too(tmp_path, limit, verdict):
    loops.plain(torch, tmp_path / "a", clip=limit)
    loops.plain(paddle, tmp_path / "b", clip=100)
    assert onnxdiff.compare(tmp_path / "a", tmp_path / "b").verdict == verdict


def test_a_step_that_the_scaler_skips_earns_no_match(tmp_path):
    loops.plain(torch, tmp_path / "a", scale=float("inf"))
    report = onnxdiff.compare(tmp_path / "a", tmp_path / "a")
    assert report.verdict == "inconclusive" and "skipped this step" in str(report)


@pytest.mark.parametrize("fault", [None, "smoothing", "hook"])
def test_other_dropout_masks_match_and_hide_no_fault(tmp_path, monkeypatch, fault):
    loops.plain(paddle, tmp_path / "b", dropout=0.3)
    model = loops.build(torch, 0.3)
    if fault == "hook":
        model[1].bias.register_hook(lambda gradient: gradient * 1.02)
    monkeypatch.setattr(loops, "build", lambda *_: model)
    loops.plain(torch, tmp_path / "a", fault)
    assert onnxdiff.compare(tmp_path / "a", tmp_path / "b").verdict == ("inconclusive" if fault else "match")


def test_micro_batches_may_be_padded_less_than_the_whole(tmp_path):
    jobs.train(tmp_path / "whole")
    jobs.train(tmp_path / "pieces", calls=2, trim=True)
    assert onnxdiff.compare(tmp_path / "pieces", tmp_path / "whole").verdict == "match"


class NumpyTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(result := torch.tensor(np.tanh(x.detach().numpy())))
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0] ** 2)


def test_numpy_inside_a_custom_function_can_be_read_back(tmp_path, monkeypatch):
    loops.plain(torch, tmp_path / "b")
    monkeypatch.setattr(torch.nn.Tanh, "forward", lambda _, x: NumpyTanh.apply(x))
    loops.plain(torch, tmp_path / "a")
    assert onnxdiff.compare(tmp_path / "a", tmp_path / "b").verdict == "match"


def test_a_recording_that_cannot_be_read_fails_at_its_first_step(tmp_path, monkeypatch):
    def write(folder, *arguments, own=record_loop.write_capture, **options):
        own(folder, *arguments, **options)
        (folder / "run.json").write_text("")

    monkeypatch.setattr(record_loop, "write_capture", write)
    with pytest.raises(onnxdiff.OnnxdiffError, match=r"^Cannot read the capture"):
        loops.plain(torch, tmp_path)
    assert steps_in(tmp_path) == [0]


SCRIPT = """
import torch

torch.manual_seed(0)
teacher, model = torch.nn.Linear(4, 2), torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Tanh())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with {recording}:
    for x in torch.randn(3, 5, 4):
        (teacher(x) - model(x)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


FAILED_RANK = """
import pathlib, sys
from onnxdiff.storage.ranks import RankEntry, write_rank

write_rank(pathlib.Path(sys.argv[1]), RankEntry(rank=0, ranks=3))
write_rank(pathlib.Path(sys.argv[1]), RankEntry(rank=1, ranks=3, failure="the disk is full"))
"""


def test_the_command_fails_if_a_rank_stopped_recording_and_the_job_ran_on(tmp_path):
    job = str(tmp_path / "job")
    done = CliRunner().invoke(app, ["record", "--output", job, "--", sys.executable, "-c", FAILED_RANK, job])
    assert done.exit_code == 2 and "the disk is full" in " ".join(done.stderr.split())


def test_the_command_records_the_trained_model_of_an_unchanged_script(tmp_path):
    def command(*arguments):
        return CliRunner().invoke(app, ["record", "--output", *map(str, arguments)])

    (script := tmp_path / "train.py").write_text(SCRIPT.format(recording="torch.enable_grad()"))
    exec(SCRIPT.format(recording="onnxdiff.record(model, folder)"), {"onnxdiff": onnxdiff, "folder": tmp_path / "b"})
    assert command(tmp_path / "a", "--skip", 1, "--", sys.executable, script).exit_code == 0
    assert steps_in(tmp_path / "a") == [1, 2]
    assert onnxdiff.compare(tmp_path / "a", tmp_path / "b").verdict == "match"
    assert command(tmp_path / "c", "--", sys.executable, "-c", "raise SystemExit(7)").exit_code == 7
    assert "Nothing was recorded" in command(tmp_path / "c", "--", sys.executable, "-c", "").stderr
