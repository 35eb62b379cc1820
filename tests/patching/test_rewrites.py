"""From an edit to source text, with no model. `@` marks the recorded line, and `$` those that built its layer."""

import subprocess

import pytest

from onnxdiff.core.edits import (
    AddCall,
    AddOperand,
    KeepResult,
    OtherOperand,
    RemoveCall,
    ReplaceCall,
    SetArguments,
    SetConstant,
    SwapOperands,
)
from onnxdiff.core.place import Place
from onnxdiff.core.survey import Survey
from onnxdiff.patching.diff import unified_diff
from onnxdiff.patching.port import Port
from onnxdiff.patching.rewrites import rewrites

FILE = "/port/model.py"
NAMES = {
    "paddle.nn.Conv2D": {"cin": ..., "cout": ..., "kernel_size": ..., "stride": 1, "padding": 0, "bias_attr": None},
    "paddle.nn.LayerNorm": {"normalized_shape": ..., "epsilon": 1e-5},
    "paddle.nn.LeakyReLU": {"negative_slope": 0.01},
    "paddle.nn.Identity": {},
    "paddle.nn.functional.gelu": {"x": ..., "approximate": False},
    "paddle.nn.functional.softmax": {"x": ..., "axis": -1},
    "paddle.Tensor.reshape": {"x": ..., "shape": ...},
}
IMPORTS = "import paddle.nn.functional as F\nfrom paddle import nn\n"


def candidates(source, op, kind, *more):
    lines = (IMPORTS + source).splitlines()
    [line] = [number for number, text in enumerate(lines, 1) if "#@" in text] or [None]
    built = tuple((FILE, number) for number, text in enumerate(lines, 1) if "#$" in text)
    port = Port(Survey("paddle", frozenset(), {"layer": built}, NAMES), {FILE: (IMPORTS + source).encode()})
    texts = map(port.rewritten, rewrites(kind(Place("layer", f"paddle.{op}", FILE, line), *more), port))
    return [each[FILE].decode().removeprefix(IMPORTS) for each in texts if each]


def setting(name, old, new):
    return SetArguments, {name: old}, {name: new}


