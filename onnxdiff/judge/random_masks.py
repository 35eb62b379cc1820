"""Judge two spellings of one random mask, by giving both the same outcomes in place of their draws."""

from dataclasses import dataclass, replace

import numpy as np

from onnxdiff.core.operations import label
from onnxdiff.core.program import Program
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding, SideName
from onnxdiff.core.text import sentence
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.model_pair import ModelPair, Setup
from onnxdiff.match.draws import UNIFORM, RandomMask, random_masks
from onnxdiff.reference import tolerances

_GRID = 32
_HALVINGS = 18


@dataclass(frozen=True)
class _Coin:
    """A draw of which only one of two outcomes matters."""

    draws: tuple[float, float]
    """A value for each outcome."""
    chance: float
    """Of the second."""


def applied_masks(models: ModelPair, region: Region) -> dict[SideName, RandomMask] | None:
    """The masks of a region in which each side draws once, and applies what it drew."""
    found = {}
    for side in SIDES:
        calls = region.subgraph(side).calls
        masks = [x for x in random_masks(models.graphs[side], calls) if x.applying[0].index in {c.index for c in calls}]
        if len(masks) != 1 or sum(call.random for call in calls) != 1:
            return None
        found[side] = masks[0]
    return found


def mask_finding(models: ModelPair, region: Region, masks: dict[SideName, RandomMask], setup: Setup) -> Finding | None:
    a, b = (_coin(models, side, masks[side]) for side in SIDES)
    draw_a, draw_b = (masks[side].making[0] for side in SIDES)
    shapes = models.graphs["a"].shape(draw_a.outputs[0]), models.graphs["b"].shape(draw_b.outputs[0])
    names = [*map(models.name, SIDES)]

    def finding(message: str, fix: str) -> Finding:
        return Finding(
            "definition", sentence(message), draw_a.place, draw_b.place, fix=fix, kind=message, region=region.index
        )

    def agree(own: _Coin, outcomes: np.ndarray) -> bool:
        whole = outcomes.size == np.prod(region.layout.shape)
        in_a = region.layout.to_a(outcomes) if whole else outcomes
        drawn: dict[tuple[SideName, int], np.ndarray] = {
            ("a", draw_a.index): np.take(own.draws, in_a).reshape(shapes[0]),
            ("b", draw_b.index): np.take(b.draws, outcomes),
        }
        return models.compare(region, replace(setup, drawn=drawn)).agrees

    if np.prod(shapes[0]) != np.prod(shapes[1]):
        message = (
            f"The random masks differ in shape: {names[0]} draws {list(shapes[0])}, and {names[1]} {list(shapes[1])}."
        )
        return finding(message, "Draw once for each sample on both sides, or once for each element on both.")
    mixed = np.random.default_rng(0).integers(2, size=shapes[1])
    # One side may draw what to keep, and the other what to drop.
    readings = [
        each for each in (a, _Coin(a.draws[::-1], 1 - a.chance)) if agree(each, mixed) and agree(each, 1 - mixed)
    ]
    if not readings:
        message = "Given the same random mask, the two sides compute other results."
        return finding(message, "Scale what is kept alike, as a rule by 1 / (1 - rate), and mask the same axis.")
    if all(abs(each.chance - b.chance) > tolerances.VISIBLE for each in readings):
        message = f"The random masks have other rates: an outcome of chance {readings[0].chance:.4g} in {names[0]} "
        return finding(f"{message}has {b.chance:.4g} in {names[1]}.", "Use the same rate, and keep 1 - rate.")
    return None


def _coin(models: ModelPair, side: SideName, mask: RandomMask) -> _Coin:
    evaluator, (draw, *rest) = models.sides[side], mask.making
    tensors, arguments = evaluator.capture.tensors, draw.arguments
    if label(draw.place.op) not in UNIFORM:
        given = np.ravel(arguments["p"] if isinstance(arguments.get("p"), float) else tensors[draw.inputs[-1]])
        if given.min() != given.max():
            raise NotEvaluable("its random mask has a chance of its own for each element")
        return _Coin((0.0, 1.0), float(given[0]))
    low, high = arguments.get("min", arguments.get("from", 0.0)), arguments.get("max", arguments.get("to", 1.0))
    program, drawn = Program.of(rest, mask.making[-1].outputs[:1]), draw.outputs[0]

    def outcome(share: float) -> bytes:
        value = np.full_like(tensors[drawn], low + share * (high - low))
        [result] = program.run(evaluator.plain, lambda name: value if name == drawn else tensors[name])
        if result.min() != result.max():
            raise NotEvaluable("its random mask has a chance of its own for each element")
        return result.tobytes()

    shares = np.linspace(1e-6, 1 - 1e-6, _GRID)
    outcomes = [*map(outcome, shares)]
    steps = [index for index in range(_GRID - 1) if outcomes[index] != outcomes[index + 1]]
    if len(steps) != 1:
        raise NotEvaluable("its random draw is not cut at one threshold")
    below, above = shares[steps[0] : steps[0] + 2]
    for _ in range(_HALVINGS):
        middle = (below + above) / 2
        below, above = (middle, above) if outcome(middle) == outcomes[0] else (below, middle)
    return _Coin((low + shares[0] * (high - low), low + shares[-1] * (high - low)), 1 - above)
