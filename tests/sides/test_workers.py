"""Real workers. They run Paddle models, since Paddle starts and exports faster."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

import numpy as np
import pytest

from onnxdiff import OnnxdiffError
from onnxdiff.core.inputs import Inputs
from onnxdiff.errors import NotEvaluable
from onnxdiff.sides.names import find_model
from onnxdiff.sides.opening import open_sides
from onnxdiff.sides.subject import Subject, subject

X = np.ones((2, 3), "float32")

HANGS = """\
import ctypes, os, pathlib
pathlib.Path(__file__).with_suffix(f".{os.getpid()}.pid").touch()
while True: ctypes.PyDLL(None).sleep(600)
"""
"""Like a kernel that keeps the interpreter, so that no thread can note the line."""

FRAGILE = """\
import argparse, ctypes, sys
import paddle
from paddle import tanh

argparse.ArgumentParser().parse_args()
print("chatter")

class Fragile(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        if float(x.max()) > 100:
            ctypes.string_at(0)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient

class Net(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        from neighbour import WIDTH
        self.linear = paddle.nn.Linear(3, WIDTH)

    def forward(self, x):
        assert "torch" not in sys.modules
        return tanh(Fragile.apply(self.linear(x)))
"""


SMALL = """\
import paddle


class Net(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = paddle.nn.Linear(3, 4)

    def forward(self, x):
        return self.linear(x)
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """The temporary folder, which every test must leave empty."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert list(folder.iterdir()) == []


def opened(files, inputs=X, **options):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
    subjects = {key: Subject(find_model(name)) for key, name in zip("ab", files, strict=False)}
    return open_sides(subjects, Inputs((inputs,)), **options)


def failure(files, inputs=X, **options):
    with pytest.raises(OnnxdiffError) as caught, opened(files, inputs, **options) as sides:
        sides[0].capture()
    return str(caught.value)


def eventually(condition):
    for _ in range(1200):
        if condition():
            return True
        time.sleep(0.05)
    return False


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def test_a_crash_in_a_replay_loses_only_that_replay(scratch, capfd):
    Path("模型 一").mkdir()
    Path("模型 一/neighbour.py").write_text("WIDTH = 4")
    with opened({"模型 一/net.py": FRAGILE}) as [side]:
        capture = side.capture()
        linear, fragile, tanh = capture.calls
        assert tanh.place.op == "paddle.tanh"
        side.load_weights({"linear.bias": np.full(4, 7, "float32")})

        with pytest.raises(NotEvaluable, match=r"crashed .* while replaying .*net\.py:27"):
            side.replay(fragile.index, [np.full((2, 4), 1e3, "float32")])

        [result] = side.replay(linear.index, [capture.tensors[name] for name in linear.inputs])
        np.testing.assert_array_equal(result, capture.tensors[linear.outputs[0]])
        again = side.capture()
        np.testing.assert_array_equal(again.tensors["linear.weight"], capture.tensors["linear.weight"])
        assert (again.tensors["linear.bias"] == 7).all()
    assert capfd.readouterr() == ("", "")


def test_a_crash_in_the_run_names_the_side_and_the_line():
    crashing = FRAGILE.replace("> 100", "> -100").replace("from neighbour import WIDTH", "WIDTH = 4")
    message = failure({"网络.py": crashing})
    assert "side a (网络.py): The worker crashed (Segmentation fault) while running the model" in message
    assert "网络.py:12: ctypes.string_at(0)" in message
    assert "| chatter" in message


def test_a_killed_worker_is_reported_where_it_was_last_seen():
    code = "import os, threading, time\nthreading.Timer(2, os.kill, [os.getpid(), 9]).start()\ntime.sleep(600)"
    message = failure({"net.py": code})
    assert "was killed" in message and "last seen at net.py:3: time.sleep(600)" in message


def test_a_line_from_an_earlier_request_is_not_given():
    killed = SMALL.replace("return self.linear(x)", "import os; os.kill(os.getpid(), 9)")
    message = failure({"net.py": killed})
    assert "was killed" in message and "while running the model" in message and "import paddle" not in message


def test_a_crash_while_the_model_is_built_names_that_line():
    message = failure({"net.py": "import ctypes, paddle\ndef build():\n    ctypes.string_at(0)"})
    assert "at net.py:3: ctypes.string_at(0)" in message


def test_a_worker_that_hangs_is_ended():
    message = failure({"net.py": HANGS}, timeout=3)
    assert "no answer within the timeout of 3 s" in message and "raise --timeout" in message
    assert "at net.py:3: " in message


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("def build():\n    return {}['width']", ["KeyError: 'width'", "net.py:2: return {}['width']"]),
        ("def build(:", ["SyntaxError", "net.py:1"]),
        ("import sys\nsys.exit(0)", ["sys.exit(0)", "net.py:2", "__main__"]),
        ("import sys\nsys.modules['torch'] = None\nimport torch", ["torch is not installed", "net.py:3", "[torch]"]),
        ("def build(): pass", ["build() returned None"]),
        ("def build(width): pass", ["Cannot call build()", "width"]),
        ("from paddle.nn import Layer\nclass A(Layer): pass\nclass B(Layer): pass", ["A, B", "net.py:B"]),
    ],
)
def test_a_model_that_does_not_load(code, expected):
    message = failure({"net.py": code})
    assert [part for part in expected if part not in message] == []
    assert "Traceback" not in message


def test_a_file_in_a_package_has_its_relative_imports():
    Path("package").mkdir()
    Path("package/__init__.py").touch()
    Path("package/parts.py").write_text("def build():\n    raise ValueError('reached')")
    assert "package/parts.py:2" in failure({"package/net.py": "from .parts import build"})


def test_one_side_failing_stops_the_other():
    with opened({"one/net.py": HANGS, "two/net.py": "1 / 0"}) as (a, b):
        for side in (b, a):
            with pytest.raises(OnnxdiffError, match=r"^side b \(two/net.py\): .*ZeroDivisionError"):
                side.capture()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_an_ended_command_leaves_nothing_behind(ending, scratch):
    # A worker cleans up after a killed parent by itself, so it needs the interpreter.
    Path("net.py").write_text(HANGS.replace("PyDLL", "CDLL") if ending == signal.SIGKILL else HANGS)
    np.save("x.npy", X)
    command = [sys.executable, "-m", "onnxdiff", "compare", "net", "net", "--input", "x.npy", "--json", "out.json"]
    # A shell makes its background jobs ignore Ctrl-C, and children inherit that. So does nohup with SIGHUP.
    previous = {each: signal.signal(each, signal.default_int_handler) for each in (signal.SIGINT, signal.SIGHUP)}
    parent = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    for number, handler in previous.items():
        signal.signal(number, handler)
    try:
        assert eventually(lambda: len(list(Path().glob("*.pid"))) == 2)
        os.kill(parent.pid, ending)
        errors = parent.communicate(timeout=60)[1]
    finally:
        parent.kill()
    workers = [int(path.name.split(".")[1]) for path in Path().glob("*.pid")]
    assert eventually(lambda: not any(map(is_running, workers)))
    assert not list(scratch.iterdir()) and not Path("out.json").exists()
    if ending != signal.SIGKILL:
        # After an interrupt inside any `exec`, `python -m` ends itself by SIGINT, which a shell also shows as 130.
        assert parent.returncode in (130, -signal.SIGINT)
        assert errors.startswith("Interrupted.\nside a (net) was loading the model.\n")
        assert errors.count("at net.py:3: ") == 2


def test_a_full_disk_names_the_side_and_the_line():
    limit = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (2**23, 2**23))\n"
    message = failure({"net.py": limit + SMALL.replace("self.linear(x)", "self.linear(x).tile([1000, 1000])")})
    assert message.startswith("side a (net.py): Cannot store the run's tensors") and "TMPDIR" in message
    assert "net.py:12: return self.linear(x).tile" in message


def test_two_runs_at_once_share_a_cold_cache_and_one_output(tmp_path):
    for folder in ("one", "two"):
        Path(folder).mkdir()
        Path(folder, "net.py").write_text(SMALL)
    np.save("x.npy", X)
    command = [sys.executable, "-m", "onnxdiff", "compare", "one/net.py", "two/net.py", "--input", "x.npy"]
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache")}
    runs = [subprocess.Popen([*command, "--sync-weights", "--json", "out.json"], env=environment) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert json.loads(Path("out.json").read_text())["coverage"]["judged"] == 1
    assert not list(Path().glob(".onnxdiff-*"))


def test_another_interpreter_runs_its_own_packages_and_our_onnxdiff(tmp_path):
    """The other environment sees this one's libraries, but neither its onnxdiff nor that one's metadata."""
    venv.create(tmp_path / "other")
    (packages,) = tmp_path.glob("other/lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "onnxdiff" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    (packages / "only_there.py").touch()
    Path("net.py").write_text(f"import only_there\n{SMALL}")
    with open_sides({"a": subject("net.py", None, python=tmp_path / "other")}, Inputs((X,))) as [side]:
        assert [call.place.op for call in side.capture().calls] == ["paddle.nn.Linear"]
    (packages / "numpy").unlink()
    lacking = pytest.raises(OnnxdiffError, match=r"(?s)No module named 'numpy'.*onnxdiff's dependencies")
    with lacking, open_sides({"a": subject("net.py", None, python=tmp_path / "other")}, Inputs((X,))) as [side]:
        side.capture()


def test_ctrl_c_stays_itself_where_an_import_makes_another_error_of_it():
    Path("net.py").write_text(SMALL)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), open_sides({"a": subject("net.py", None)}, Inputs((X,))):
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt as interrupt:
                raise ImportError("initialization failed") from interrupt
    finally:
        signal.signal(signal.SIGINT, previous)
