"""Pairs of models from short pieces of source, in which `<<paddle|torch>>` stands where the two differ."""

import linecache
import re

import numpy as np

import onnxdiff


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


ARRAYS = {
    "x": normal(0, 2, 4, 6, 6),
    "cube": normal(1, 4, 4, 4),
    "m": normal(2, 6, 4),
    "square": normal(3, 4, 4),
    "p": np.random.default_rng(4).dirichlet(np.ones(4), 6).astype("float32"),
    "w": np.array([0.5, 1, 2, 3], "float32"),
    "grid": np.tanh(normal(5, 2, 3, 3, 2)),
    "labels": np.array([2, 1, 0, 3, 1, 0]),
    "padded_labels": np.array([2, -100, 0, 3, 1, 0]),
    "cube_labels": np.random.default_rng(6).integers(0, 4, (4, 4)),
    "text": np.array([[1, 2], [3, 1], [2, 3], [1, 3]]),
    "frames": np.full(4, 4),
    "letters": np.full(4, 2),
}
OTHER = {"paddle": "torch", "torch": "paddle"}

_HEAD = """\
import <<paddle|torch>>
import <<paddle|torch>> as ops
import <<paddle|torch>>.nn.functional as F
from <<paddle|torch>> import nn
<<paddle.seed|torch.manual_seed>>(0)
class Net(nn.<<Layer|Module>>):
    def __init__(self, branches):
        super().__init__()
        self.names = list(branches)
        for name, branch in branches.items():
            setattr(self, name, branch)
    def forward(self, {names}):
        return {{name: getattr(self, name)({names}) for name in self.names}}
"""
_BRANCH = """\
class {name}(nn.<<Layer|Module>>):
    def __init__(self):
        super().__init__()
        {built}
    def forward(self, {names}):
        {run}
"""


def build(framework, snippets, folder, names=ARRAYS):
    """One model with a branch for each snippet, so that one export serves them all.

    A snippet's statements are parted by `; `. Those that set `self.` build layers, and the last is the result.
    """
    parts, names = [_HEAD.format(names=", ".join(names))], ", ".join(names)
    for name, snippet in snippets.items():
        *statements, result = re.sub(r"<<(.*?)\|(.*?)>>", r"\1" if framework == "paddle" else r"\2", snippet).split(
            "; "
        )
        built = [each for each in statements if each.startswith("self.")]
        run = [*(each for each in statements if each not in built), f"return {result}"]
        parts.append(_BRANCH.format(name=name, names=names, built="\n        ".join(built), run="\n        ".join(run)))
    source = re.sub(r"<<(.*?)\|(.*?)>>", r"\1" if framework == "paddle" else r"\2", "".join(parts))
    path, scope = folder / f"model_{framework}.py", {}
    path.write_text(source)
    linecache.checkcache(str(path))
    exec(compile(source, path, "exec"), scope)
    return scope["Net"]({name: scope[name]() for name in snippets})


def by_branch(entries, snippets):
    def branch(entry):
        return (entry.a or entry.b).module.partition(".")[0] if entry.a or entry.b else None

    return {name: [each for each in entries if branch(each) == name] for name in snippets}


def compare(port, snippets, folder, **options):
    names = [name for name in ARRAYS if any(re.search(rf"(?<![.\w]){name}\b(?!=)", each) for each in snippets.values())]
    models = [build(framework, snippets, folder, names) for framework in (port, OTHER[port])]
    return onnxdiff.compare(*models, {name: ARRAYS[name] for name in names}, **options)
