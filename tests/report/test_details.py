import json
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from onnxdiff.core.encoding import short_number
from onnxdiff.core.layout import Layout
from onnxdiff.core.place import Place
from onnxdiff.diagnose.error_profile import bounded_profile, sampled_profile
from onnxdiff.diagnose.sources import quoted_sources
from onnxdiff.reference.bounded import Bounded

MODEL = """class Other:
    def __init__(self):
        self.pool = 1

class Net:
    def __init__(self):
        self.pool = Pool(
            3)  # 池化
        self.twice = 1
        self.twice = 2

    def forward(self, x):
        x = self.pool(x)
        return self.twice(x)
"""


def test_gradient_errors_lie_beyond_their_bound_only_at_the_fault(trained):
    forward, backward, step = trained.findings
    assert [forward.phase, backward.phase, step.phase] == ["forward", "backward", "step"]
    excess, drift = zip(*trained.details["gradients"], strict=True)
    assert len(excess) == len(trained.regions)
    assert [index for index, each in enumerate(excess) if each is None] == [forward.region]
    assert [index for index, each in enumerate(excess) if each and float(each) > 1] == [backward.region]
    assert drift[0] > 0.1 and drift[forward.region] is None
    assert [each > 1 for each in trained.details["updates"]] == [True, True]


def test_the_details_take_one_line_of_the_json(trained):
    line = trained.to_json().splitlines()[-2]
    assert json.loads(f"{{{line}}}") == {"details": json.loads(json.dumps(trained.details))}
    assert len(line) < 2000 * len(trained.regions)


def test_a_map_shows_the_elements_outside_their_bound():
    b = np.ones((2, 3, 4))
    a = b + 1e-9
    a[1, 2, 0], a[0, 0, 3] = 2, np.nan
    profile = bounded_profile(Bounded(a, np.full(a.shape, 1e-6)), Bounded(b))
    last_axes, first_axes = (each["rows"].split() for each in profile["maps"])
    marked = {(y, x): code for y, row in enumerate(last_axes) for x, code in enumerate(row) if not code.islower()}
    assert marked == {(2, 0): "Z", (0, 3): "!"}
    assert first_axes[1][2] == "Z" and sorted(profile["counts"].values()) == [1, 1, 22]


def test_a_large_tensor_is_sampled_in_its_layout_with_its_borders():
    b = np.arange(4 * 200 * 200 * 32, dtype=np.float32).reshape(4, 200, 200, 32)
    layout = Layout.transposing(b.shape, (0, 3, 1, 2))
    a = np.array(layout.to_a(b))
    a[:, :, -1] += 1000
    tracemalloc.start()
    profile = sampled_profile(a, b, layout)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < b.nbytes / 10 and len(json.dumps(profile)) < 600
    *inner, last = profile["maps"][0]["rows"].split()
    assert Counter("".join(inner)).keys() == {"."} and "." not in last


@pytest.mark.parametrize("array", [np.array(1.5), np.array([True, False]), np.array([1j, 2]), np.full(3, np.inf)])
def test_any_kind_of_tensor_has_a_profile(array):
    profile = sampled_profile(array, np.zeros_like(array), Layout.flat(array.shape))
    assert sum(profile["counts"].values()) == array.size and set(profile["counts"]) != {"."}
    json.dumps(profile, allow_nan=False)


def test_rounding_a_number_keeps_it_past_its_bound():
    assert short_number(1.00001) > 1 and short_number(0.123456) == 0.1235


@pytest.mark.parametrize(("head", "encoding", "newline"), [("", "utf-8-sig", "\r\n"), ("# coding: gbk", "gbk", "\n")])
def test_a_layer_is_quoted_with_its_constructor(head, encoding, newline, tmp_path):
    file = tmp_path / "net.py"
    file.write_text(f"{head}\n{MODEL}", encoding=encoding, newline=newline)
    places = [Place(module, "op", str(file), line) for module, line in [("a.pool", 14), ("twice", 15), ("gone", 99)]]
    pool, twice = quoted_sources(("a", place) for place in places).values()
    assert pool == [(8, "self.pool = Pool("), (9, "    3)  # 池化"), (14, "x = self.pool(x)")]
    assert twice == [(15, "return self.twice(x)")]


WITH_SECRETS = """class Net:
    def __init__(self):
        self.名 = "SECRET"; self.fc = Linear(); self.other = "SECRET"
        self.hub = load("name", token="SECRET")
        self.token = "SECRET"
    def forward(self, x):
        if x.any():
            key = "SECRET"; x = self.fc(x)
        return self.hub(
            x)
"""


def test_nothing_beside_the_statements_is_quoted(tmp_path):
    (file := tmp_path / "net.py").write_text(WITH_SECRETS, encoding="utf-8")
    places = [Place(module, "op", str(file), line) for module, line in [("", 7), ("fc", 8), ("hub", 9)]]
    assert list(quoted_sources(("a", place) for place in places).values()) == [
        [(7, "if x.any():")],
        [(3, "self.fc = Linear()"), (8, "    x = self.fc(x)")],
        [(4, 'self.hub = load("name", token="...")'), (9, "return self.hub("), (10, "    x)")],
    ]
