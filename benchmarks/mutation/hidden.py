"""Mutants that give the original's output on the input that onnxdiff gets.

Most have a fault that another input, trained weights or a second call shows. The others are equal respellings.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from kits import PADDLE, TORCH, Kit

import onnxdiff
from mutation.changes import pick
from mutation.layers import LAYERS, USUAL_LENGTH, VARIANTS, WIDTH
from mutation.sequences import SOURCES, Network
from mutation.truth import EQUAL, gap, graded, truth_of


@dataclass(frozen=True)
class Use:
    """How a model is run."""

    batch: int
    length: int
    padded: bool = False
    trained: bool = False
    calls: int = 1


SHOWN_BY = {
    "size": {"length": 301},
    "batch": {"batch": 3},
    "mask": {"padded": True},
    "zeros": {"trained": True},
    "state": {"calls": 2},
}


@dataclass(frozen=True)
class Hidden:
    seed: int
    kind: str
    network: Network
    layer: str
    variant: str
    given: Use
    wrap: str
    torch_side: str

    def outputs(self, kit: Kit, use: Use, *, changed: bool) -> list[np.ndarray]:
        """Of a new model, natively, ahead of any argmax. Torch runs in float64."""
        model = self.network.model(kit, trained=use.trained, variants={self.layer: self.variant} if changed else None)
        random, outputs = np.random.default_rng([self.seed, 0]), []
        for _ in range(use.calls):
            arrays = self.network.inputs(random, use.batch, use.length, padded=use.padded)
            if kit is TORCH:
                model, arrays = model.double(), [x.astype("d") if x.dtype.kind == "f" else x for x in arrays]
            outputs.append(model(*map(kit.tensor, arrays)).detach().numpy())
        return outputs

    def gap_in(self, use: Use) -> float:
        """Also checks that Paddle's model is the original in this use."""
        original = self.outputs(TORCH, use, changed=False)
        assert gap(original, self.outputs(PADDLE, use, changed=False)) < 1e-3, "the pair differs before the change"
        return gap(original, self.outputs(TORCH, use, changed=True))

    def gap(self) -> float:
        """A fault is measured in the use that shows it, and a respelling in all of them."""
        kinds = SHOWN_BY if self.kind == "respelled" else [self.kind]
        return max(self.gap_in(replace(self.given, **SHOWN_BY[kind])) for kind in kinds)

    def compare(self) -> onnxdiff.Report:
        def wrapped(kit: Kit, variants: dict[str, str]) -> Any:
            def run(s: Any, *arrays: Any) -> Any:
                y = s.model(*arrays)
                return y.argmax(-1) if self.wrap == "argmax" else y

            block = kit.block(run, model=self.network.model(kit, trained=False, variants=variants))
            block.eval()
            return block

        models = [wrapped(PADDLE, {}), wrapped(TORCH, {self.layer: self.variant})]
        inputs = self.network.inputs(np.random.default_rng([self.seed, 0]), self.given.batch, self.given.length)
        return onnxdiff.compare(*models[:: 1 if self.torch_side == "b" else -1], inputs)

    def is_named_by(self, finding: onnxdiff.Finding) -> bool:
        return any(place.module.split(".")[:2] == ["model", self.layer] for place in (finding.a, finding.b) if place)


def draw(seed: int) -> Hidden:
    """A mutant whose given input shows the change is drawn again, with the same variant."""
    random = np.random.default_rng([seed, 200])
    kind = pick(random, sorted(VARIANTS))
    layer, variant = pick(random, VARIANTS[kind])
    others = random.choice(sorted(set(LAYERS) - {layer}), 2, replace=False).tolist()
    network = Network(pick(random, list(SOURCES)), tuple(random.permutation([layer, *others]).tolist()), str(seed))
    wrap, torch_side = pick(random, ["none"] * 3 + ["argmax"]), pick(random, "abb")
    for _ in range(100):
        given = Use(pick(random, (1, 2)), pick(random, (WIDTH, USUAL_LENGTH)))
        mutant = Hidden(seed, kind, network, layer, variant, given, wrap, torch_side)
        if mutant.gap_in(given) <= EQUAL:
            return mutant
    raise AssertionError(f"no input hides '{variant}'")


def trial(seed: int) -> dict[str, Any]:
    with torch.no_grad():
        mutant = draw(seed)
        measured = mutant.gap()
    report, truth = mutant.compare(), truth_of(measured)
    where = f"'{mutant.layer}' of {mutant.torch_side}, among {', '.join(mutant.network.layers)}"
    return {
        "seed": seed,
        "outcome": graded(report, truth, lambda: any(map(mutant.is_named_by, report.findings))),
        "truth": truth,
        "verdict": report.verdict,
        "pair": mutant.network.source,
        "kind": "respelled layer" if mutant.kind == "respelled" else f"hidden by {mutant.kind}",
        "wrap": mutant.wrap,
        "change": f"{where}, at batch {mutant.given.batch} and length {mutant.given.length}: {mutant.variant}",
        "gap": measured,
        "report": str(report),
    }
