"""Compare the buffers that a run wrote, and name the convention that parts them.

Both sides' updates are evaluated on the same input and the same old value. A running average is affine in its old
value, so two more evaluations give the share that it keeps and the statistic that it takes in.
"""

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.capture import Call
from onnxdiff.core.layout import Layout
from onnxdiff.core.patterns import covers
from onnxdiff.core.regions import Edge, Region, Subgraph
from onnxdiff.core.report import SIDES, Finding, SideName, opposite
from onnxdiff.core.result import STATE, Result, observed
from onnxdiff.core.text import sentence
from onnxdiff.errors import NotEvaluable
from onnxdiff.judge.known.rules import applied, rules_for, side_of
from onnxdiff.judge.model_pair import ModelPair, Setup
from onnxdiff.judge.selection import Selection
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.sampling import typical_size

_OLD = -1  # stands among a subgraph's feeds for the buffer's old value
Names = dict[SideName, str]


@dataclass(frozen=True)
class _Reason:
    kind: str
    message: str
    fix: str
    evidence: str | None = None
    convention: str = ""
    """What the table of known differences calls it."""


def judge_state(
    models: ModelPair, setup: Setup, settled: Container[int], selection: Selection, *, train: bool
) -> Result:
    """`settled` holds the regions that are findings already, or ignored."""
    result, state = Result(), _State(models, setup)
    layers: dict[tuple[int | None, ...], list[_Reason]] = defaultdict(list)
    for names in state.pairs(train=train):
        writers = {side: state.writer(side, name) for side, name in names.items()}
        regions = state.regions_of(names)
        places = [call.place for call in writers.values() if call]
        ignored = any(covers(pattern, place) for pattern in selection.ignore for place in places)
        if ignored or (places and all(map(selection.leaves_out_place, places))) or any(x in settled for x in regions):
            continue
        if any(x in settled for x in state.covering_regions(names)):
            continue
        try:
            reasons = list(state.reasons(names))
        except NotEvaluable as error:
            message = f"The update of {' and '.join(names.values())} was not judged: {error}."
            notes = () if regions else (Finding("unexplained", message, phase="state"),)
            result += observed(STATE, doubt=str(error)) + Result(
                notes=notes, unjudged=dict.fromkeys(regions, f"its buffers: {error}")
            )
            continue
        calls = (call.index if (call := writers.get(side)) else None for side in SIDES)
        layers[(*calls, min(regions, default=None))] += reasons
    findings = []
    for (*indices, region), found in layers.items():
        if reasons := list({reason.kind: reason for reason in found}.values()):
            a, b = (
                None if i is None else models.sides[s].capture.calls[i].place
                for s, i in zip(SIDES, indices, strict=True)
            )
            finding = Finding(
                "weights" if [reason.kind for reason in reasons] == ["start"] else "definition",
                " ".join(sentence(reason.message) for reason in reasons),
                a,
                b,
                "state",
                fix=" ".join(reason.fix for reason in reasons),
                evidence=reasons[0].evidence,
                kind=" and ".join(sorted(reason.kind for reason in reasons)),
                region=region,
            )
            findings.append(_as_known(models, finding, reasons))
    return result + observed(STATE, findings) + Result(errors={"state excess": state.excess})


def _as_known(models: ModelPair, finding: Finding, reasons: list[_Reason]) -> Finding:
    """Only if the table has every reason, so that `--allow` hides nothing else."""
    known = [rules_for(models, "statistics", reason.convention) for reason in reasons]
    if not all(known):
        return finding
    [rule] = known[0]
    if rule.fixes:
        return replace(finding, rule=rule.name)
    return applied(rule, models, finding)


