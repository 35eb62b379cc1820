"""Claims about the buffers that a run wrote.

Both sides' updates are evaluated on the same input and the same old value. A running average is affine in its old
value, so two more evaluations give the share that it keeps and the statistic that it takes in.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from onnxdiff.core.arrays import is_float, relative_gap
from onnxdiff.core.capture import Call
from onnxdiff.core.claims import STATE, Agrees, Claim, Differs, Status, Unknown, Witness
from onnxdiff.core.graph import Edge, calls_behind
from onnxdiff.core.layout import Layout
from onnxdiff.core.patterns import covers
from onnxdiff.core.regions import Region, Subgraph
from onnxdiff.core.report import SIDES, Finding, SideName
from onnxdiff.core.result import Result, claimed
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.sampling import typical_size
from onnxdiff.verify.alignment import align_calls
from onnxdiff.verify.changes import Carried
from onnxdiff.verify.experiment import Experiment, Failed, attempt
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.outcome import Divergence, outcome_of
from onnxdiff.verify.region_claims import RegionClaims
from onnxdiff.verify.selection import Selection

_OLD = -1  # stands among a subgraph's feeds for the buffer's old value
Names = dict[SideName, str]


@dataclass(frozen=True, eq=False)
class BufferDiffers(Witness):
    """One way in which a pair of buffers differs. Each way is a claim of its own, so that one can be waived alone."""

    models: ModelPair
    names: Names
    writers: Mapping[SideName, Call | None]
    aspect: Literal["one side keeps it", "start", "one side is idle", "momentum", "biased variance", "other values"]
    side: SideName | None = None
    rates: Mapping[SideName, float] | None = None
    """The share of each batch's statistic that a side takes in."""
    count: int = 0
    """Of the values behind each statistic."""
    divergence: Divergence | None = None

    @property
    def fault(self) -> str:
        if self.rates:
            return f"momentum {self.rates['a']:.4g} against {self.rates['b']:.4g}"
        return f"{self.aspect} in {self.side}" if self.side else self.aspect

    @property
    def size(self) -> float | None:
        """The other aspects are told apart by their names."""
        return self.divergence.excess if self.divergence and self.aspect == "other values" else None


def verify_state(plain: Experiment, known: RegionClaims, selection: Selection, *, train: bool) -> Result:
    """A region that differs forward has its buffers judged too, since that fault may be waived."""
    result, state = Result(), _State(plain)
    for names in state.pairs(train=train):
        regions = state.regions_of(names)
        places = [call.place for side, name in names.items() if (call := state.writer(side, name))]
        ignored = any(covers(pattern, place) for pattern in selection.ignore for place in places)
        if ignored or (places and all(map(selection.leaves_out_place, places))):
            continue
        around = {*regions, *state.covering_regions(names)}
        faulty = [plain.models.regions[index] for index in sorted(around & known.faults.keys())]
        # Where the run reads the new value, the forward claim is about the update itself.
        if around & known.ignored or (faulty and state.is_read_back(names)):
            continue
        found, region = attempt(state.differences, names), min(regions, default=None)
        if isinstance(found, Failed):
            message = f"The update of {' and '.join(names.values())} was not judged: {found.reason}."
            notes = () if regions else (Finding("unexplained", message, phase="state"),)
            unjudged = dict.fromkeys(regions, f"its buffers: {found.reason}")
            result += Result((Claim((STATE,), found, "state", region),), notes=notes, unjudged=unjudged)
        else:
            statuses = (_beside_faults(witness, faulty) for witness in found)
            result += claimed(*(Claim((STATE,), status, "state", region) for status in statuses if status))
    rest = Claim((STATE,), Agrees("the other buffers get equal values from equal input"), "state")
    return result + Result((rest,), errors={"state excess": state.excess})


def _beside_faults(witness: BufferDiffers, faulty: Sequence[Region]) -> Status | None:
    """`faulty` holds the update's regions that differ forward. None where the buffers only show that fault again."""
    if not faulty or witness.aspect in ("momentum", "biased variance"):
        return Differs(witness)
    if witness.aspect == "start":  # The region's weights have that claim.
        return None
    aligned = [align_calls(witness.models, region) for region in faulty]
    arguments = [x for each in aligned for pair in each.differing for x in pair.differences]
    # Another mode, axis or operand changes the statistics along with the result. Another epsilon does not.
    if {normalises_by_batch(call) for call in witness.writers.values() if call} >= {True, False}:
        return None
    if any(map(witness.models.has_other_sources, faulty)) or any(not isinstance(x.a.value, float) for x in arguments):
        return None
    if all(each.same_spelling for each in aligned):
        return Differs(witness)
    if witness.aspect == "one side keeps it":
        return None
    return Unknown("the buffers differ where the results do, and that may be a second fault")


def normalises_by_batch(call: Call) -> bool | None:
    """None for a call that is no batch normalisation."""
    for node in call.fragment.model.graph.node if call.fragment else ():
        if node.op_type == "BatchNormalization":
            return any(attribute.name == "training_mode" and attribute.i for attribute in node.attribute)
    return None


def changes_gradients(claim: Claim) -> bool:
    """Any difference may, but for one in running statistics: training does not read those."""
    witness = claim.status.witness
    if not isinstance(witness, BufferDiffers):
        return True
    kinds = {pair.a.kind for pair in witness.models.weights if pair.a.piece.parameter == witness.names.get("a")}
    return not kinds <= {"mean", "variance"}


