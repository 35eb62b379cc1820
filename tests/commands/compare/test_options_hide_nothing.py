"""An option may waive what it names. A second fault, often in the very next call, must still show."""

from collections import OrderedDict

import numpy as np
import pytest
from kits import PADDLE, TORCH, weight

import onnxdiff
from onnxdiff.commands.acceptance.toml_file import extended

X = weight("rows", 4, 6, scale=1)
LENGTH = 5
FAULTS = {
    "linear": ("weight", "scaled", "extra"),
    "table": ("table", "scaled", "missing"),
    "tanh": ("scaled", "missing", "other"),
    "leaky": ("slope", "missing", "other", "extra"),
    "softmax": ("axis", "scaled", "other"),
    "shift": ("scaled", "missing", "extra"),
}


def step(kit, kind, name, fault):
    factor = 1 + 0.01 * (1 + int(name[1:]))  # Two faults must not cancel.
    functions = {
        "linear": lambda s, x: s.linear(x),
        "table": lambda s, x: x + s.table,
        "tanh": lambda s, x: kit.ops.tanh(x),
        "leaky": lambda s, x: kit.F.leaky_relu(x, 0.1 if fault == "slope" else 0.2),
        "softmax": lambda s, x: x + kit.F.softmax(x, 0 if fault == "axis" else 1),
        "shift": lambda s, x: x - 0.25,
    }
    run = {
        "scaled": lambda s, x: functions[kind](s, x) * factor,
        "extra": lambda s, x: kit.ops.sin(functions[kind](s, x)),
        "missing": lambda s, x: x,
        "other": lambda s, x: kit.F.silu(x),
    }.get(fault, functions[kind])
    w = weight(name, 6, 6) * (factor if fault in ("weight", "table") else 1)
    block = kit.block(run, **{"linear": kit.linear(w)} if kind == "linear" else {})
    if kind == "table":
        block.register_buffer("table", kit.tensor(w[:4]), **{"persistable" if kit.is_paddle else "persistent": False})
    return block


class Chain:
    """Five steps. An option is about the step `named`, and the fault in the step `other` is none of its business."""

    def __init__(self, seed, named_fault=None, other_faults=lambda fault: True):
        random = np.random.default_rng(seed)
        self.kinds = random.permutation(list(FAULTS))[:LENGTH].tolist()
        self.named = self.kinds.index("linear") if named_fault and "linear" in self.kinds else random.integers(LENGTH)
        if named_fault:
            self.kinds[self.named] = "linear"
        near = np.array([0 if i == self.named else abs(i - self.named) ** -2.0 for i in range(LENGTH)])
        self.other = random.choice(LENGTH, p=near / near.sum())
        self.faults = {
            self.named: (named_fault or random.choice(FAULTS[self.kinds[self.named]]), random.integers(2)),
            self.other: (random.choice([*filter(other_faults, FAULTS[self.kinds[self.other]])]), random.integers(2)),
        }

    def models(self, *faulty):
        for side, kit in enumerate((PADDLE, TORCH)):
            faults = {i: self.faults[i][0] for i in faulty if self.faults[i][1] == side}
            steps = [(f"s{i}", step(kit, kind, f"s{i}", faults.get(i))) for i, kind in enumerate(self.kinds)]
            yield kit.nn.Sequential(*steps) if kit.is_paddle else kit.nn.Sequential(OrderedDict(steps))

    def compare(self, **options):
        return onnxdiff.compare(*self.models(self.named, self.other), X, **options)

    def __str__(self):
        return str(vars(self))


def assert_shows(chain, report):
    assert report.verdict == "mismatch", f"{chain}\n{report}"


SEEDS = range(6)


@pytest.mark.parametrize("seed", SEEDS)
def test_ignore_leaves_the_other_fault(seed):
    chain = Chain(seed)
    # Two faults side by side may share a region, of which nothing can then be said.
    assert (report := chain.compare(ignore=f"s{chain.named}")).verdict != "match", f"{chain}\n{report}"


@pytest.mark.parametrize("seed", SEEDS)
def test_ignoring_a_sound_step_leaves_the_fault(seed):
    chain = Chain(seed)
    assert_shows(chain, onnxdiff.compare(*chain.models(chain.other), X, ignore=f"s{chain.named}"))


@pytest.mark.parametrize("seed", SEEDS)
def test_only_shows_the_fault_that_it_selects(seed):
    chain = Chain(seed)
    assert_shows(chain, chain.compare(only=f"s{chain.other}"))


@pytest.mark.parametrize("seed", SEEDS)
def test_allowing_one_cause_leaves_another(seed):
    chain = Chain(seed, "weight", lambda fault: fault not in ("weight", "table"))
    assert_shows(chain, chain.compare(allow="weights"))
    assert_shows(chain, chain.compare(allow="definition"))


@pytest.mark.parametrize("seed", SEEDS)
def test_an_accepted_difference_leaves_a_new_one(seed, tmp_path):
    chain, file = Chain(seed), tmp_path / "accepted.toml"
    file.write_text(extended(file, onnxdiff.compare(*chain.models(chain.named), X), "Known."), encoding="utf-8")
    assert onnxdiff.compare(*chain.models(chain.named), X, accept=file).verdict == "match", chain
    assert_shows(chain, chain.compare(accept=file))


@pytest.mark.parametrize("seed", SEEDS)
def test_syncing_mends_only_what_a_checkpoint_holds(seed):
    chain = Chain(seed, "weight", lambda fault: fault != "weight")
    assert_shows(chain, chain.compare(sync_weights=True))