class _State:
    def __init__(self, models: ModelPair, setup: Setup) -> None:
        self._models, self._setup = models, setup
        self.excess: dict[int, float] = {}
        """By region, the largest error of its buffers as a multiple of the bound."""
        self._captures = {side: models.sides[side].capture for side in SIDES}
        self._known = {side: {r.subgraph(side).output: r.index for r in reversed(models.regions)} for side in SIDES}
        self._homes = {s: {c.index: r.index for r in models.regions for c in r.subgraph(s).calls} for s in SIDES}

    def pairs(self, *, train: bool) -> list[Names]:
        """Buffers that no output depends on pair by name, or else in order."""
        found = {(p.a.piece.parameter, p.b.piece.parameter) for p in self._models.weights if p.layout}
        written = {side: [n for n in c.state if self._matters(side, n, train)] for side, c in self._captures.items()}
        pairs: list[Names] = [{"a": a, "b": b} for a, b in sorted(found) if a in written["a"] or b in written["b"]]
        left = {side: [name for name in written[side] if all(name != p[side] for p in pairs)] for side in SIDES}
        for name in sorted(left["a"], key=lambda each: each not in left["b"]):
            size = self._captures["a"].values[name].size
            fitting = [other for other in left["b"] if self._captures["b"].values[other].size == size]
            pairs.append({"a": name, "b": name if name in fitting else fitting[0]} if fitting else {"a": name})
            left["b"] = [other for other in left["b"] if other != pairs[-1].get("b")]
        pairs += [{"b": name} for name in left["b"]]
        return sorted(pairs, key=lambda names: min(self.regions_of(names), default=0))

    def _matters(self, side: SideName, name: str, train: bool) -> bool:
        """Running statistics are read in eval mode. Anything else counts if an output depends on it."""
        value = self._captures[side].values[name]
        readers = self._models.graphs[side].consumers[name]
        is_read = any(
            role != "num_batches_tracked"
            for x in readers
            for role, y in zip(x.roles, x.inputs, strict=False)
            if y == name
        )
        return is_read or (train and value.kind == "parameter" and is_float(value.dtype))

    def writer(self, side: SideName, name: str) -> Call | None:
        graph, state = self._models.graphs[side], self._captures[side].state
        return graph.producer.get(state[name]) if name in state else next(iter(graph.consumers[name]), None)

    def regions_of(self, names: Names) -> list[int]:
        calls = {side: call.index for side, name in names.items() if (call := self.writer(side, name))}
        return [self._homes[side][index] for side, index in calls.items() if index in self._homes[side]]

    def covering_regions(self, names: Names) -> set[int]:
        """If every call of the update lies in a region, as where the run then reads the new value, those regions."""
        homes = [self._homes[side].get(x.index) for side in names for x in self._subgraph(side, names[side]).calls]
        return set() if None in homes else {index for index in homes if index is not None}

    def reasons(self, names: Names) -> Iterator[_Reason]:
        models = self._models
        if len(names) == 1:
            ((side, name),) = names.items()
            message = f"Only {models.name(side)} keeps a buffer up to date here: {name}."
            yield _Reason(f"only {side}", message, "Track the same statistics on both sides, or none.")
            return
        region = Region(_OLD, self._subgraph("a", names["a"]), self._subgraph("b", names["b"]), self._layout(names))
        old = {side: self._captures[side].tensors[name] for side, name in names.items()}
        start = _for_side(region, "a", old["b"])
        if not self._setup.same_weights and not np.array_equal(old["a"].ravel(), start.ravel(), equal_nan=True):
            message = f"Before the call, {names['a']} and {names['b']} differ, which shows only in eval mode."
            yield _Reason("start", message, "Load the running statistics along with the weights.")
        outcome = models.outcome(region, *(self._new(region, side, old["b"], names) for side in SIDES))
        if outcome.deviation:
            for index in self.regions_of(names):
                self.excess[index] = max(self.excess.get(index, 0.0), outcome.deviation.excess)
        if not outcome.agrees:
            evidence = f"In {names['a']}: {outcome.deviation.describe()}" if outcome.deviation else None
            averages = (
                outcome.deviation
                and is_float(old["b"].dtype)
                and region.layout.keeps_order
                and region.b.calls
                and all(
                    self._captures[side].tensors[region.subgraph(side).output].size == old["b"].size for side in SIDES
                )
            )
            found = self._conventions(region, names, old["b"]) if averages else [_other(names)]
            yield from (replace(each, evidence=evidence) for each in found)

    def _layout(self, names: Names) -> Layout:
        """A run can write to a weight too, as a norm constraint does, and one side may store that transposed."""
        a, b = (self._captures[x].values[self._captures[x].state.get(names[x], names[x])].shape for x in SIDES)
        crossings = (
            (x.a.piece.transposed != x.b.piece.transposed) == x.layout.keeps_order
            for x in self._models.weights
            if x.layout and {"a": x.a.piece.parameter, "b": x.b.piece.parameter} == names
        )
        return Layout.transposing(b, (1, 0)) if len(b) == 2 and a == b[::-1] and any(crossings) else Layout.flat(a)

    def _subgraph(self, side: SideName, name: str) -> Subgraph:
        """The calls that lead to a buffer's last value from values that both sides have."""
        output = self._captures[side].state.get(name, name)
        calls: dict[int, Call] = {}
        feeds: dict[Edge, int] = {}
        waiting: list[Edge] = [(None, output)]
        while waiting:
            reader, value = waiting.pop()
            call = self._models.graphs[side].producer.get(value)
            if value == name:
                feeds[reader, value] = _OLD
            elif reader is not None and value in self._known[side] and not self._is_update(side, value, name):
                feeds[reader, value] = self._known[side][value]
            elif call is not None and call.index not in calls:
                calls[call.index] = call
                waiting += [(call.index, operand) for operand in call.inputs]
        return Subgraph(output, tuple(calls[index] for index in sorted(calls)), feeds)

    def _is_update(self, side: SideName, value: str, name: str) -> bool:
        call, values = self._models.graphs[side].producer.get(value), self._captures[side].values
        return call is not None and name in call.inputs and values[value].shape == values[name].shape

    def _new(self, region: Region, side: SideName, old: np.ndarray, names: Names) -> Bounded:
        start = exact(_for_side(region, side, old).reshape(self._captures[side].values[names[side]].shape))
        return self._models.result(region, side, replace(self._setup, carried={(side, _OLD): start}))

    def _conventions(self, region: Region, names: Names, old: np.ndarray) -> list[_Reason]:
        name = {side: self._models.name(side) for side in SIDES}
        rates, taken = {}, {}
        for side in SIDES:
            base = self._new(region, side, np.zeros(old.shape), names).value.ravel()
            size = typical_size(base) or 1.0
            shares = 1 - (self._new(region, side, np.full(old.shape, size), names).value.ravel() - base) / size
            rates[side], taken[side] = float(np.median(shares)), base
        for side in SIDES:
            if abs(rates[side]) < tolerances.SAME_RATE and not taken[side].any():
                message = f"{name[opposite(side)]} updates its running statistics here, and {name[side]} does not."
                return [_Reason(f"idle {side}", message, "Give the layer the same mode and momentum on both sides.")]
        found = []
        if abs(rates["a"] - rates["b"]) > tolerances.SAME_RATE * rates["b"] + np.finfo(np.float32).eps:
            found.append(self._momentum(region, rates))
        with np.errstate(all="ignore"):
            ratios = (taken["a"] / rates["a"]) / (taken["b"] / rates["b"])
        ratio = float(np.median(ratios[np.isfinite(ratios)])) if np.isfinite(ratios).any() else 1.0
        shapes = [self._captures["b"].values[v].size for call in region.b.calls for v in call.inputs[:1]]
        batch = self._captures["b"].values[region.b.calls[0].inputs[0]].shape[:1] if region.b.calls[0].inputs else ()
        counts = {size // (old.size * each) for size in shapes for each in (1, *batch)} - {0, 1}
        for count in counts:
            for side, own in zip(SIDES, (ratio, 1 / ratio if ratio else 0.0), strict=True):
                if abs((1 - own) * count - 1) < 0.25:
                    message = (
                        f"{name[side]}'s running variance takes in the biased variance (divided by n), and "
                        f"{name[opposite(side)]}'s the unbiased one (divided by n - 1). Here n is {count}."
                    )
                    fix = "No argument changes the divisor. It shows only in eval mode, and less with larger batches."
                    return [
                        *found,
                        _Reason(
                            f"biased {side}",
                            message,
                            fix,
                            convention="biased" * (side == side_of(self._models, "paddle")),
                        ),
                    ]
        return found or [_other(names)]

    def _momentum(self, region: Region, rates: dict[SideName, float]) -> _Reason:
        a, b = (self._models.name(side) for side in SIDES)
        message = f"{a}'s running statistics take in {rates['a']:.5g} of each batch's, and {b}'s {rates['b']:.5g}"
        reverse = abs(rates["a"] + rates["b"] - 1) < tolerances.SAME_RATE
        message += ": their momentum counts the other way round." if reverse else ": their momentum differs."
        given = next((call.arguments["momentum"] for call in region.a.calls if "momentum" in call.arguments), None)
        fix = "Use the same momentum."
        if isinstance(given, float):
            keeps = self._models.sides["a"].framework.momentum_is_kept_share
            fix = f"Pass momentum={1 - rates['b'] if keeps else rates['b']:.6g} to {a}'s layer."
        return _Reason(f"momentum {rates['a']:.4g} {rates['b']:.4g}", message, fix, convention="momentum" * reverse)


def _for_side(region: Region, side: SideName, old: np.ndarray) -> np.ndarray:
    """B's old value in a side's order of elements. Its size need not be the new value's."""
    return old if side == "b" or region.layout.keeps_order else region.layout.to_a(old)


def _other(names: Names) -> _Reason:
    message = f"From the same input and the same old values, {names['a']} and {names['b']} get other values."
    return _Reason("other", message, "Compare how the two sides update them.")
