"""Real jobs of two processes, on the loopback address. Each framework's launcher runs `job.py` once."""

import fcntl
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from typer.testing import CliRunner

import onnxdiff
from onnxdiff.cli import app
from onnxdiff.storage.ranks import RankEntry, rank_folders, write_rank

JOB = Path(__file__).with_name("job.py")
LAUNCHERS = {
    "torch": "torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 "
    "--local-addr 127.0.0.1",
    "paddle": "paddle.distributed.launch --nproc_per_node 2 --host 127.0.0.1",
}
FAULTS = {
    "tensor-forward": ("definition", "forward", "An all-reduce is missing: on ranks 0, 1"),
    "tensor-backward": ("definition", "backward", "missing in the backward pass: on ranks 0, 1"),
    "tensor-bias": ("definition", "forward", "Each of ranks 0, 1 adds bias before the all-reduce"),
    "tensor-offset": ("definition", "forward", "offset is wrong on rank 1:"),
    "tensor-start": ("weights", "forward", "norm.weight on rank 1 and on rank 0 differ"),
    "tensor-slice": ("weights", "forward", "this concerns rank 1."),
    "tensor-alone": ("definition", "forward", "mul runs only on rank 1."),
    "data-sum": ("definition", "backward", "summed over the ranks where they should be averaged. On ranks 0, 1"),
    "data-accumulation": ("definition", "backward", "The accumulated calls are summed"),
    "data-unreduced": ("definition", "backward", "ranks 0, 1 give their optimizers different gradients"),
    "data-start": ("weights", "forward", "down.weight on rank 1 and on rank 0 differ"),
    "data-sampler": ("definition", "backward", "without a DistributedSampler"),
    "data-rate": ("definition", "step", "ranks 0, 1 take different steps"),
}
each_framework = pytest.mark.parametrize("framework", LAUNCHERS)


