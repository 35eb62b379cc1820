import os
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import onnxdiff
from onnxdiff.core.registry import load_converter
from onnxdiff.recording.cache import FragmentCache
from onnxdiff.testing import assert_match

pytestmark = pytest.mark.usefixtures("patched")
X = np.random.default_rng(0).standard_normal((6, 4, 4), dtype=np.float32)
SUITE = """
[defaults]
model = "softmax"

[[check]]
name = "tame"
random-input = "2x4"

[[check]]
name = "large"
random-input = "2x4:float32:-900..900"
"""


@pytest.fixture(scope="module")
def patched():
    """Patching Paddle takes longer than a comparison of these models."""
    with load_converter("paddle").prepare():
        yield


class Calls(paddle.nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_assert_match_fails_with_the_report():
    assert assert_match(Calls(F.relu), Calls(F.relu), X).verdict == "match"
    with pytest.raises(AssertionError, match=r"(?s)found a mismatch.*MISMATCH.*definition.*tanh"):
        assert_match(Calls(F.relu), Calls(paddle.tanh), X)


def test_assert_match_fails_what_is_inconclusive(tmp_path):
    onnxdiff.capture(Calls(lambda x: paddle.to_tensor(np.tanh(x.numpy()))), X, tmp_path)
    with pytest.raises(AssertionError, match=r"(?s)is inconclusive.*Not judged"):
        assert_match(Calls(F.relu), tmp_path)


def test_loading_the_plugin_imports_nothing_heavy():
    code = "import sys, pytest; old = {*sys.modules}; import onnxdiff.testing.plugin; print(*{*sys.modules} - old)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"onnxdiff"}


def test_two_xdist_workers_share_one_cold_cache(tmp_path):
    (folder := tmp_path / "my models").mkdir()
    (folder / "softmax.py").write_text("import paddle\ndef build(): return paddle.nn.LogSoftmax()")
    (folder / "all.onnxdiff.toml").write_text(SUITE)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-n", "2", "-v", "-p", "no:hypothesispytest", "--junitxml", "r.xml"],
        cwd=tmp_path,
        env={**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "[gw0]" in done.stdout and "[gw1]" in done.stdout, done.stdout
    cases = {case.get("name"): case.find("failure") for case in ElementTree.parse(tmp_path / "r.xml").iter("testcase")}
    assert cases["tame"] is None
    assert "kernel" in cases["large"].text and "onnxdiff check softmax --random-input" in cases["large"].text
    cache = FragmentCache(tmp_path / "cache" / "onnxdiff" / "fragments")
    [entry] = cache.folder.iterdir()
    assert cache.get(entry.name).op_types
