"""Draw a mutant, learn natively whether it differs from its original, and grade onnxdiff's report on it."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from kits import PADDLE, TORCH, Kit

import onnxdiff
from mutation import changes, hidden
from mutation.changes import KINDS, Change, pick, respelled
from mutation.pairs import Pair, pair_for, pair_name, results, sequence_pair
from mutation.planting import Site, in_float64, sites_of
from mutation.sequences import SOURCES
from mutation.ties import keeps_ties
from mutation.truth import DIFFERENT, EQUAL, gap, graded, truth_of

FRESH_INPUTS = 4
FAMILIES = (*["call"] * 4, *["magnitudes"] * 2, "respelled call", *["hidden"] * 6)
FIRST_MIXED_SEED = 700
"""Earlier seeds are all of the family "call", since the tests name some of them."""

WRAPS: dict[str, Callable[[Kit, Any, Any, Any], Any]] = {
    "none": lambda kit, block, y, mask: y,
    "argmax": lambda kit, block, y, mask: y.argmax(_last_axis(y)),
    "threshold": lambda kit, block, y, mask: y > 0,
    "mask": lambda kit, block, y, mask: y * mask,
    "zero gain": lambda kit, block, y, mask: kit.ops.tanh(y * block.gain + 0.5),
}


@dataclass(frozen=True)
class Mutant:
    seed: int
    pair: Pair
    kind: str
    site: Site
    change: Change
    gap: float
    wrap: str
    torch_side: str

    def truth(self, verdict: str) -> str:
        """The search for ties is costly, and only a match needs it."""
        if self.gap < DIFFERENT:
            return truth_of(self.gap)
        return "equal" if verdict == "match" and self._is_wrapped_away() else "different"

    def _is_wrapped_away(self) -> bool:
        inputs = _inputs(self.pair, self.seed)

        def is_kept(position: int) -> bool:
            def original(inputs: dict) -> np.ndarray:
                y = _in_float64(self.pair, [inputs])[position]
                return np.moveaxis(y, _last_axis(y), -1)

            def changed(inputs: dict) -> np.ndarray:
                with self.change.plant(self.pair.double):
                    return original(inputs)

            same = gap([*map(original, inputs)], [*map(changed, inputs)]) <= EQUAL
            return same or keeps_ties(original, changed, inputs, with_zero=self.wrap == "threshold")

        outputs = range(len(_in_float64(self.pair, inputs[:1])))
        return self.wrap in ("argmax", "threshold") and all(map(is_kept, outputs))

    def compare(self, changed: bool = True, **options: Any) -> onnxdiff.Report:
        inputs, wrap = self.pair.draw(np.random.default_rng([self.seed, 0])), WRAPS[self.wrap]
        shapes = [y.shape for y in results(self.pair.torch, {key: torch.tensor(x) for key, x in inputs.items()})]
        random = np.random.default_rng(self.seed)
        masks = [(random.random(shape) < 0.05).astype("f") for shape in shapes] if self.wrap == "mask" else []

        def wrapped(kit: Kit, model: Any) -> Any:
            def run(block: Any, *arrays: Any) -> Any:
                outputs = results(block.model, dict(zip(inputs, arrays, strict=False)))
                given = arrays[len(inputs) :] or [None] * len(outputs)
                return [wrap(kit, block, y, mask) for y, mask in zip(outputs, given, strict=True)]

            block = kit.block(run, model=model, **{"gain": np.zeros(1, "f")} if self.wrap == "zero gain" else {})
            block.eval()
            return block

        models = [wrapped(PADDLE, self.pair.paddle), wrapped(TORCH, self.pair.torch)]
        with self.change.plant(self.pair.torch) if changed else nullcontext():
            return onnxdiff.compare(
                *models[:: 1 if self.torch_side == "b" else -1], [*inputs.values(), *masks], **options
            )


def draw(seed: int, pair: Pair, kinds: tuple[Callable, ...]) -> Mutant:
    """A change after which the model fails, or gives other shapes or NaN, is drawn again."""
    random = np.random.default_rng([seed, 100])
    inputs = _inputs(pair, seed)
    given = {key: torch.tensor(x) for key, x in inputs[0].items()}
    sites = sites_of(pair.torch, lambda: results(pair.torch, given))
    wrap, torch_side = pick(random, ["none"] * 3 + list(WRAPS)), pick(random, "abb")
    before = _in_float64(pair, inputs)
    while True:
        kind = pick(random, kinds)
        for index in random.permutation(len(sites))[:40]:
            if (change := kind(sites[index], random, pair.torch)) is None:
                continue
            try:
                with change.plant(pair.torch):
                    finite = all(y.isfinite().all() for y in results(pair.torch, given))
                with change.plant(pair.double):
                    after = _in_float64(pair, inputs)
            except Exception:  # Whatever torch or the model raises.
                continue
            if finite and all(x.shape == y.shape and np.isfinite(y).all() for x, y in zip(before, after, strict=True)):
                return Mutant(seed, pair, kind.__name__, sites[index], change, gap(before, after), wrap, torch_side)


def _inputs(pair: Pair, seed: int) -> list[dict]:
    return [pair.draw(np.random.default_rng([seed, index])) for index in range(1 + FRESH_INPUTS)]


def _last_axis(y: Any) -> int:
    return max(axis for axis, size in enumerate(y.shape) if size > 1)


def _in_float64(pair: Pair, inputs: list[dict]) -> list[np.ndarray]:
    """The outputs ahead of any wrap: as with a gain of 1 or a full mask, and before an argmax hides them."""
    outputs = []
    for each in inputs:
        tensors = {key: torch.tensor(x.astype("d") if x.dtype.kind == "f" else x) for key, x in each.items()}
        with in_float64():
            outputs += results(pair.double, tensors)
    return [y.detach().numpy() for y in outputs]


def outcome(mutant: Mutant, truth: str, report: onnxdiff.Report) -> str:
    # Two swapped weights are two findings, and a changed weight has one for each call that reads it.
    most = 1 + (mutant.kind in ("swapped", "weight"))
    return graded(report, truth, lambda: _names_the_change(mutant, report), most)


def _names_the_change(mutant: Mutant, report: onnxdiff.Report) -> bool:
    own, other = mutant.torch_side, "a" if mutant.torch_side == "b" else "b"
    module = f"model.{mutant.site.module}".rstrip(".")
    for place in filter(None, (getattr(finding, own) for finding in report.findings)):
        if place.module == module and (place.file == changes.__file__ or mutant.kind in ("weight", "dropped")):
            return True
    # A dropped call has a place on Paddle's side only. The unchanged pair's regions say which that is.
    counterparts = {
        place
        for region in mutant.compare(changed=False).regions
        if any(place.module == module for place in getattr(region, own))
        for place in getattr(region, other)
    }
    return any(getattr(finding, other) in counterparts for finding in report.findings)


def trial(seed: int, ports: Path | None = None) -> dict[str, Any]:
    random = np.random.default_rng([seed, 300])
    family = pick(random, FAMILIES) if seed >= FIRST_MIXED_SEED else "call"
    if family == "hidden":
        return hidden.trial(seed)
    if family == "magnitudes":
        name = pick(random, [source for source in SOURCES if source != "features"])
        mutant = draw(seed, sequence_pair(name, seed % 2), (*KINDS, respelled))
    else:
        name = pair_name(seed, ports)
        mutant = draw(seed, pair_for(seed, ports), KINDS if family == "call" else (respelled,))
    report = mutant.compare()
    truth = mutant.truth(report.verdict)
    return {
        "seed": seed,
        "outcome": outcome(mutant, truth, report),
        "truth": truth,
        "verdict": report.verdict,
        "pair": name,
        "kind": mutant.kind,
        "wrap": mutant.wrap,
        "change": f"{mutant.site.name} in '{mutant.site.module}' of {mutant.torch_side}: {mutant.change.text}",
        "gap": mutant.gap,
        "report": str(report),
    }
