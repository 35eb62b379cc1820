"""Judge two spellings of one random mask, by giving both the same outcomes in place of their draws."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxdiff.core.claims import Agrees, Differs, Status
from onnxdiff.core.draws import seeded
from onnxdiff.core.operations import label
from onnxdiff.core.program import Program
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.errors import NotEvaluable
from onnxdiff.match.draws import UNIFORM, RandomMask, random_masks
from onnxdiff.reference import tolerances
from onnxdiff.verify.changes import OtherResults
from onnxdiff.verify.experiment import Experiment
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.witnesses import DrawsDiffer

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


def verify_masks(plain: Experiment, region: Region, masks: Mapping[SideName, RandomMask]) -> Status:
    a, b = (_coin(plain.models, side, masks[side]) for side in SIDES)
    calls = {side: masks[side].making[0] for side in SIDES}
    shapes = {side: plain.models.graphs[side].shape(calls[side].outputs[0]) for side in SIDES}

    def agree(own: _Coin, outcomes: np.ndarray) -> bool:
        whole = outcomes.size == np.prod(region.layout.shape)
        in_a = np.take(own.draws, region.layout.to_a(outcomes) if whole else outcomes).reshape(shapes["a"])
        drawn = plain.changed(
            OtherResults("a", calls["a"].index, lambda _: [in_a]),
            OtherResults("b", calls["b"].index, lambda _: [np.take(b.draws, outcomes)]),
        )
        return drawn.compare(region).agrees

    if np.prod(shapes["a"]) != np.prod(shapes["b"]):
        return Differs(DrawsDiffer(plain, region, "mask shape", calls, shapes))
    mixed = (seeded(0, shapes["b"]) > 0).astype(int)
    # One side may draw what to keep, and the other what to drop.
    readings = [x for x in (a, _Coin(a.draws[::-1], 1 - a.chance)) if agree(x, mixed) and agree(x, 1 - mixed)]
    if not readings:
        return Differs(DrawsDiffer(plain, region, "use of the mask", calls, {}))
    if all(abs(each.chance - b.chance) > tolerances.VISIBLE for each in readings):
        return Differs(DrawsDiffer(plain, region, "mask rate", calls, {"a": readings[0].chance, "b": b.chance}))
    return Agrees("the masks have one rate, and equal masks give equal results")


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
