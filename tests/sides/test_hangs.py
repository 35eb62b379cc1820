"""Nothing in a file or a model makes a run wait for ever."""

import os
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxdiff
from onnxdiff.core.fragment import Fragment
from onnxdiff.errors import NotEvaluable
from onnxdiff.reference import capped
from onnxdiff.reference.bounded import exact
from onnxdiff.reference.evaluate import evaluate
from onnxdiff.sides import opening

X = np.ones(2, "float32")
# With no node in its body, ONNX Runtime does not even look at its own flag for terminating.
LOOP = """n = Constant<value=int64 {%d}>() c = Constant<value=bool {1}>()
y = Loop(n, c, x) <body = b (int64 i, bool k, float[2] v) => (bool k, float[2] v) { }>"""
HUGE = "k = Constant<value=float {3e8}>() m = Mul(x, k) s = ReduceSum(m) n = Cast<to=7>(s) y = ConstantOfShape(n)"
FORKS = """\
import ctypes, os, time
if {fork}() == 0:
    {leave}
    open("child", "w").write(str(os.getpid()))
    time.sleep(60)
    os._exit(0)
time.sleep(0.3)
os.kill(os.getpid(), 9)
"""


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(body):
    header = '<ir_version: 10, opset_import: ["": 18]> g (float[2] x) => (float[2] y)'
    onnx.save(model := onnx.parser.parse_model(f"{header} {{ {body} }}"), "m.onnx")
    return model


def test_an_endless_loop_meets_the_default_timeout(monkeypatch):
    monkeypatch.setattr(opening, "_FILE_SECONDS", 2)
    saved(LOOP % 2**62)
    with pytest.raises(onnxdiff.OnnxdiffError, match=r"(?s)timeout of 2 s.*raise --timeout"):
        onnxdiff.check("m.onnx", X)


def test_a_loop_that_ends_is_judged():
    saved(LOOP % 3)
    assert onnxdiff.check("m.onnx", X).verdict == "match"


def test_a_file_cannot_take_more_memory_than_it_is_given():
    saved(HUGE)
    with pytest.raises(onnxdiff.OnnxdiffError, match=r"ran out of memory.*--max-memory"):
        onnxdiff.check("m.onnx", X, max_memory=1)


def test_an_endless_loop_in_a_captures_fragment_is_given_up_once(monkeypatch):
    monkeypatch.setattr(capped, "SECONDS", 1)
    fragment = Fragment(saved(LOOP % 2**61).SerializeToString())
    with pytest.raises(NotEvaluable, match="did not finish within 1 s"):
        evaluate(fragment, [exact(X)], native=True)
    monkeypatch.setattr(capped, "SECONDS", 2)
    with pytest.raises(NotEvaluable, match="did not finish within 1 s"):
        evaluate(fragment, [exact(X)], native=True)
    assert evaluate(Fragment(saved(LOOP % 2).SerializeToString()), [exact(X)], native=True)[0].value.tolist() == [1, 1]


@pytest.mark.parametrize(("fork", "leave"), [("os.fork", "os.setsid()"), ("ctypes.PyDLL(None).fork", "pass")])
def test_a_killed_worker_is_noticed_although_its_child_lives_on(fork, leave):
    Path("net.py").write_text(FORKS.format(fork=fork, leave=leave))
    with pytest.raises(onnxdiff.OnnxdiffError, match="was killed"):
        onnxdiff.check("net.py", X, timeout=30)
    if leave != "pass":
        os.kill(int(Path("child").read_text()), signal.SIGKILL)  # This raises if the run waited for its end.


def test_files_in_the_working_directory_do_not_stand_in_for_libraries():
    for name in ("onnx.py", "numpy.py"):
        Path(name).write_text("raise SystemExit('the wrong one')")
    saved("y = Relu(x)")
    assert onnxdiff.check("m.onnx", X).verdict == "match"
