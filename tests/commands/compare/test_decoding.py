"""Later steps of a decoder cost less than the first, and a fault that only they show is still found."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from expectations import assert_match, only_finding
from kits import PADDLE, TORCH, weight

import onnxdiff
from onnxdiff.evaluation import evaluator

STEPS, WIDTH = 12, 8
START = np.array([[3], [5]])


def decoder(kit, window=STEPS, table=STEPS, slip=STEPS):
    """It sees `window` keys, has positions for `table` steps, and from the step `slip` on its cache forgets a key."""

    def run(s, token):
        keys, tokens = None, []
        for step in range(STEPS):
            position = min(step, table - 1)
            x = s.embed(token) * s.angles[position : position + 1].cos()
            key = s.key(x)
            keys = key if keys is None else kit.concat([keys[:, :-1] if step == slip else keys, key], 1)
            seen = keys[:, max(0, keys.shape[1] - window) :]
            shares = kit.F.softmax(s.query(x) @ kit.permute(seen, 0, 2, 1), -1)
            # The first term decides, so that the tokens stay equal behind a fault.
            token = s.head(x + 0.01 * (shares @ seen)).argmax(-1)
            tokens.append(token)
        return kit.concat(tokens, 1)

    layers = {
        name: kit.linear(weight(name, 20 if name == "head" else WIDTH, WIDTH)) for name in ("key", "query", "head")
    }
    embed = kit.load(kit.nn.Embedding(20, WIDTH), weight=weight("embed", 20, WIDTH, scale=1))
    return kit.block(run, embed=embed, angles=kit.tensor(weight("angles", STEPS, WIDTH, scale=0.01)), **layers)


def test_a_right_decoder_matches():
    report = onnxdiff.compare(decoder(PADDLE, window=9), decoder(TORCH, window=9), START)
    assert_match(report)
    assert not [note for note in report.notes if note.cause == "exporter"]


@pytest.mark.parametrize("fault", [{"window": STEPS - 1}, {"table": STEPS - 1}, {"slip": 8}], ids=str)
def test_a_fault_of_a_late_step_is_found(fault):
    report = onnxdiff.compare(decoder(PADDLE, **fault), decoder(TORCH), START)
    at_fault = only_finding(report).region
    assert at_fault > len(report.regions) / 2
    assert "paddle.Tensor.__getitem__" in [place.op for place in report.regions[at_fault].a]


def masked_decoder(steps, *, masks):
    """Only one side applies the mask, which hides nothing and is made longer at each step."""

    def run(s, x):
        keys, mask = x, torch.ones(len(x), 1, 1, dtype=torch.int64)
        for _ in range(steps):
            scores = x @ keys.mT
            x = s.mix(((scores + (mask - 1) * 1e9) if masks else scores).softmax(-1) @ keys)
            keys, mask = torch.cat([keys, x], 1), torch.cat([mask, torch.ones(len(x), 1, 1, dtype=torch.int64)], 2)
        return x

    return TORCH.block(run, mix=TORCH.linear(weight("mix", WIDTH, WIDTH)))


def test_the_fragments_that_run_grow_as_the_steps_do(monkeypatch):
    counts = Counter()

    def counted(function, *arguments, **options):
        counts[steps] += 1
        return function(*arguments, **options)

    for name in ("evaluate", "move", "run_in_blocks"):
        monkeypatch.setattr(evaluator, name, partial(counted, getattr(evaluator, name)))
    for steps in (10, 30):
        pair = masked_decoder(steps, masks=True), masked_decoder(steps, masks=False)
        assert_match(onnxdiff.compare(*pair, weight("x", 2, 1, WIDTH, scale=1), trials=False))
    assert counts[30] <= 3.3 * counts[10]
