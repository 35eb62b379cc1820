"""Judge the passes after the first, on B's weights of each step.

Only what a model keeps for itself can make these differ: a counter, a buffer, an average of its weights.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import isclose
from pathlib import Path

import numpy as np

from onnxdiff.core.arrays import real, rms
from onnxdiff.core.claims import Agrees, Differs, Observable, Status, Unknown, Witness
from onnxdiff.core.draws import perturbed
from onnxdiff.core.place import Place
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.match.weights import WeightPair
from onnxdiff.recording.trainer import Arrays, Pass, stored
from onnxdiff.reference import formats, tolerances
from onnxdiff.sides.side import both
from onnxdiff.verify.gradients.comparison import as_in_a, gaps_by_name, gradient_limit, pieces
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.randomness import draws_freely
from onnxdiff.verify.updates.comparison import storing_error, update_gap
from onnxdiff.verify.updates.following import Updates

LATER_PASSES = Observable("update", "the losses and gradients of the later steps")


@dataclass(frozen=True, eq=False)
class LaterPassDiffers(Witness):
    models: ModelPair
    passes: Mapping[SideName, Sequence[Pass]]
    step: int
    """Counted from 0."""
    state: WeightPair | None = None
    """Tensors that no optimizer trains, and that have moved apart."""

    @property
    def fault(self) -> str:
        return f"other values in {self.state.a.piece.parameter}" if self.state else "other later steps"

    def own_numbers(self, side: SideName) -> list[tuple[Place, str, float]]:
        """The Python numbers that this side's calls have come to get since the first step, and the other's have not."""
        first, other = set(self.passes[side][0].numbers), self.passes[opposite(side)][self.step].numbers
        changed = [each for each in self.passes[side][self.step].numbers if each not in first]
        return [x for x in changed if not any(isclose(x[2], y[2], rel_tol=tolerances.SCHEDULED) for y in other)]


def verify_later_passes(
    models: ModelPair, updates: Updates, upstream: Mapping[SideName, Arrays], folder: Path
) -> Status:
    """For models whose first pass and whose optimizers agree."""
    is_random = any(region.is_random for region in models.regions)

    def passes(side: SideName) -> list[Pass]:
        return updates.sides[side].passes(updates.inputs[side], upstream[side], is_random)

    @cache
    def shaken() -> list[Pass]:
        inputs = [replace(each, weights=nudged(each.weights, folder)) for each in updates.inputs["b"]]
        return updates.sides["b"].passes(inputs, upstream["b"], is_random)

    a, b = both(lambda: passes("a"), lambda: passes("b"))
    scale = max(abs(each.loss) for each in b) or 1.0

    def gaps(x: Pass, y: Pass, theirs: Arrays) -> np.ndarray:
        losses = abs(x.loss - y.loss) / scale if np.isfinite(y.loss) else 0.0
        return np.nan_to_num([losses, max(gaps_by_name(x.gradients, theirs).values(), default=0.0)], nan=np.inf)

    apart = [gaps(x, y, as_in_a(models, y.gradients)) for x, y in zip(a, b, strict=True)]
    # Two right spellings of one distribution can turn equal draws into other numbers.
    drawn = any(map(draws_freely, models.regions)) and apart[0].max() > tolerances.VISIBLE
    if apart[0][0] > tolerances.BEYOND_PRECISION and not drawn:
        return Unknown("a second run of the first step gives other losses already")
    status: Status = Agrees("what the models keep between steps changes alike")
    for step in range(1, len(a)):
        witness = LaterPassDiffers(models, {"a": a, "b": b}, step)
        if moved := _moved_apart(models, a[step], b[step]):
            return Differs(replace(witness, state=moved[0]))
        if drawn:
            if any(map(witness.own_numbers, SIDES)):
                return Unknown("the calls get other numbers, and random draws hide the effect", witness)
            continue
        # The first pass was judged call by call, so its gap is rounding.
        limit = np.maximum(gradient_limit(b[step].gradients.values()), tolerances.GROWTH * apart[0])
        if (apart[step] > limit).any():
            limit = np.maximum(limit, tolerances.SPREAD * gaps(shaken()[step], b[step], b[step].gradients))
        losses, gradients = apart[step] > limit
        if losses or (gradients and apart[step][1] > tolerances.BEYOND_PRECISION):
            return Differs(witness)
        if gradients:
            status = Unknown("only the gradients differ a little, as a value at a kink makes them", witness)
    return status


def nudged(weights: Arrays, folder: Path) -> Arrays:
    """Off by a few units of roundoff."""
    moved = {}
    for seed, (name, weight) in enumerate(weights.items()):
        moved[name] = perturbed(weight, tolerances.WEIGHT / 2 * formats.unit_of([weight]) * real(weight), seed)
    return stored(moved, folder)


def _moved_apart(models: ModelPair, a: Pass, b: Pass) -> list[WeightPair]:
    """An average of the weights parts long before the loss shows it. Running statistics have a check of their own."""
    starts, found = [models.sides[side].capture.tensors for side in SIDES], []
    for pair in models.weights:
        changed = pair.a.piece.parameter in a.state or pair.b.piece.parameter in b.state
        if changed and pair.layout and pair.a.kind not in ("mean", "variance"):
            sides = zip((a, b), pair, starts, strict=True)
            old = pieces(pair, *starts)
            new = pieces(
                pair, *(each.state if use.piece.parameter in each.state else start for each, use, start in sides)
            )
            unit = formats.unit_of([starts[0][pair.a.piece.parameter], starts[1][pair.b.piece.parameter]])
            allowed = storing_error(np.abs(old[1]) + rms(old[1]), unit)
            if update_gap(new[0] - old[0], new[1] - old[1], allowed) > tolerances.UPDATES_ALIKE:
                found.append(pair)
    return found
