"""One `compare --watch` over a series of edits. Each of its reports must be that of a fresh run."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

import onnxdiff
from onnxdiff.cli.watch import WAITING

MODEL = """\
import numpy as np
import paddle
import paddle.nn.functional as F
import shared
{imports}

class Net(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.second = paddle.nn.Linear(4, 4), paddle.nn.Linear(4, 4)

    def forward(self, x):
        x = F.leaky_relu(self.first(x), {slope})
        x = F.hardtanh(self.second(x), -{limit}, {limit})
        return x * shared.GAIN


def build():
    print(file=open("built_{side}.log", "a"))
    net = Net()
    net.set_state_dict(dict({weights}))
    return net
"""
A = MODEL.format(side="a", imports="import parts", slope="parts.SLOPE", limit="900.0", weights='np.load("a.npz")')
B = MODEL.format(
    side="b",
    imports="from safetensors.numpy import load_file",
    slope="0.2",
    limit="900.0",
    weights='load_file("b.safetensors")',
)
PATIENCE = 300  # seconds, after which a test that hangs fails


def weights(seed):
    random = np.random.default_rng(seed)
    shapes = {"first.weight": (4, 4), "first.bias": (4,), "second.weight": (4, 4), "second.bias": (4,)}
    return {name: random.standard_normal(shape, "float32") for name, shape in shapes.items()}


def save(name, text):
    """As editors do that write a draft and rename it."""
    Path(".draft").write_text(text)
    Path(".draft").replace(name)


class Watch:
    def __init__(self, *flags):
        command = [sys.executable, "-m", "onnxdiff", "compare", "a", "b", "--input", "x.npy", "--json", "report.json"]
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        self.process = subprocess.Popen(
            [*command, "--watch", *flags],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env={**environment, "TMPDIR": os.path.abspath("../scratch")},
        )

    def output(self):
        """Of the next run."""
        alarm, lines = threading.Timer(PATIENCE, self.process.kill), []
        alarm.start()
        for line in self.process.stdout:
            if line.startswith(WAITING):
                break
            lines.append(line)
        alarm.cancel()
        return "".join(lines)

    def save_at_once(self, files):
        self.process.send_signal(signal.SIGSTOP)
        for name, text in files.items():
            save(name, text)
        self.process.send_signal(signal.SIGCONT)

    def expect(self, verdict, **options):
        output, built = self.output(), builds()
        report = json.loads(Path("report.json").read_text())
        assert f"{verdict.upper()}  " in output and report["verdict"] == verdict, output
        shutil.rmtree("__pycache__", ignore_errors=True)  # A fresh run would believe it.
        assert report == json.loads(onnxdiff.compare("a", "b", np.load("x.npy"), **options).to_json())
        for side, count in zip("ab", built, strict=True):
            Path(f"built_{side}.log").write_text("\n" * count)
        return output


def builds():
    return tuple(len(Path(f"built_{side}.log").read_text()) for side in "ab")


@pytest.fixture
def start(tmp_path, monkeypatch):
    for name in ("models", "scratch"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "models")
    for name, text in {"a.py": A, "b.py": B, "parts.py": "SLOPE = 0.1\n", "shared.py": "GAIN = 2.0\n"}.items():
        save(name, text)
    np.savez("a.npz", **weights(0))
    save_file(weights(0), "b.safetensors")
    np.save("x.npy", np.random.default_rng(0).standard_normal((2, 4), "float32"))
    # A background job ignores Ctrl-C, and its children would too.
    previous, started = signal.signal(signal.SIGINT, signal.default_int_handler), []
    yield lambda *flags: started.append(Watch(*flags)) or started[-1]
    signal.signal(signal.SIGINT, previous)
    for each in started:
        each.process.kill()
        each.process.communicate()


def test_edits_to_sources_weights_and_inputs(start):
    watch = start()
    watch.expect("mismatch")

    # The same size and the same time, so Python would take the old bytecode.
    before = os.stat("parts.py")
    with open("parts.py", "r+") as file:
        file.write("SLOPE = 0.2\n")
    os.utime("parts.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    output = watch.output()
    assert "MATCH  no finding" in output and "Fixed: definition in leaky_relu a.py:13" in output, output
    # The export of hardtanh is wrong, so that call is replayed, and judged each time.
    assert "Judged 2 of 5 regions again" in output and builds() == (2, 1)

    np.savez(".draft.npz", **weights(1))
    os.replace(".draft.npz", "a.npz")
    assert "New: weights" in watch.expect("mismatch") and builds() == (3, 1)

    save_file(weights(1), ".draft")
    os.replace(".draft", "b.safetensors")
    assert "MATCH  no finding" in watch.output() and builds() == (3, 2)

    save("shared.py", "GAIN = 3.0\n")
    assert "MATCH  no finding" in watch.output() and builds() == (4, 3)

    save("b.py", B.replace("0.2)", "0.3)"))
    assert "New: definition in leaky_relu" in watch.output() and builds() == (4, 4)

    np.save(".draft.npy", np.ones((3, 4), "float32"))
    os.replace(".draft.npy", "x.npy")
    watch.expect("mismatch")

    workers = psutil.Process(watch.process.pid).children()
    watch.process.send_signal(signal.SIGINT)
    assert watch.process.wait(PATIENCE) in (130, -signal.SIGINT)
    assert workers and not any(worker.is_running() for worker in workers) and not os.listdir("../scratch")


def test_errors_patches_and_trials(start):
    save("parts.py", "SLOPE = 0.2\n")
    watch = start("--sync-weights")
    assert "MATCH  no finding" in watch.output()

    save("parts.py", "SLOPE = (\n")
    assert "SyntaxError" in watch.output()
    save("parts.py", "import ctypes\nctypes.string_at(0)\n")
    assert "crashed" in watch.output()
    save("parts.py", "from later import SLOPE\n")
    assert "No module named 'later'" in watch.output()

    save("later.py", "import paddle\nSLOPE = 0.2\npaddle.nn.functional.hardtanh = lambda x, *limits: x.tanh()\n")
    assert "New: definition" in watch.output()

    # The patch must be gone. Paddle reads its flags when it is imported.
    flag = 'import os\nos.environ["FLAGS_check_nan_inf"] = "1"\n'
    a = flag + A + 'assert all(paddle.get_flags("FLAGS_check_nan_inf").values())\n'
    watch.save_at_once({"later.py": "SLOPE = 0.2\n", "a.py": a})
    assert "Fixed: definition" in watch.output()

    # This fault shows only in a trial, for which B is recorded again.
    save("a.py", a.replace("return x * shared.GAIN", "return x * (shared.GAIN if len(x) == 2 else 1.5)"))
    assert "It shows with a batch of 3" in watch.output()
    save("a.py", a)
    assert "Fixed: definition" in watch.expect("match", sync_weights=True)
    assert builds()[1] == 1


def test_the_next_worker_has_started_before_the_edit(start):
    watch = start()
    watch.output()
    waiting = [each.pid for each in psutil.Process(watch.process.pid).children()]
    save("parts.py", f"import os, paddle\nassert os.getpid() in {waiting}\nSLOPE = 0.2\n")
    assert "MATCH  no finding" in watch.output()


def test_each_run_writes_its_patch(start):
    watch = start("--patch", "fix.diff")
    assert "With it the verdict is MATCH" in watch.output()
    assert "-SLOPE = 0.1\n+SLOPE = 0.2" in Path("fix.diff").read_text()

    save("parts.py", "SLOPE = 0.4\n")
    assert "With it the verdict is MATCH" in watch.output()
    assert "-SLOPE = 0.4\n+SLOPE = 0.2" in Path("fix.diff").read_text()

    save("parts.py", "SLOPE = 0.2\n")
    assert "Fixed: definition" in watch.output()
    assert not Path("fix.diff").read_text()
