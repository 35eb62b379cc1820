"""Whole searches, on defects that Paddle 3.3.1 really has."""

import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import onnxdiff
from onnxdiff.reproducers import verification
from onnxdiff.sides.process import WorkerProcess

MODEL = """
import paddle

def build():
    paddle.seed(0)
    return paddle.nn.Sequential(paddle.nn.Linear(256, 256), paddle.nn.LayerNorm(256))
"""


def command(*arguments):
    return [sys.executable, "-m", "onnxdiff", *map(str, arguments)]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    only = ["paddle.nn.functional.grid_sample", "paddle.narrow", "paddle.tanh"]
    return folder, only, onnxdiff.search("paddle", only=only, rounds=1, reproducers=folder / "scripts")


def test_a_crash_and_a_misread_view_are_found_and_have_scripts(first):
    folder, _, report = first
    numbers = {(x.a.op.rpartition(".")[2], x.phase): number for number, x in enumerate(report.findings, 1)}
    assert {name for name, _ in numbers} == {"grid_sample", "narrow"}
    assert len(numbers) == len(report.findings)
    for defect in [("grid_sample", "backward"), ("narrow", "forward")]:
        assert (folder / "scripts" / str(numbers[defect]) / "bug_report.md").exists()
    script = folder / "scripts" / str(numbers["narrow", "forward"]) / "reproduce.py"
    assert subprocess.run([sys.executable, script], capture_output=True).returncode == 1
    # The draft holds all that its code needs.
    code = re.search("```python(.*?)```", script.with_name("bug_report.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    assert len(code.splitlines()) < 30
    subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)


def test_the_same_seed_gives_the_same_cases_and_accepted_defects_are_notes(first):
    folder, only, report = first
    (folder / "report.json").write_text(report.to_json(), encoding="utf-8")
    subprocess.run(
        command("accept", "report.json", "--output", "known.toml", "--reason", "known"), cwd=folder, check=True
    )
    again = onnxdiff.search("paddle", only=only, rounds=1, accept=folder / "known.toml")
    assert again.verdict == "match", again
    assert again.coverage.calls == report.coverage.calls


def test_a_function_that_gave_no_valid_case_is_no_match():
    report = onnxdiff.search("paddle", only=["paddle.tanh", "paddle.eye"], rounds=1)
    assert report.verdict == "inconclusive"
    assert "No valid case ran for --only paddle.eye." in str(report)


def test_a_model_whose_calls_did_not_all_get_a_turn_is_no_match(tmp_path):
    source = "import torch\n\ndef build():\n    return torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Sigmoid())\n"
    (tmp_path / "net.py").write_text(source, encoding="utf-8")
    report = onnxdiff.search(str(tmp_path / "net.py"), np.full((2, 3), 0.5, np.float32), minutes=1e-6)
    assert report.verdict == "inconclusive"
    assert "before 1 of the model's calls had a turn" in str(report)


def test_a_finding_outlasts_an_error_an_interrupt_and_the_other_frameworks_entry(tmp_path, monkeypatch):
    ask, turns = WorkerProcess.ask, []

    def failing_later(worker, request, *arguments):
        if any(visited.defects for visited in turns):
            raise RuntimeError("cannot fork")
        answer = ask(worker, request, *arguments)
        if "searching" in arguments:
            turns.append(answer)
        return answer

    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(WorkerProcess, "ask", failing_later)
    monkeypatch.setattr(verification, "run_scripts", interrupted)
    known = tmp_path / "known.toml"
    known.write_text('[[accepted]]\ncause = "kernel"\nmodule = ""\nop = "torch.narrow"\nreason = "known"\n')
    report = onnxdiff.search("paddle", only=["paddle.narrow"], rounds=3, accept=known, reproducers=tmp_path / "found")
    assert report.verdict == "mismatch"
    assert {finding.a.op for finding in report.findings} == {"paddle.narrow"}
    assert "cannot fork" in str(report)
    assert "reproducers was interrupted" in str(report)


def test_a_models_layers_are_altered_and_a_stopped_search_keeps_its_findings(tmp_path):
    (tmp_path / "net.py").write_text(MODEL, encoding="utf-8")
    np.save(tmp_path / "x.npy", np.random.default_rng(0).standard_normal((4, 256), np.float32))
    arguments = command("search", "net.py", "--input", "x.npy", "--rounds", 99, "--json", "report.json", "--verbose")
    # With two threads, a pool that the model's run has started must not hang the forked copies.
    environment = {**os.environ, "OMP_NUM_THREADS": "2"}
    with subprocess.Popen(arguments, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as search:
        turns = (line for line in search.stderr if " cases, " in line)
        next(turns), next(turns)
        search.send_signal(signal.SIGTERM)
        search.communicate()
    report = json.loads((tmp_path / "report.json").read_text(encoding="utf-8"))
    assert search.returncode == 1
    assert ("1", "paddle.nn.LayerNorm", "backward") in [
        (x["a"]["module"], x["a"]["op"], x["phase"]) for x in report["findings"]
    ]