@cache
def models(framework):
    spec = importlib.util.spec_from_file_location(f"job_{framework}", JOB)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The workers of pytest-xdist share one launch."""
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "jobs"
    root.mkdir(exist_ok=True)
    with (root / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "output.txt").exists():
            launch(root)
    return root


def launch(root):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    with (root / "output.txt").open("w") as log:
        jobs = [
            subprocess.Popen(
                [sys.executable, "-m", *launcher.split(), JOB, name, root / name],
                cwd=root,
                env=environment,
                stdout=log,
                stderr=log,
            )
            for name, launcher in LAUNCHERS.items()
        ]
    try:
        for framework in LAUNCHERS:
            for name, record in models(framework).TWINS.items():
                record(root / framework / name)
        assert [job.wait(600) for job in jobs] == [0, 0], (root / "output.txt").read_text()
    finally:
        for job in jobs:
            job.terminate()


def assert_match(report):
    assert (report.verdict, report.coverage.not_judged) == ("match", 0), report


def assert_only_finding(report, fault, side):
    (finding,), (cause, phase, words) = report.findings, FAULTS[fault]
    place = getattr(finding, side)
    assert (finding.cause, finding.phase) == (cause, phase) and words in finding.message
    assert fault in Path(place.file).read_text().splitlines()[place.line - 1].partition("#")[2].split()


@each_framework
@pytest.mark.parametrize(
    "name", ["data", "data-attention", "tensor", "tensor-attention", "tensor-calls", "tensor-first"]
)
def test_a_correct_job_matches_its_twin_in_both_frameworks(runs, framework, name):
    for other in LAUNCHERS:
        report = onnxdiff.compare(runs / framework / name, runs / other / f"twin{'-attention' * ('attention' in name)}")
        assert_match(report)
        judged = {each.name for each in report.observations}
        assert {"the optimizer's updates", "the gradients that the optimizer is given"} <= judged


@pytest.mark.parametrize(("name", "twin"), [("fleet", "twin"), ("fleet-sequence", "twin"), ("fleet-loss", "twin-loss")])
def test_a_job_of_fleets_layers_matches_its_twin(runs, name, twin):
    report = onnxdiff.compare(runs / "paddle" / name, runs / "torch" / twin)
    assert_match(report)
    assert "the optimizer's updates" in {each.name for each in report.observations}


def test_a_bias_before_fleets_all_reduce_is_found(runs):
    [finding] = onnxdiff.compare(runs / "paddle/fleet-bias", runs / "paddle/twin").findings
    assert "adds bias before the all-reduce" in finding.message


def test_the_forward_pass_of_fleets_split_agrees(runs):
    """Paddle 3.3 splits along the last axis, and joins the gradients along the first."""
    report = onnxdiff.compare(runs / "paddle/fleet-split", runs / "paddle/twin")
    assert ({each.phase for each in report.findings}, report.coverage.not_judged) == ({"backward"}, 0), report


@pytest.mark.parametrize(
    "pair",
    [
        "torch/dtensor torch/twin",
        "paddle/twin torch/dtensor",
        "paddle/tensor torch/dtensor",
        "paddle/data torch/tensor",
        "torch/fully-sharded paddle/twin",
    ],
)
def test_dtensor_and_two_jobs_match(runs, pair):
    assert_match(onnxdiff.compare(*(runs / name for name in pair.split())))


@each_framework
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_the_only_finding_and_at_its_line(runs, framework, fault):
    job, twin = runs / framework / fault, runs / "torch/twin"
    side, pair = ("a", (job, twin)) if framework == "paddle" else ("b", (twin, job))
    assert_only_finding(onnxdiff.compare(*pair), fault, side)


@pytest.mark.parametrize("fault", ["data-sum", "tensor-bias", "tensor-forward"])
def test_a_fault_shows_against_another_job(runs, fault):
    assert_only_finding(onnxdiff.compare(runs / "paddle" / fault, runs / "torch/data"), fault, "a")


def test_a_job_against_a_live_model(runs):
    twin, own = models("torch").Whole(), runs / "paddle"
    assert_match(onnxdiff.compare(own / "data", twin))
    assert_match(onnxdiff.compare(twin, own / "tensor"))
    for fault in ("tensor-bias", "tensor-backward"):
        assert_only_finding(onnxdiff.compare(own / fault, twin), fault, "a")
    # Only the loss tells whether a sum is right, and that lies outside the model.
    assert onnxdiff.compare(own / "data-sum", twin).verdict == "inconclusive"
    assert_match(onnxdiff.compare(own / "data-attention", models("torch").Attention()))


def test_a_live_model_takes_the_joined_weights(runs):
    twin = models("paddle").Whole()
    twin.down.weight.set_value(twin.down.weight * 2)
    assert onnxdiff.compare(twin, runs / "torch/dtensor").verdict == "mismatch"
    assert_match(onnxdiff.compare(twin, runs / "torch/dtensor", sync_weights=True))


def test_a_job_against_one_capture(runs, tmp_path):
    module = models("torch")
    plain = onnxdiff.capture(module.Whole(), module.IDS[0], tmp_path / "plain", train=True)
    report = onnxdiff.compare(runs / "paddle/data", plain)
    assert report.verdict == "match" and "only the forward pass was compared" in str(report)
    assert onnxdiff.compare(runs / "paddle/data", plain, backward=True).verdict == "inconclusive"
    assert_only_finding(onnxdiff.compare(runs / "paddle/data-sum", runs / "torch/twin/step-000000"), "data-sum", "a")


@pytest.mark.parametrize("fault", ["tensor-forward", "tensor-backward", "data-start"])
def test_allowing_a_fault_of_the_ranks_earns_no_match(runs, fault):
    report = onnxdiff.compare(runs / "torch" / fault, runs / "torch/twin", allow=["definition", "weights"])
    assert report.verdict == "inconclusive"


@each_framework
@pytest.mark.parametrize("rank", [0, 1])
def test_recording_changes_no_weight_even_where_it_fails(runs, framework, rank):
    returned = json.loads((runs / framework / f"returned-{rank}.json").read_text())
    for name in ["data", "tensor", "failing", *["dtensor", "fully-sharded"] * (framework == "torch")]:
        assert returned[name] == returned[f"{name}, unrecorded"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        *((f"{each}/failing", "Rank 1 .* did not finish recording: OSError: the disk is full") for each in LAUNCHERS),
        *((f"{each}/dying", "Rank 1 .* did not finish recording: it died") for each in LAUNCHERS),
        *((f"{each}/other-steps", "hold different steps: rank 0 has 0, 1, and rank 1 has 1") for each in LAUNCHERS),
        ("torch/pipeline", "Pipeline and expert parallelism are not"),
        ("torch/data/rank-00000", "is one rank of a job"),
        ("torch/twin-attention", "captured on different inputs"),
    ],
)
def test_what_cannot_be_joined_is_refused(runs, name, words):
    with pytest.raises(onnxdiff.OnnxdiffError, match=words):
        onnxdiff.compare(runs / name, runs / "torch/tensor")


@pytest.mark.parametrize("first", ["it died, or is still running", "ValueError: a bad sample"])
def test_the_rank_that_failed_first_is_named(tmp_path, first):
    write_rank(tmp_path, RankEntry(rank=0, ranks=2, failure="RuntimeError: [gloo/pair.cc] Connection closed by peer"))
    write_rank(tmp_path, RankEntry(rank=1, ranks=2, failure=first))
    with pytest.raises(onnxdiff.OnnxdiffError, match=f"Rank 1 .*: {first}"):
        rank_folders(tmp_path)


def test_the_command(runs, tmp_path):
    def command(*arguments):
        return CliRunner().invoke(app, [str(each) for each in arguments])

    job, twin = shutil.copytree(runs / "torch/tensor-bias", tmp_path / "job"), runs / "paddle/twin"
    done = command("compare", job, twin, "--html", tmp_path / "report.html")
    assert done.exit_code == 1 and "before the all-reduce" in (tmp_path / "report.html").read_text()
    assert "does not apply to a distributed job" in command("compare", job, twin, "--random-input", "8x5").stderr
    assert "Only `onnxdiff compare` takes those" in command("check", job).stderr
    shutil.rmtree(job / "rank-00000")
    done = command("compare", job, twin)
    assert done.exit_code == 2 and "lacks rank 0 of 2" in done.stderr