class _State:
    def __init__(self, plain: Experiment) -> None:
        self._plain = plain
        self._models = models = plain.models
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
        if is_read or not (train and value.kind == "parameter" and is_float(value.dtype)):
            return is_read
        # What no checkpoint holds and each call computes anew is no statistic, as spectral_norm's weight is in Paddle.
        capture = self._captures[side]
        carried = any(name in call.inputs for call in calls_behind(capture, [capture.state[name]]))
        return carried or name not in capture.unsaved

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

    def is_read_back(self, names: Names) -> bool:
        """Whether an output depends on the buffer's new value."""
        for side, name in names.items():
            new = self._captures[side].state.get(name)
            readers = self._models.graphs[side].consumers[new] if new else ()
            if new in self._known[side] or any(call.index in self._homes[side] for call in readers):
                return True
        return False

    def differences(self, names: Names) -> list[BufferDiffers]:
        writers = {side: self.writer(side, names[side]) if side in names else None for side in SIDES}
        witness = BufferDiffers(self._models, names, writers, "other values")
        if len(names) == 1:
            return [replace(witness, aspect="one side keeps it", side=next(iter(names)))]
        region = Region(_OLD, self._subgraph("a", names["a"]), self._subgraph("b", names["b"]), self._layout(names))
        old = {side: self._captures[side].tensors[name] for side, name in names.items()}
        found, start = [], _for_side(region, "a", old["b"])
        if not self._plain.same_weights and not np.array_equal(old["a"].ravel(), start.ravel(), equal_nan=True):
            found.append(replace(witness, aspect="start"))
        outcome = outcome_of(self._models, region, *(self._new(region, side, old["b"], names) for side in SIDES))
        for index in self.regions_of(names) if outcome.deviation else ():
            self.excess[index] = max(self.excess.get(index, 0.0), outcome.divergence.excess)
        if outcome.agrees:
            return found
        witness = replace(witness, divergence=outcome.divergence)
        sizes = {self._captures[side].values[region.subgraph(side).output].size for side in SIDES}
        is_average = is_float(old["b"].dtype) and region.layout.keeps_order and sizes == {old["b"].size}
        if outcome.deviation and is_average and region.b.calls:
            return found + (self._of_average(region, witness, old["b"]) or [witness])
        return [*found, witness]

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

        def enters(edge: Edge) -> bool:
            reader, value = edge
            shared = reader is not None and value in self._known[side] and not self._is_update(side, value, name)
            return value == name or shared

        calls, cuts = self._models.graphs[side].between([(None, output)], enters)
        return Subgraph(output, tuple(calls), {x: _OLD if x[1] == name else self._known[side][x[1]] for x in cuts})

    def _is_update(self, side: SideName, value: str, name: str) -> bool:
        call, values = self._models.graphs[side].producer.get(value), self._captures[side].values
        return call is not None and name in call.inputs and values[value].shape == values[name].shape

    def _new(self, region: Region, side: SideName, old: np.ndarray, names: Names) -> Bounded:
        start = exact(_for_side(region, side, old).reshape(self._captures[side].values[names[side]].shape))
        return self._plain.changed(Carried({(side, _OLD): start})).result(region, side)

    def _of_average(self, region: Region, witness: BufferDiffers, old: np.ndarray) -> list[BufferDiffers]:
        """Measure apart how much of its old value each side keeps, and which statistic it takes in."""
        rates, taken = {}, {}
        for side in SIDES:
            base = self._new(region, side, np.zeros(old.shape), witness.names).value.ravel()
            size = typical_size(base) or 1.0
            kept = (self._new(region, side, np.full(old.shape, size), witness.names).value.ravel() - base) / size
            rates[side], taken[side] = float(np.median(1 - kept)), base
        for side in SIDES:
            if abs(rates[side]) < tolerances.SAME_RATE and not taken[side].any():
                return [replace(witness, aspect="one side is idle", side=side)]
        found = []
        if abs(rates["a"] - rates["b"]) > tolerances.SAME_RATE * rates["b"] + np.finfo(np.float32).eps:
            found.append(replace(witness, aspect="momentum", rates=rates))
        with np.errstate(all="ignore"):
            own, other = (taken[side] / rates[side] for side in SIDES)
        for count in self._counts(region, old):
            for side, biased, unbiased in ((SIDES[0], own, other), (SIDES[1], other, own)):
                if relative_gap(biased, unbiased * (1 - 1 / count)) < 0.25 / count:
                    return [*found, replace(witness, aspect="biased variance", side=side, count=count)]
        return [*found, witness] if relative_gap(own, other) > tolerances.PARTED else found

    def _counts(self, region: Region, old: np.ndarray) -> set[int]:
        """How many values may stand behind each statistic: those of the batch, or of one sample."""
        operands = [self._captures["b"].values[name] for call in region.b.calls for name in call.inputs[:1]]
        batch = operands[0].shape[:1] if operands else ()
        return {operand.size // (old.size * each) for operand in operands for each in (1, *batch)} - {0, 1}


def _for_side(region: Region, side: SideName, old: np.ndarray) -> np.ndarray:
    """B's old value in a side's order of elements. Its size need not be the new value's."""
    return old if side == "b" or region.layout.keeps_order else region.layout.to_a(old)