EPSILON = "nn.LayerNorm", *setting("epsilon", 1e-5, 1e-6)
MODE = "nn.functional.dropout", *setting("training", True, False)
BLOCK = "class Block:\n  def __init__(self, eps=1e-5):\n    self.layer = nn.LayerNorm(8, eps) #$\n"
CASES = {
    "keyword": ("a = nn.LayerNorm(8,  epsilon = 1e-5) #$", EPSILON, "1e-5", "1e-6"),
    "missing": ("a = nn.LayerNorm( #$\n  8,\n)", EPSILON, "8,", "8, epsilon=1e-6,"),
    "not passed on": ("def f(eps):\n  return nn.LayerNorm(8) #$", EPSILON, "8", "8, epsilon=eps"),
    "negated": ("L = 2\nx.clip(min=-L) #@", ("Tensor.clip", *setting("min", -2, -3)), "2", "3"),
    "named constant": ("EPS = 1e-5\na = nn.LayerNorm(8, EPS) #$", EPSILON, "1e-5", "1e-6"),
    "field": ("c = dict(eps=1e-5)\na = nn.LayerNorm(8, c['eps']) #$", EPSILON, "1e-5", "1e-6"),
    "default": (f"{BLOCK}Block() #$", EPSILON, "1e-5", "1e-6"),
    "the caller that ran": (f"{BLOCK}Block(0.00001)\nBlock(1.0e-5) #$", EPSILON, "1.0e-5", "1e-6"),
    "positional": ("nn.Conv2D(1, 1, 3, 1, 1) #$", ("nn.Conv2D", *setting("padding", 1, [0, 0])), "1, 1) ", "1, 0) "),
    "bias": ("nn.Conv2D(1, 1, 3) #$", ("nn.Conv2D", *setting("bias", True, False)), "3)", "3, bias_attr=False)"),
    "mode": ("def f(self, x):\n  return F.dropout(x) #@", MODE, "(x)", "(x, training=self.training)"),
    "fixed mode": ("def f(self, x):\n  return F.dropout(x, training=True) #@", MODE, "True", "self.training"),
    "operand": ("y = x * 2 + x * 0.5 #@", ("Tensor.__mul__", *setting("y", 0.5, 0.25)), "0.5", "0.25"),
    "exponent": (
        "c = Config()\ns = c.d ** -1\ny = x * s #@",
        ("Tensor.__mul__", *setting("y", 1 / 16, 0.25)),
        "-1",
        "-0.5",
    ),
    "sizes": ("x.reshape([n, w, h]) #@", ("Tensor.reshape", *setting("shape", [2, 3, 4], [2, 4, 3])), "w, h", "h, w"),
    "index": ("y = x[:, 0] #@", ("Tensor.__getitem__", *setting("index", [":", 0], [":", -1])), "0", "-1"),
    "constant": ("M = [[.4], [.5]]\nm = f(M) #@", ("f", SetConstant, (0.4, 0.5), (0.4, 0.7)), ".5", "0.7"),
    "result": ("m.masked_fill(c, 0) #@", ("Tensor.masked_fill", KeepResult), "m.m", "m = m.m"),
    "swap": ("y = cat([a, b], 1) #@", ("concat", SwapOperands), "a, b", "b, a"),
    "remove": ("y = 2 * F.relu(a + b) #@", ("nn.functional.relu", RemoveCall), "F.relu", ""),
    "extra index": ("y = x.max(1)[0] #@", ("Tensor.__getitem__", RemoveCall), "[0]", ""),
    "member": ("s = S(a, nn.ReLU()) #$", ("nn.ReLU", RemoveCall), "ReLU", "Identity"),
    "function": (
        "y = F.relu(x) #@",
        ("nn.functional.relu", ReplaceCall, "torch.nn.functional.gelu", {"approximate": True}),
        "relu(x)",
        "gelu(x, approximate=True)",
    ),
    "operator": ("y = a + b * c #@", ("Tensor.__mul__", ReplaceCall, "torch.Tensor.sub", {}), "b * c", "(b - c)"),
    "added": (
        "y = a * b #@",
        ("Tensor.__mul__", AddCall, "torch.softmax", {"axis": 1}),
        "a * b",
        "F.softmax(a * b, axis=1)",
    ),
    "residual": ("def f(x):\n  return g(x) #@", ("g", AddOperand, "torch.Tensor.add"), "g(x)", "g(x) + x"),
    "variable": ("def f(x):\n  y = h(x)\n  return g(x) #@", ("g", OtherOperand), "g(x)", "g(y)"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_first_candidate_is_the_plain_edit(name):
    source, edit, old, new = CASES[name]
    assert candidates(source, *edit)[0] == source.replace(old, new)


@pytest.mark.parametrize(
    ("line", "edit"),
    [
        ("x.reshape([n, -1])", ("Tensor.reshape", *setting("shape", [2, -1], [4, 6]))),
        ("x.reshape([-1, 6])", ("Tensor.reshape", *setting("shape", [-1, 6], [4, 6]))),
        ("x / n", ("Tensor.__div__", *setting("y", 2, 6))),
    ],
)
def test_no_size_of_the_input_is_frozen(line, edit):
    assert candidates(f"def forward(x):\n  n = x.shape[0]\n  return {line} #@", *edit) == []


def test_no_mode_is_frozen():
    assert candidates("def helper(x):\n  return F.dropout(x, training=True) #@", *MODE) == []


def test_a_file_that_is_too_deep_to_parse_is_left_alone():
    assert candidates(f"words = {' + '.join(['w'] * 400)}\na = nn.LayerNorm(8) #$", *EPSILON) == []


SOURCE = "def f(x):\n\t# 缩放\n\ty = '图' and x * 0.5\n\treturn y"
SAVED = {
    "tabs, and no last line end": SOURCE.encode(),
    "CRLF and a BOM": f"{SOURCE}\n".replace("\n", "\r\n").encode("utf-8-sig"),
    "mixed line ends": SOURCE.replace("\n", "\r\n", 1).encode(),
    "GBK": "# coding: gbk\n# 缩放\ny = x * 0.5\n".encode("gbk"),
}


@pytest.mark.parametrize("tool", [["git", "apply"], ["patch", "-p1", "-i"], ["patch", "-p1", "--binary", "-i"]])
@pytest.mark.parametrize("saved", SAVED)
def test_the_diff_applies_and_changes_nothing_else(tmp_path, tool, saved):
    file = tmp_path.resolve() / "my 模型" / "model.py"
    file.parent.mkdir()
    file.write_bytes(SAVED[saved])
    old = {str(file): SAVED[saved]}
    port = Port(Survey("paddle", frozenset(), {}, {}), old)
    edit = SetArguments(Place("", "paddle.Tensor.__mul__", str(file), 3), {"y": 0.5}, {"y": 0.25})
    (tmp_path / "fix.diff").write_bytes(
        unified_diff(old, port.rewritten(next(rewrites(edit, port))), tmp_path.resolve())
    )
    subprocess.run([*tool, "fix.diff"], cwd=tmp_path, check=True)
    assert file.read_bytes() == SAVED[saved].replace(b"0.5", b"0.25")
