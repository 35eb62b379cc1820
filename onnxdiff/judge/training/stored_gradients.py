"""Judge the gradients that two captures hold. Nothing can be run again, so these are the gradients of one real pass.

1. A weight that only one side trains is a finding.
2. The sides agree if the gradients of all weights, and of the inputs, do.
3. Otherwise the values' gradients say where: at a region that is given equal gradients and passes others back.
   A gap that builds up slowly, or starts in a few elements as at a kink, is left in doubt.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from onnxdiff.core.arrays import gap, real, rms
from onnxdiff.core.capture import Call
from onnxdiff.core.operations import label, short_name
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, Finding, SideName, opposite
from onnxdiff.core.result import GRADIENTS, MODEL_GRADIENTS, Result, observed
from onnxdiff.core.text import sentence
from onnxdiff.judge.consolidation import distinct
from onnxdiff.judge.definitions import call_names
from onnxdiff.judge.model_pair import ModelPair
from onnxdiff.judge.selection import Selection
from onnxdiff.match.weights import WeightPair
from onnxdiff.recording.trainer import Arrays
from onnxdiff.reference import formats, tolerances


def judge_stored_gradients(models: ModelPair, forward: Result, selection: Selection) -> Result:
    findings, doubt = _Gradients(models, selection).judge(forward)
    result = observed(GRADIENTS, distinct(findings), doubt)
    result += Result(observed(MODEL_GRADIENTS, findings, doubt).observations)
    note = Finding("unexplained", f"The stored gradients were not judged: {doubt}.", phase="backward")
    return result + Result(notes=(note,) if doubt else ())


def pieces(pair: WeightPair, a: Arrays, b: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """Both sides' arrays for a pair of weights, arranged as in A. One that is missing is zero."""
    assert pair.layout is not None
    zero = np.zeros(pair.layout.shape)
    x = pair.a.piece.read(a) if pair.a.piece.parameter in a else zero
    return real(x), real(pair.layout.to_a(pair.b.piece.read(b)) if pair.b.piece.parameter in b else zero)


def relative_gap(x: np.ndarray, y: np.ndarray, floor: float = 0.0) -> float:
    distance = gap(x, y)
    return rms(distance) / (max(rms(x), rms(y), floor) or 1.0) if np.isfinite(distance).all() else np.inf


