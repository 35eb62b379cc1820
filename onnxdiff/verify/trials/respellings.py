"""Clear a region that differs or cannot be judged, where the whole models prove to be equal.

Equal outputs alone prove nothing: an argmax, a threshold or a zero hides much. So the region's gap is put into B's
recorded run. If that moves an output, and the real outputs still agree, the rest of A makes up for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain

import numpy as np

from onnxdiff.core.arrays import is_float, real
from onnxdiff.core.claims import MODEL_GRADIENTS, Agrees, Claim, Differs, Unknown, Witness
from onnxdiff.core.draws import perturbed
from onnxdiff.core.program import Program
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SideName
from onnxdiff.core.result import Result
from onnxdiff.reference import tolerances
from onnxdiff.reference.sampling import element_sizes
from onnxdiff.verify.experiment import attempt
from onnxdiff.verify.gradients.witnesses import GradientsDiffer
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.trials.gaps import array_gap, recorded_gap
from onnxdiff.verify.trials.running import Trials
from onnxdiff.verify.witnesses import RegionWitness, ResultsDiffer, WeightsDiffer

_LEAST_TRIALS = 3
_EVIDENCE = "the whole models agree on every trial"


@dataclass(frozen=True, eq=False)
class Respelled(RegionWitness):
    """The region differs, and the whole models do not."""


def cleared(result: Result, models: ModelPair, trials: Trials) -> Result:
    @cache
    def left() -> float | None:
        return _gap_left(models, trials)

    @cache
    def shows(index: int, differs: bool) -> bool:
        if (least := left()) is None:
            return False
        moved = attempt(_moved, models, models.regions[index], trials, differs)
        return isinstance(moved, float) and moved > tolerances.CLEARED * least

    def judged(claim: Claim) -> Claim:
        status, witness, index = claim.status, claim.status.witness, claim.region
        if not isinstance(status, Differs | Unknown) or claim.phase not in ("forward", "backward"):
            return claim
        if claim.phase == "backward":
            whole = (
                MODEL_GRADIENTS in claim.about
                if index is None
                else _leads_to_weights(models, "b", [models.regions[index].b.output])
            )
            doubted = isinstance(status, Unknown) or index in respelled or _is_cut_on_the_way(models, witness)
            spoken_for = trials.runs.backward and whole and doubted and left() is not None
            agree = spoken_for and all(
                each.has_gradients and each.gradient_gap <= tolerances.VISIBLE for each in trials.ran.values()
            )
            return replace(claim, status=Agrees(_EVIDENCE)) if agree else claim
        if index is None or any(about.kind != "output" for about in claim.about):
            return claim
        if isinstance(status, Unknown):
            return replace(claim, status=Agrees(_EVIDENCE)) if witness is None and shows(index, False) else claim
        if not isinstance(witness, ResultsDiffer | WeightsDiffer):
            return claim
        # What the recorded input hides, the trials may hide too. Results of other shapes were only paired badly.
        if witness.hidden and (not witness.divergence or witness.divergence.same_shape):
            return claim
        # The region that makes up for an earlier one gave the same in both runs, so it has no gap of its own.
        makes_up = index in models.after(respelled)
        if not (shows(index, True) or (makes_up and shows(index, False))):
            return claim
        respelled.add(index)
        return replace(claim, status=Agrees(_EVIDENCE, Respelled(witness.experiment, witness.region)))

    respelled: set[int] = set()
    claims = tuple(map(judged, result.claims))
    settled = {old.region for old, new in zip(result.claims, claims, strict=True) if old is not new}
    settled -= {claim.region for claim in claims if isinstance(claim.status, Unknown)}
    regions = tuple(
        replace(region, result="rounding", reason=None) if index in settled else region
        for index, region in enumerate(result.regions)
    )
    return replace(result, claims=claims, regions=regions)


def _is_cut_on_the_way(models: ModelPair, witness: Witness | None) -> bool:
    """Whether one side cuts a gradient that leads to trained weights, whose own gradients would show its lack."""
    if not (isinstance(witness, GradientsDiffer) and witness.cut):
        return False
    side, call = witness.cut
    return _leads_to_weights(models, side, call.inputs)


def _leads_to_weights(models: ModelPair, side: SideName, values: Sequence[str]) -> bool:
    """A trial sees only the parameters' gradients."""
    graph = models.graphs[side]
    read = {*values, *(name for each in graph.behind(values) for name in each.inputs)}
    return any(graph.capture.values[name].requires_grad for name in read & models.paired[side])


def _gap_left(models: ModelPair, trials: Trials) -> float | None:
    """The largest gap of any trial that rounding does not explain. None unless all agree."""
    if not trials.comparable:
        return None
    if not trials.is_random and recorded_gap(models, trials.paths) > tolerances.PARTED:
        return None
    gaps = [tolerances.ROUNDED_CONSTANTS]
    for outcome in chain([trials.given], trials.outcomes()):
        if outcome is None or trials.is_suspect(outcome):
            return None
        wide = trials.wide_gap(outcome.variation)
        gaps.append(outcome.gap if wide is None else min(wide, outcome.gap))
        # Beside a region that pairs badly, there may be a small fault, such as an epsilon.
        if not gaps[-1] <= tolerances.LAST_BITS:
            return None
    return max(gaps) if len(trials.ran) > _LEAST_TRIALS else None


def _moved(models: ModelPair, region: Region, trials: Trials, differs: bool) -> float:
    """How far B's outputs move, if the region gives what it gave in A."""
    side, graph, name = models.sides["b"], models.graphs["b"], region.b.output
    tensors, own, other = side.capture.tensors, models.recorded(region, "a"), models.recorded(region, "b")
    if own.shape == region.layout.shape and own.size == other.size and differs and not models.has_other_sources(region):
        value = region.layout.to_b(own, other.shape).astype(other.dtype)
    elif is_float(other.dtype):
        # There is no gap of its own to put in. An output that follows a slight change shows any other too.
        value = perturbed(other, tolerances.PARTED * element_sizes(real(other)), 0)
    else:
        value = np.roll(other, 1)
    outputs = [side.capture.outputs[each.b] for each in trials.paths]
    later = [call for call in graph.after([name]) if name not in call.outputs]
    results = Program.of(later, outputs).run(side.plain, lambda key: value if key == name else tensors[key])
    smooth = [(x, tensors[output]) for x, output in zip(results, outputs, strict=True) if is_float(x.dtype)]
    return max((array_gap(*each) for each in smooth), default=0.0)
