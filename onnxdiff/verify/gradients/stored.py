"""Judge the gradients that two captures hold. Nothing can be run again, so these are the gradients of one real pass.

1. A weight that only one side trains is a finding.
2. The sides agree if the gradients of all weights, and of the inputs, do.
3. Otherwise the values' gradients say where: at a region that is given equal gradients and passes others back.
   A gap that builds up slowly, or starts in a few elements as at a kink, is left in doubt.
4. Gradients that were taken at other values, as under dropout, are left to `apart.py`.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from onnxdiff.core.arrays import gap, real, relative_gap, rms
from onnxdiff.core.capture import Call
from onnxdiff.core.claims import GRADIENTS, MODEL_GRADIENTS, Agrees, Claim, Differs, Unknown
from onnxdiff.core.operations import CUTTERS, label
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding, SideName, opposite
from onnxdiff.core.result import Result, claimed
from onnxdiff.match.weights import WeightPair
from onnxdiff.recording.trainer import Arrays
from onnxdiff.reference import tolerances
from onnxdiff.verify.experiment import Failed, attempt
from onnxdiff.verify.gradients.apart import doubt_apart
from onnxdiff.verify.gradients.comparison import gradient_gaps, gradient_limit, pieces
from onnxdiff.verify.gradients.witnesses import (
    Disagreement,
    GradientsDiffer,
    GradientWitness,
    LoneParameter,
    LossesDiffer,
)
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.selection import Selection

_ABOUT = (GRADIENTS, MODEL_GRADIENTS)


def verify_stored(models: ModelPair, forward: Result, selection: Selection) -> Result:
    witnesses, doubt = _Gradients(models, selection).judge(forward)
    result = claimed(*(Claim(_ABOUT, Differs(x), "backward", x.regions[-1].index) for x in witnesses))
    if doubt is None:
        return result + claimed(Claim(_ABOUT, Agrees("the other stored gradients are equal"), "backward"))
    note = Finding("unexplained", f"The stored gradients were not judged: {doubt}.", phase="backward")
    return result + Result((Claim(_ABOUT, Unknown(doubt), "backward"),), notes=(note,))


class _Gradients:
    def __init__(self, models: ModelPair, selection: Selection) -> None:
        self._models, self._selection = models, selection
        self._captures = {side: models.sides[side].capture for side in SIDES}
        self._held: Mapping[SideName, Arrays] = {side: self._captures[side].gradients or {} for side in SIDES}
        self._regions = {call.index: region for region in reversed(models.regions) for call in region.a.calls}
        self._gaps = {x.index: relative_gap(*both) for x in models.regions if (both := self._of(x)) is not None}

    def judge(self, forward: Result) -> tuple[list[GradientWitness], str | None]:
        models = self._models
        pairs = [x for x in models.weights if x.layout and not self._selection.leaves_out_place(x.a.call.place)]
        witnesses: list[GradientWitness] = [*self._frozen(pairs), *(() if forward.differs else self._lone())]
        pairs = [pair for pair in pairs if all(self._trains(pair, side) for side in SIDES)]
        gaps = gradient_gaps(pairs, self._pieces)
        drift = max((x.drift for x in forward.regions if x.drift is not None), default=0.0)
        self._limit = gradient_limit([*self._held["a"].values(), *self._held["b"].values()], drift)
        inputs = [x for x in models.regions if x.is_input and x.a.output in self._held["a"]]
        inputs = [x for x in inputs if x.b.output in self._held["b"]]
        apart = {pair: size for pair, size in gaps.items() if size > self._limit}
        starts = [self._regions[x.a.call.index] for x in apart if x.a.call.index in self._regions]
        starts += [region for region in inputs if self._differs(region.index)]
        if not (apart or starts):
            if idle := [x for x in pairs if all(self._reached(x, s) for s in SIDES) and not self._pieces(x)[1].any()]:
                return witnesses, f"the gradient of {idle[0].a.piece.parameter} is zero here, which would hide a fault"
            return witnesses, None if pairs or inputs else "no weight or input has a gradient on both sides"
        sound = not (forward.differs or any(region.result == "ignored" for region in forward.regions))
        # Other dropout masks, or weights that have drifted in earlier steps.
        moved = any(region.is_random for region in models.regions) or self._captures["a"].replaced
        if sound and moved and drift > self._limit:
            found = attempt(doubt_apart, models)
            return witnesses, found.reason if isinstance(found, Failed) else found
        if not sound or drift > self._limit:
            return witnesses, "they differ, and so do the values that they were taken at"
        doubt = None
        for region, source in dict.fromkeys(origin for start in starts for origin in self._origins(start.index)):
            own = next((x for x in apart if self._regions.get(x.a.call.index) is models.regions[region]), None)
            if source is not None and region == source:
                if losses := self._other_losses(models.regions[region]):
                    witnesses.append(losses)
                else:
                    doubt = "the outputs were given other gradients, so the losses outside the models differ"
            elif witness := self._witness(models.regions[region], source, own, apart):
                witnesses.append(witness)
            else:
                doubt = "they drift apart with no clear start, as magnified rounding or a value at a kink makes them"
        return witnesses, doubt or (None if witnesses else "they differ, and no call accounts for it")

    def _other_losses(self, output: Region) -> LossesDiffer | None:
        """Only between loops, whose losses have been brought to one scale. Other captures may draw those gradients."""
        updates = [self._captures[side].update for side in SIDES]
        places = [x.backward for x in updates if x and x.accumulation and x.backward]
        size, both = self._gaps[output.index], self._of(output)
        if len(places) < len(SIDES) or both is None or self._in_few_elements(both):
            return None
        clear = size > max(tolerances.UNRECORDED, tolerances.GROWTH * self._limit)
        return LossesDiffer(self._models, [output], places, size) if clear else None

    def _in_few_elements(self, both: tuple[np.ndarray, np.ndarray]) -> bool:
        """As at a kink."""
        return bool(np.mean(gap(*both) > self._limit * max(rms(both[0]), rms(both[1]))) < tolerances.FAINT)

    def _pieces(self, pair: WeightPair) -> tuple[np.ndarray, np.ndarray]:
        return pieces(pair, self._held["a"], self._held["b"])

    def _trains(self, pair: WeightPair, side: SideName) -> bool:
        return self._captures[side].values[pair[side].piece.parameter].requires_grad

    def _reached(self, pair: WeightPair, side: SideName) -> bool:
        return pair.a.mixes_features and pair[side].piece.parameter in self._held[side]

    def _of(self, region: Region) -> tuple[np.ndarray, np.ndarray] | None:
        a, b = (self._held[side].get(region.subgraph(side).output) for side in SIDES)
        if (a is None and b is None) or self._models.recorded(region, "a").shape != region.layout.shape:
            return None
        zero = np.zeros(region.layout.shape)
        return zero if a is None else real(a), zero if b is None else real(region.layout.to_a(b))

    def _differs(self, index: int) -> bool:
        return self._gaps.get(index, 0.0) > self._limit

    def _origins(self, start: int) -> Iterator[tuple[int, int | None]]:
        """The regions behind which the gap begins, each with the earlier region to which it passes the gap.

        A value's gradient is the sum over its readers, so a reader is to blame only if no other one is given a gap.
        """
        if not self._differs(start):
            yield start, None
            return
        waiting, seen = [start], {start}
        while waiting:
            index = waiting.pop()
            readers = self._models.readers[index]
            if later := [each for each in readers if self._differs(each)]:
                waiting += set(later) - seen
                seen.update(later)
            elif readers:
                cutting = [each for each in readers if self._cut(self._models.regions[each])]
                yield (cutting or [each for each in readers if each in self._gaps] or readers)[0], index
            else:
                yield index, index

    def _cut(self, region: Region) -> tuple[SideName, Call] | None:
        for side in SIDES:
            held, values = self._held[side], self._captures[side].values
            for call in region.subgraph(side).calls:
                passes = any(values[x].requires_grad or x in held for x in call.outputs)
                if not passes and label(call.place.op) in CUTTERS:
                    return side, call
        return None

    def _witness(
        self, region: Region, source: int | None, own: WeightPair | None, apart: Mapping[WeightPair, float]
    ) -> GradientsDiffer | None:
        models = self._models
        if source is not None:
            size, both, own = self._gaps[source], self._of(models.regions[source]), None
        elif own:
            size, both = apart[own], self._pieces(own)
        else:
            return None
        assert both is not None
        entering = max(self._gaps.get(region.index, 0.0), self._limit / tolerances.UNJUDGED_GAIN)
        kink = source is not None and self._in_few_elements(both)
        if kink or size <= max(tolerances.UNRECORDED, tolerances.UNJUDGED_GAIN * entering):
            return None
        found = Disagreement(own, size, f"They differ by {size:.2g} of their size.", size / self._limit)
        return GradientsDiffer(models, [region], [found], None if source is None else self._cut(region))

    def _frozen(self, pairs: list[WeightPair]) -> Iterator[GradientsDiffer]:
        by_region: dict[int, list[Disagreement]] = defaultdict(list)
        for pair in pairs:
            for side in SIDES:
                trained = pair[opposite(side)].piece.parameter in self._held[opposite(side)]
                if trained and not self._trains(pair, side):
                    region = self._regions.get(pair.a.call.index, self._models.regions[-1])
                    by_region[region.index].append(Disagreement(pair, 1.0, "Only one side has one."))
        for index, found in by_region.items():
            yield GradientsDiffer(self._models, [self._models.regions[index]], found)

    def _lone(self) -> Iterator[LoneParameter]:
        models = self._models
        for side in SIDES:
            paired = {pair[side].piece.parameter for pair in models.weights}
            homes = {call.index: region for region in models.regions for call in region.subgraph(side).calls}
            for name, value in self._captures[side].values.items():
                calls = models.graphs[side].consumers[name]
                lone = value.kind == "parameter" and name in self._held[side] and name not in paired
                if lone and calls and not self._selection.leaves_out_place(calls[0].place):
                    yield LoneParameter(models, [homes.get(calls[0].index, models.regions[-1])], side, calls[0], name)
