import io
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from onnxdiff.core.place import Place
from onnxdiff.core.report import Coverage, Finding, RegionResult, SideSummary
from onnxdiff.report.model import Report
from onnxdiff.report.terminal import print_report, to_text

A = Place("pool", "paddle.nn.AvgPool2D", str(Path.cwd() / "model_paddle.py"), 19)
B = Place("pool", "torch.nn.AvgPool2d", "/elsewhere/model_torch.py", 20)
FINDING = Finding("definition", "Padding is counted.", A, B, fix="Pass exclusive=False.", kind="padding", region=0)
REPORT = Report(
    "mismatch",
    (FINDING,),
    (),
    Coverage(regions=2, judged=2),
    (RegionResult((A,), (B,), "definition", np.inf, np.float32(0.5)), RegionResult((A, A), (), "rounding", np.nan)),
    {
        "a": SideSummary("model_paddle", {"framework": "paddle", "version": "3.3.1", "device": "cpu"}),
        "b": SideSummary("model_torch", {"framework": "torch", "version": "2.14.1", "device": "cuda:1"}),
    },
)


def test_the_answer_comes_first():
    lines = str(REPORT).splitlines()
    assert lines[:3] == [
        "MISMATCH  1 finding in 2 regions, all judged",
        "a: paddle 3.3.1 cpu   model_paddle",
        "b: torch 2.14.1 cuda:1   model_torch",
    ]
    assert (
        " ".join(lines[4].split())
        == "1. definition pool (AvgPool2D) a: model_paddle.py:19 b: /elsewhere/model_torch.py:20"
    )
    assert lines[5:7] == ["   Padding is counted.", "   Fix: Pass exclusive=False."]
    assert repr(REPORT) == str(REPORT)


def test_only_a_verified_fix_says_so():
    assert "verified" not in str(REPORT)
    assert "Fix (verified): Pass" in str(replace(REPORT, findings=(replace(FINDING, verified=True),)))


def test_one_kind_is_shown_once_and_notes_follow():
    alike = [replace(FINDING, a=replace(A, module=f"pool{n}")) for n in range(10)]
    other = Finding("kernel", "Wrong sums.", A, B, side="b")
    notes = (Finding("rounding", "A floor magnifies it.", A),) * 2
    text = str(replace(REPORT, findings=(alike[0], other, *alike[1:]), notes=notes))
    assert text.count("Padding is counted.") == text.count("A floor magnifies it.") == 1
    assert "The same in 9 more places" in text and "pool1 (AvgPool2D)" in text and "and 3 more" in text
    assert text.index("2. kernel (side b)") < text.index("Note: rounding")


def test_what_was_left_out_is_said():
    regions = (RegionResult((A,), (), "not judged", reason="its replay crashed"), RegionResult((), (B,), "ignored"))
    coverage = Coverage(regions=2, not_judged=1, ignored=1, unpaired_parameters={"a": (), "b": ("aux.weight",)})
    text = str(replace(REPORT, verdict="inconclusive", findings=(), regions=regions, coverage=coverage))
    assert text.startswith("INCONCLUSIVE  no finding in 2 regions, 1 not judged, 1 ignored")
    assert "Not judged: pool (AvgPool2D) model_paddle.py:19: its replay crashed" in text
    assert "Ignored: pool (AvgPool2d)" in text
    assert "Parameters of b with no partner: aux.weight" in text and "Parameters of a" not in text


def test_the_table_has_a_row_for_every_region():
    *_, head, first, second = to_text(REPORT, every_region=True).splitlines()
    assert head.split()[:2] == ["region", "result"]
    assert first.split()[:4] == ["0", "definition", "inf", "0.5"]
    assert "+1" in second and second.endswith("-")


@pytest.mark.parametrize("terminal", [False, True])
def test_users_text_stays_text(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stdout", stream)
    finding = replace(FINDING, message="x[/bold] :smile: 卷积", a=replace(A, module="[red]\x1b[2J\n"))
    print_report(replace(REPORT, findings=(finding,)), every_region=True)
    assert "x[/bold] :smile: 卷积" in stream.getvalue() and "\n\n" in stream.getvalue()
    assert r"[red]\x1b[2J\n" in stream.getvalue() and "\x1b[2J" not in stream.getvalue()


def test_json_is_strict_and_has_the_documented_shape():
    document = json.loads(REPORT.to_json(), parse_constant=pytest.fail)
    fields = "format verdict findings notes coverage regions sides steps observations output_gaps layer_gaps"
    assert " ".join(document) == f"{fields} trials patch details"
    assert document["format"] == 1
    assert document["findings"] == [
        {
            "cause": "definition",
            "phase": "forward",
            "side": None,
            "a": {"module": "pool", "op": "paddle.nn.AvgPool2D", "file": "model_paddle.py", "line": 19},
            "b": {"module": "pool", "op": "torch.nn.AvgPool2d", "file": "/elsewhere/model_torch.py", "line": 20},
            "message": "Padding is counted.",
            "fix": "Pass exclusive=False.",
            "verified": False,
            "evidence": None,
            "kind": "padding",
            "region": 0,
            "rule": None,
            "faults": [],
            "trial": None,
        }
    ]
    assert [(region["excess"], region["drift"]) for region in document["regions"]] == [("inf", 0.5), ("nan", None)]


def test_a_report_has_no_truth_value():
    with pytest.raises(TypeError, match="verdict"):
        bool(REPORT)
