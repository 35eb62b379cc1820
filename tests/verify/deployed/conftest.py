import pytest

from onnxdiff.commands import check, compare
from onnxdiff.commands.options import Options, Request
from onnxdiff.commands.skeleton import report_of
from onnxdiff.core.inputs import Inputs
from onnxdiff.sides.onnx_side import OnnxSide
from onnxdiff.sides.opening import open_sides
from onnxdiff.sides.subject import Subject


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def judged(tmp_path):
    """Compare a live model with a file, or check the file. It runs in this process, which saves starting a worker."""

    def judge(model, file, *arrays, script=None, trials=False):
        inputs, subjects = Inputs(arrays), dict.fromkeys("ab", Subject(None))
        side = OnnxSide(tmp_path / file, inputs, folder=tmp_path, script=script)
        if model is None:
            return report_of(
                check.run({"a": side}, Request("check", {"a": Subject(None)}, Options(trials=trials), inputs)).result
            )
        with open_sides({"a": Subject(model)}, inputs) as (live,):
            return report_of(
                compare.run({"a": live, "b": side}, Request("compare", subjects, Options(trials=trials), inputs)).result
            )

    return judge
