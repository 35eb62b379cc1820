"""Random pairs of small networks, half of them with one planted fault.

Run as a script, it measures the rates of false alarms, misses and wrong places: `python networks.py 300`.
"""

import sys
from collections import Counter
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
from blocks import BLOCKS, SHAPE
from kits import PADDLE, TORCH

import onnxdiff

GRADIENT_FAULTS = ("detached", "doubled gradient", "frozen")


@dataclass(frozen=True)
class Pair:
    seed: int
    kinds: tuple
    spellings: tuple
    paddle_first: bool
    sync: bool
    backward: bool
    faulty: int | None = None
    fault: str | None = None
    fault_in: int = 0

    def model(self, side):
        kit = PADDLE if self.paddle_first == (side == 0) else TORCH
        owner = "other" if self.sync and side == 0 else "shared"
        blocks = []
        for index, kind in enumerate(self.kinds):
            fault = self.fault if (index, side) == (self.faulty, self.fault_in) else None
            name, spelling = _name(owner, self.seed, index), self.spellings[side][index]
            if fault in GRADIENT_FAULTS:
                blocks.append(_with_gradient_fault(kit, BLOCKS[kind].build(kit, name, spelling, None), fault))
            else:
                blocks.append(BLOCKS[kind].build(kit, name, spelling, fault))
        return kit.nn.Sequential(*blocks)


def _with_gradient_fault(kit, inner, fault):
    if fault == "frozen":
        kit.freeze(list(inner.parameters())[-1])
        return inner
    after = kit.doubling_gradient if fault == "doubled gradient" else lambda y: y.detach()
    return kit.block(lambda s, x: after(s.inner(x)), inner=inner)


def _name(owner, seed, index):
    """Both owners' names have sums of one parity, since a block may pick its kind of layer by that."""
    return f"{owner * 2}.{seed}.{index}"


def draw(seed):
    """Odd seeds carry a fault. Every third pair also compares gradients, and has its fault in those."""
    random = np.random.default_rng(seed)
    kinds = tuple(map(str, random.choice(sorted(BLOCKS), random.integers(3, 8))))
    spellings = tuple(tuple(map(int, random.integers(6, size=len(kinds)))) for _ in range(2))
    paddle_first, sync = random.random() < 0.7, random.random() < 0.4
    faults = [
        (index, fault)
        for index, kind in enumerate(kinds)
        for fault in BLOCKS[kind].definition_faults + (() if sync else BLOCKS[kind].weight_faults)
    ]
    sound = Pair(seed, kinds, spellings, paddle_first, sync, backward=seed % 3 == 0)
    if sound.backward:
        faults = [
            (index, fault)
            for index, kind in enumerate(kinds)
            for fault in GRADIENT_FAULTS
            # Where one side packs its weights, one frozen parameter would be several findings.
            if fault != "frozen" or kind in ("pointwise", "layer_norm", "group_norm", "residual", "excitation")
        ]
    if seed % 2 == 0 or not faults:
        return sound
    faulty, fault = faults[random.integers(len(faults))]
    return replace(sound, faulty=faulty, fault=fault, fault_in=int(random.integers(2)))


def run(pair):
    x = np.random.default_rng(pair.seed).standard_normal(SHAPE).astype("float32")
    return onnxdiff.compare(pair.model(0), pair.model(1), x, sync_weights=pair.sync, backward=pair.backward)


def _indistinguishable(pair):
    """The faulty block's name. Of equal activations in a row, nobody can say which one is missing."""
    runs = groupby(range(len(pair.kinds)), pair.kinds.__getitem__)
    row = next(indices for indices in (list(run) for _, run in runs) if pair.faulty in indices)
    return set(map(str, row if pair.fault == "missing" else [pair.faulty]))


def mistake(pair, report):
    if pair.fault is None:
        return None if report.verdict == "match" and not report.coverage.not_judged else "false alarm"
    if not report.findings:
        return "miss"
    cause = "weights" if pair.fault in BLOCKS[pair.kinds[pair.faulty]].weight_faults else "definition"
    there = [
        finding
        for finding in report.findings
        if (finding.cause, finding.phase) == (cause, "backward" if pair.fault in GRADIENT_FAULTS else "forward")
        and any(place and place.module.split(".")[0] in _indistinguishable(pair) for place in (finding.a, finding.b))
    ]
    if not there:
        return "wrong place"
    return None if len(report.findings) == (2 if pair.fault == "swapped" else 1) else "false alarm"


if __name__ == "__main__":
    pairs = [draw(seed) for seed in range(*map(int, sys.argv[1:]))]
    mistakes = Counter()
    for pair in pairs:
        report = run(pair)
        if found := mistake(pair, report):
            mistakes[found] += 1
            print(found, pair, report, sep="\n", flush=True)
    faults = [pair.fault for pair in pairs if pair.fault]
    print(f"{len(pairs)} pairs, {len(faults)} with a fault, {sum(map(faults.count, GRADIENT_FAULTS))} in a gradient")
    print(*(f"{kind}: {mistakes[kind]}" for kind in ("false alarm", "miss", "wrong place")), sep="\n")
