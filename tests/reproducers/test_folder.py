"""The folder and the rehearsal, with scripts that need no framework."""

import subprocess
import sys

import numpy as np
import pytest

from onnxdiff.core.report import Coverage, Finding
from onnxdiff.errors import OnnxdiffError
from onnxdiff.report.model import Report
from onnxdiff.reproducers.measuring import Measurement
from onnxdiff.reproducers.script import Draft, function
from onnxdiff.reproducers.writing import _write

ONE_AGAINST_TWO = Measurement(np.ones(1), np.full(1, 2.0), (1,), np.zeros(1))
SHOWS = "return np.ones(1)"


def write(folder, *bodies):
    """A finding for each body of `run_a`. Gives the notes."""

    def draft(finding, trials):
        functions = function("run_a()", finding.message), function("run_b()", "return np.full(1, 2.0)")
        return Draft(("one", "two"), [], functions, {}, ONE_AGAINST_TWO)

    report = Report("mismatch", tuple(Finding("definition", body) for body in bodies), (), Coverage(), (), {})
    return [note.message for note in _write(report, draft, folder, lambda step: None).notes]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_only_a_script_that_shows_its_finding_is_offered(tmp_path):
    bodies = "return np.full(1, 2.0)", "return np.zeros(1)", "return 1 / 0", "__import__('os')._exit(9)", SHOWS
    notes = write(tmp_path, *bodies)
    assert names(tmp_path) == ["5"]
    for note, words in zip(notes, ["does not show", "does not compute", "ZeroDivisionError", "crashed"], strict=True):
        assert words in note


def test_a_script_tells_a_difference_from_a_failure_to_run(tmp_path):
    write(tmp_path / "新 folder", SHOWS)
    script = tmp_path / "新 folder" / "1" / "reproduce.py"
    assert subprocess.run([sys.executable, script], capture_output=True).returncode == 1
    script.with_name("data.npz").unlink()
    assert subprocess.run([sys.executable, script], capture_output=True).returncode == 2


def test_a_later_run_replaces_its_own_files_and_no_others(tmp_path):
    write(tmp_path, SHOWS, SHOWS, SHOWS)
    (tmp_path / "1" / "mine.txt").write_text("kept")
    (tmp_path / "notes.md").write_text("kept")
    (note,) = write(tmp_path, SHOWS, SHOWS)
    assert "holds something else" in note
    assert (names(tmp_path), names(tmp_path / "1")) == (
        ["1", "2", "notes.md"],
        ["data.npz", "mine.txt", "reproduce.py"],
    )


@pytest.mark.parametrize("name", ["reproduce.py", "data.npz"])
@pytest.mark.parametrize("later", [(SHOWS,), ()], ids=["the same finding", "no finding"])
def test_an_edited_reproducer_is_kept(name, later, tmp_path):
    write(tmp_path, SHOWS)
    file = tmp_path / "1" / name
    file.write_bytes(edited := file.read_bytes() + b"# mine\n")
    assert len(write(tmp_path, *later)) == len(later)
    assert file.read_bytes() == edited


def test_a_replaced_reproducer_stays_private(tmp_path):
    write(tmp_path, SHOWS)
    (data := tmp_path / "1" / "data.npz").chmod(0o600)
    assert write(tmp_path, "return np.ones(1) + 0") == []
    assert "+ 0" in data.with_name("reproduce.py").read_text() and data.stat().st_mode & 0o777 == 0o600


def test_a_file_in_place_of_the_folder_is_an_error(tmp_path):
    (tmp_path / "out").write_text("kept")
    with pytest.raises(OnnxdiffError, match="Cannot write"):
        write(tmp_path / "out", SHOWS)
    assert (tmp_path / "out").read_text() == "kept"
