import json

import pytest
from typer.testing import CliRunner

from onnxdiff.cli import app
from onnxdiff.report.page import render


@pytest.fixture
def saved(trained, tmp_path):
    path = tmp_path / "报告.json"
    path.write_text(trained.to_json(), encoding="utf-8")
    return path


def show(*arguments):
    return CliRunner().invoke(app, ["show", *map(str, arguments)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_report_gives_the_same_views(encoding, trained, saved, tmp_path):
    saved.write_text(trained.to_json(), encoding=encoding, newline="\r\n")
    assert show(saved).stdout == f"{trained}\n"
    assert show(saved, "--html", tmp_path / "page.html").exit_code == 0
    assert (tmp_path / "page.html").read_text(encoding="utf-8") == render(trained)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 2}, "its format is 2"),
        ({"verdict": "fine"}, "at verdict: Input should be 'match'"),
        ({"findings": [{"cause": "kernel"}]}, "at findings.0.message: Field required"),
        ({"regions": []}, "a region that is not there"),
        ({"details": {"regions": [1]}}, 'The "details"'),
    ],
)
def test_a_damaged_report_is_refused_and_the_old_page_kept(change, words, saved, tmp_path):
    saved.write_text(json.dumps(json.loads(saved.read_bytes()) | change))
    page = tmp_path / "page.html"
    page.write_text("old")
    result = show(saved, "--html", page)
    assert (result.exit_code, page.read_text()) == (2, "old") and words in " ".join(result.stderr.split())


def test_other_mistakes_are_named(saved, tmp_path):
    for arguments, words in [
        ([tmp_path / "none.json"], "does not exist"),
        ([tmp_path], "Cannot read"),
        ([saved, "--html", saved], "would overwrite"),
    ]:
        result = show(*arguments)
        assert result.exit_code == 2 and words in " ".join(result.stderr.split())