class _Gradients:
    def __init__(self, models: ModelPair, selection: Selection) -> None:
        self._models, self._selection = models, selection
        self._captures = {side: models.sides[side].capture for side in SIDES}
        self._held: Mapping[SideName, Arrays] = {side: self._captures[side].gradients or {} for side in SIDES}
        self._regions = {call.index: region for region in reversed(models.regions) for call in region.a.calls}
        self._gaps = {x.index: relative_gap(*both) for x in models.regions if (both := self._of(x)) is not None}

    def judge(self, forward: Result) -> tuple[list[Finding], str | None]:
        models = self._models
        pairs = [x for x in models.weights if x.layout and not self._selection.leaves_out_place(x.a.call.place)]
        findings = [*self._frozen(pairs), *self._lone({x.region for x in forward.findings})]
        pairs = [pair for pair in pairs if all(self._trains(pair, side) for side in SIDES)]
        sizes = {pair: rms(pieces(pair, *self._held.values())[1]) for pair in pairs}
        floor = tolerances.FAINT * max(sizes.values(), default=0.0)
        gaps = {pair: relative_gap(*pieces(pair, *self._held.values()), floor) for pair in pairs}
        unit = formats.unit_of([*self._held["a"].values(), *self._held["b"].values()])
        drift = max((x.drift for x in forward.regions if x.drift is not None), default=0.0)
        carried = min(tolerances.UNJUDGED_GAIN * drift, tolerances.UPDATES_ALIKE)
        self._limit = max(tolerances.VISIBLE, tolerances.GRADIENT_SCREEN * unit, carried)
        inputs = [x for x in models.regions if x.is_input and x.a.output in self._held["a"]]
        inputs = [x for x in inputs if x.b.output in self._held["b"]]
        apart = {pair: size for pair, size in gaps.items() if size > self._limit}
        starts = [self._regions[x.a.call.index] for x in apart if x.a.call.index in self._regions]
        starts += [region for region in inputs if self._differs(region.index)]
        if not (apart or starts):
            if idle := [x for x in pairs if not sizes[x] and all(self._reached(x, side) for side in SIDES)]:
                return findings, f"the gradient of {idle[0].a.piece.parameter} is zero here, which would hide a fault"
            return findings, None if pairs or inputs else "no weight or input has a gradient on both sides"
        if forward.findings or any(region.result == "ignored" for region in forward.regions) or drift > self._limit:
            return findings, "they differ, and so do the values that they were taken at"
        doubt = None
        for region, source in dict.fromkeys(origin for start in starts for origin in self._origins(start.index)):
            own = next((x for x in apart if self._regions.get(x.a.call.index) is models.regions[region]), None)
            if source is not None and region == source:
                doubt = "the outputs were given other gradients, so the losses outside the models differ"
            elif finding := self._finding(models.regions[region], source, own, apart):
                findings.append(finding)
            else:
                doubt = "they drift apart with no clear start, as magnified rounding or a value at a kink makes them"
        return findings, doubt or (None if findings else "they differ, and no call accounts for it")

    def _trains(self, pair: WeightPair, side: SideName) -> bool:
        return self._captures[side].values[getattr(pair, side).piece.parameter].requires_grad

    def _reached(self, pair: WeightPair, side: SideName) -> bool:
        return pair.a.mixes_features and getattr(pair, side).piece.parameter in self._held[side]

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
                if not passes and label(call.place.op) in ("detach", "stopgradient", "data"):
                    return side, call
        return None

    def _finding(
        self, region: Region, source: int | None, own: WeightPair | None, apart: Mapping[WeightPair, float]
    ) -> Finding | None:
        models = self._models
        if source is not None:
            size, both, what = self._gaps[source], self._of(models.regions[source]), "the input"
        elif own:
            size, both, what = apart[own], pieces(own, *self._held.values()), own.a.piece.parameter
        else:
            return None
        assert both is not None
        entering = max(self._gaps.get(region.index, 0.0), self._limit / tolerances.UNJUDGED_GAIN)
        moved = np.mean(gap(*both) > self._limit * max(rms(both[0]), rms(both[1])))
        kink = source is not None and moved < tolerances.FAINT
        if kink or size <= max(tolerances.UNRECORDED, tolerances.UNJUDGED_GAIN * entering):
            return None
        last = {s: next(reversed(models.computing(region, s) or region.subgraph(s).calls), None) for s in SIDES}
        a, b = (f"{models.name(side)}'s {call_names(region.subgraph(side).calls) or 'value'}" for side in SIDES)
        message = f"{a} and {b} give the same result and other gradients."
        fix = "Look for no_grad, a hook or a custom backward. Comparing the live models tells whose gradient is wrong."
        if source is not None and (cut := self._cut(region)):
            side, last[cut[0]] = cut
            message = (
                f"{models.name(side)} cuts the gradient here, and {models.name(opposite(side))} does not: "
                f"it calls {short_name(cut[1].place.op)}."
            )
            fix = "Remove the detach, stop_gradient or no_grad, or cut the gradient on both sides."
        first, second = (call.place if call else None for call in last.values())
        finding = Finding("definition", sentence(message), first, second, "backward", fix=fix, region=region.index)
        return replace(finding, evidence=f"The gradients of {what} differ by {size:.2g} of their size.")

    def _frozen(self, pairs: list[WeightPair]) -> Iterator[Finding]:
        for side in SIDES:
            frozen: dict[int, list[WeightPair]] = {}
            for pair in pairs:
                trained = getattr(pair, opposite(side)).piece.parameter in self._held[opposite(side)]
                if trained and not self._trains(pair, side):
                    frozen.setdefault(getattr(pair, side).call.index, []).append(pair)
            for found in frozen.values():
                names = ", ".join(dict.fromkeys(getattr(pair, side).piece.parameter for pair in found))
                own, other = self._models.name(side), self._models.name(opposite(side))
                message = sentence(f"{own} keeps {names} frozen, and {other} does not.")
                fix = "Train the same parameters on both sides: check stop_gradient, trainable and requires_grad."
                places = found[0].a.call.place, found[0].b.call.place
                yield Finding("definition", message, *places, "backward", fix=fix, kind=f"frozen {side}")

    def _lone(self, faulty: set[int | None]) -> Iterator[Finding]:
        for side in SIDES:
            paired = {getattr(pair, side).piece.parameter for pair in self._models.weights}
            for name, value in self._captures[side].values.items():
                calls = self._models.graphs[side].consumers[name]
                if value.kind == "parameter" and name in self._held[side] and name not in paired and calls:
                    if faulty or self._selection.leaves_out_place(calls[0].place):
                        continue
                    message = sentence(f"Only {self._models.name(side)} has a parameter to train here: {name}.")
                    a, b = (calls[0].place if each == side else None for each in SIDES)
                    fix = "Give both layers the same parameters, or freeze this one."
                    yield Finding("definition", message, a, b, "backward", fix=fix)
