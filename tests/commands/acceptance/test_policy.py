from dataclasses import replace

import pytest

from onnxdiff import OnnxdiffError
from onnxdiff.commands.acceptance.policy import read_policy
from onnxdiff.commands.acceptance.toml_file import extended, read_entries
from onnxdiff.commands.skeleton import report_of
from onnxdiff.core.claims import CALLS
from onnxdiff.core.place import Place
from onnxdiff.core.report import Fault, Finding, RegionResult, SideSummary
from onnxdiff.core.result import Result, observed

NORM = Place('块.norm"', "paddle.nn.GroupNorm", "net.py", 20)
POOL = Place("", "paddle.nn.functional.avg_pool2d", "net.py", 30)


def report(*faults):
    """Each fault is a cause, a place and a size."""
    findings = (
        Finding(cause, "It is off.", place, region=n, faults=(Fault("off", size),))
        for n, (cause, place, size) in enumerate(faults)
    )
    regions = tuple(RegionResult((place,), (), cause, size) for cause, place, size in faults)
    return Result(regions=regions, sides=dict.fromkeys("ab", SideSummary("net", {}))) + observed(CALLS, findings)


def judged_by(allow, accept, result):
    return report_of(read_policy(allow, accept).apply(result))


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "accepted.toml"
    path.write_text(extended(path, report_of(report(("kernel", NORM, 20.0))), "Reported upstream."), encoding="utf-8")
    return path


def test_allow_turns_one_cause_into_notes():
    both = report(("kernel", NORM, 20.0), ("exporter", POOL, 5.0))
    left = judged_by("exporter", None, both)
    assert (left.verdict, [x.cause for x in left.findings], [x.a for x in left.notes]) == (
        "mismatch",
        ["kernel"],
        [POOL],
    )
    assert judged_by(["exporter", "kernel"], None, both).verdict == "match"


def test_doubt_outlasts_a_waived_finding():
    found = report(("kernel", NORM, 20.0))
    unjudged = replace(found, regions=(*found.regions, RegionResult((POOL,), (), "not judged", drift=0.1)))
    for in_doubt in [unjudged, found + observed(CALLS, doubt="NaN hides it.")]:
        assert judged_by("kernel", None, in_doubt).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("faults", "verdict", "words"),
    [
        ([("kernel", replace(NORM, file="moved.py", line=7), 30.0)], "match", "Accepted: Reported upstream."),
        ([("kernel", NORM, 200.0)], "mismatch", "has grown to 200"),
        ([("kernel", NORM, float("inf"))], "mismatch", "has grown to inf"),
        ([("kernel", NORM, 20.0), ("kernel", POOL, 2.0)], "mismatch", "1 finding"),
        ([("kernel", NORM, 20.0), ("kernel", replace(NORM, line=21), 2.0)], "mismatch", "only 1 accepted"),
        ([("precision", NORM, 20.0)], "mismatch", "did not show"),
        ([], "match", "did not show"),
    ],
)
def test_a_later_run(file, faults, verdict, words):
    judged = judged_by((), file, report(*faults))
    assert judged.verdict == verdict and words in str(judged)


def in_a_gradient(*faults):
    findings = (Finding("kernel", "It is off.", NORM, phase="backward", faults=(Fault(*each),)) for each in faults)
    return observed(CALLS, findings)


@pytest.mark.parametrize(
    ("later", "verdict"),
    [([("bias", 30.0)], "match"), ([("bias", 300.0)], "mismatch"), ([("bias", 20.0), ("weight", 2.0)], "mismatch")],
)
def test_an_entry_outside_the_forward_pass_names_its_fault_and_its_size(tmp_path, later, verdict):
    path = tmp_path / "accepted.toml"
    path.write_text(extended(path, report_of(in_a_gradient(("bias", 20.0))), "Reported."), "utf-8")
    assert judged_by((), path, in_a_gradient(*later)).verdict == verdict


def test_two_faults_on_one_line_are_one_finding_and_two_entries(tmp_path):
    both, path = in_a_gradient(("bias", 20.0), ("weight", 2.0)), tmp_path / "accepted.toml"
    path.write_text(extended(path, report_of(both), "Reported."), "utf-8")
    assert (len(both.findings), len(read_entries(path)), judged_by((), path, both).verdict) == (1, 2, "match")


def test_an_entry_that_names_no_fault_still_opens_and_is_completed(tmp_path):
    path, found = tmp_path / "accepted.toml", in_a_gradient(("bias", 20.0))
    path.write_text(extended(path, report_of(found), "Old.").replace('fault = "bias"\n', ""), "utf-8")
    judged = judged_by((), path, found)
    assert judged.verdict == "match" and "names no fault" in str(judged)
    path.write_text(extended(path, report_of(found), None), "utf-8")
    assert [(entry.fault, entry.reason) for entry in read_entries(path)] == [("bias", "Old.")]


def test_extending_keeps_reasons_and_comments(file):
    file.write_text(file.read_text("utf-8") + "# Ask before removing.", "utf-8")
    later = report(
        ("kernel", NORM, 999.0), ("exporter", POOL, float("inf")), ("exporter", replace(POOL, line=31), None)
    )
    file.write_text(text := extended(file, report_of(later), None), "utf-8")
    norm, pool = read_entries(file)
    assert (norm.reason, norm.size, pool.count) == ("Reported upstream.", 999.0, 2)
    assert "# Ask before removing." in text and "net.py" not in text
    assert judged_by((), file, later).verdict == "match" and extended(file, report_of(later), None) == text


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("reason", "reasons", "Write reason"),
        ("size", "line", "key line is unknown"),
        ("20.0", '"20"', "positive number"),
        ("20.0", "nan", "positive number"),
        ('"kernel"', '"kernal"', "must be one of"),
        ("Reported upstream.", " ", "reason is empty"),
        ("[[accepted]]", "[[accept]]", "accept outside"),
        ("[[accepted]]", "[[accepted]", "line"),
    ],
)
def test_a_wrong_file_is_refused(file, old, new, words):
    file.write_text(file.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(OnnxdiffError, match=words):
        read_entries(file)
