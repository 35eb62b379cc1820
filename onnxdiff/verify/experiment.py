"""Run regions again, with changes. `attempt` is the one place where a failure is caught."""

import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import getitem
from typing import Any, Literal, ParamSpec, TypeVar, cast

import numpy as np

from onnxdiff.core.arrays import is_float, rounds, same_values
from onnxdiff.core.capture import Arguments, Call
from onnxdiff.core.claims import Unknown
from onnxdiff.core.draws import seeded
from onnxdiff.core.program import Instruction, without_dropout
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.core.views import View, read, unread
from onnxdiff.errors import Crashed, NotEvaluable
from onnxdiff.evaluation.evaluator import Method, fetched
from onnxdiff.match.transfer import TransferredWeights
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import Bounded, exact
from onnxdiff.reference.evaluate import evaluate
from onnxdiff.reference.sampling import element_sizes
from onnxdiff.verify.changes import (
    ByFragment,
    Carried,
    Change,
    DataOf,
    Emulated,
    Inexact,
    OtherArguments,
    OtherResults,
    OtherValues,
    OtherWeights,
    OwnDtype,
    SameWeights,
)
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.outcome import Outcome, outcome_of

P = ParamSpec("P")
T = TypeVar("T")
_TELLING = 60


@dataclass(frozen=True)
class Failed(Unknown):
    """An experiment could not be run."""

    crashed: bool = False
    """The framework's own code brought its process down."""

    @property
    def words(self) -> str:
        """How the error's own message starts. That tells it from another error, at whatever sizes."""
        message = re.sub(r"^(.*?(Error|Exception)|\w+): ", "", " ".join(self.reason.split()))
        return re.split(r"\d|\.\.\.|…", message)[0][:_TELLING].strip()

    def __bool__(self) -> Literal[False]:
        """False, so that a test which could not be run is never taken to have passed."""
        return False


def attempt(measure: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T | Failed:
    """Run a measurement. Code inside it catches nothing, so a failure at any depth makes the whole of it unknown."""
    try:
        return measure(*args, **kwargs)
    except NotEvaluable as error:
        return Failed(str(error), crashed=isinstance(error, Crashed))


@dataclass(frozen=True)
class Experiment:
    """With no changes, both sides of a region run on B's recorded values, each with its own weights."""

    models: ModelPair
    method: Method = "reference"
    changes: tuple[Change, ...] = ()

    def by(self, method: Method) -> "Experiment":
        return replace(self, method=method)

    def changed(self, *changes: Change) -> "Experiment":
        return replace(self, changes=(*self.changes, *changes))

    def latest(self, kind: type[T]) -> list[T]:
        """The changes of one kind, the latest first."""
        return [change for change in reversed(self.changes) if isinstance(change, kind)]

    @property
    def same_weights(self) -> bool:
        return bool(self.latest(SameWeights))

    @property
    def data(self) -> SideName:
        return next((change.side for change in self.latest(DataOf)), "b")

    def routed(self, region: Region) -> "Experiment":
        """A loop over experts holds only for the routing that it was recorded with. Behind a fault that is A's own."""
        models = self.models
        if len(models.expert_calls(region, "a")) <= len(models.expert_calls(region, "b")):
            return self
        sources = [models.regions[index] for index in region.sources]
        fits = all(models.recorded(source, "a").shape == source.layout.shape for source in sources)
        return self.changed(DataOf("a")) if fits else self

    def compare(self, region: Region) -> Outcome:
        return outcome_of(self.models, region, self.result(region, "a"), self.result(region, "b"))

    def through(self, indices: Iterable[int]) -> Iterator[tuple[Region, Bounded, Bounded]]:
        """Both sides' results for each of these regions, where each side goes on from its own."""
        results: dict[tuple[SideName, int], Bounded] = {}
        merged = self.changed(Carried(results))
        for region in (self.models.regions[index] for index in sorted(indices)):
            a, b = (merged.result(region, side) for side in SIDES)
            results["a", region.index], results["b", region.index] = a, b
            yield region, a, b

    def varies(self, regions: Sequence[Region]) -> bool:
        """Whether any value or weight that enters these regions is another than in the recorded run."""
        models, inside = self.models, {region.index for region in regions}
        for source in {source for region in regions for source in region.sources} - inside:
            if not same_values(self.feed(source, "b"), models.recorded(models.regions[source], "b")):
                return True
        drawn = [change.by_side["b"] for change in self.latest(OtherWeights)]
        return any(key in weights for region in regions for key in region.b.program.leaves for weights in drawn)

    def result(self, region: Region, side: SideName) -> Bounded:
        """One side's value for the region, in that side's own arrangement."""
        models, take = self.models, self.reader(region, side, unread)
        replays = not all(models.sides[s].trusts(call) for s in SIDES for call in region.subgraph(s).calls)
        in_loop = bool(models.expert_calls(region, side))

        def step(each: Instruction, inputs: list[Bounded | View]) -> Sequence[Bounded]:
            found = self._run(side, each, inputs, against_native=replays)
            if in_loop and [x.shape for x in found] != [*map(models.graphs[side].shape, each.call.outputs)]:
                raise NotEvaluable("these inputs send the tokens to other experts than the recorded run did")
            return found

        program = region.subgraph(side).program.overriding(lambda call: self._arguments(side, call))
        [result] = map(fetched, program.run(step, lambda key: self._leaf(side, key, take)))
        if self.method == "float64" and rounds(result.value.dtype):
            return Bounded(result.value, models.parting(region) / 2 * element_sizes(result.value))
        return result

    def reader(
        self, region: Region, side: SideName, take: Callable[[Any, str], Any] = getitem
    ) -> Callable[[str | int], np.ndarray]:
        """Gives the leaves of the side's program for this region. `take` gets a stored one from its mapping."""
        drawn = [change.by_side[side] for change in self.latest(OtherWeights)]
        stored = ChainMap(*cast(Any, (*drawn, self.transferred(region, side), self.models.sides[side].capture.tensors)))
        return lambda key: self.feed(key, side) if isinstance(key, int) else take(stored, key)

    def transferred(self, region: Region, side: SideName) -> TransferredWeights:
        """The weights of this region that the side takes from the other."""
        models = self.models
        pairs = models.unequal_weights(region) if side == "a" and self.same_weights else []
        return TransferredWeights(pairs, models.sides["a"].capture, models.sides["b"].capture)

    def feed(self, source: int, side: SideName) -> np.ndarray:
        """An earlier region's value, as this side takes it."""
        models, region = self.models, self.models.regions[source]
        array = models.recorded(region, "b")
        if others := [change.by_region for change in self.latest(OtherValues) if source in change.by_region]:
            array = others[0][source]
        if self.data == "a":
            own = models.recorded(region, "a")
            if own.shape != region.layout.shape:
                raise NotEvaluable("the two sides' values differ in shape here")
            array = region.layout.to_b(own, array.shape)
        elif array.dtype.kind == "f" and array.size and np.isnan(array.max()):
            # NaN equals NaN, which would let every fault behind it pass.
            array = np.where(np.isnan(array), seeded(source, array.shape), array)
        own_type = models.recorded(region, side).dtype
        if not (is_float(own_type) and is_float(array.dtype)):
            # One side's mask of booleans can be the other's mask of zeros and ones.
            with np.errstate(invalid="ignore"):
                array = array.astype(own_type, copy=False)
        return region.layout.to_a(array) if side == "a" else array

    def _arguments(self, side: SideName, call: Call) -> Arguments:
        own = [x.arguments for x in self.latest(OtherArguments) if (x.side, x.call) == (side, call.index)]
        return dict(ChainMap(*cast(Any, own), without_dropout(call)))

    def _leaf(self, side: SideName, key: str | int, take: Callable[[str | int], Any]) -> Bounded | View:
        if isinstance(key, int):
            carried = [x.results[side, key] for x in self.latest(Carried) if (side, key) in x.results]
            return carried[0] if carried else exact(take(key))
        if any((side, key) in change.tables for change in self.latest(Inexact)):
            table = read(take(key)).astype(np.float64)
            # A sine near zero carries the rounding of its angle. A frequency is as exact as it is small.
            return Bounded(table, tolerances.LAST_BITS * (np.abs(table) if table.ndim < 2 else np.ones_like(table)))
        stored, dtype = take(key), self.models.recast.get((side, key))
        if dtype is not None and not any(key in change.names for change in self.latest(OwnDtype)):
            stored = read(stored).astype(dtype)
        return stored if isinstance(stored, View) else exact(stored)

    def _run(
        self, side: SideName, each: Instruction, inputs: list[Bounded | View], *, against_native: bool
    ) -> Sequence[Bounded]:
        call = each.call
        for change in self.latest(OtherResults):
            if (change.side, change.call) == (side, call.index):
                return [exact(array) for array in change.formula([fetched(x).value for x in inputs])]
        if call.fragment and any(x.side == side and call.index in x.calls for x in self.latest(ByFragment)):
            return evaluate(call.fragment, [*map(fetched, inputs)], native=True)
        emulated = next((change.emulation for change in self.latest(Emulated)), None)
        evaluator = self.models.sides[side]
        return evaluator.bounded(each, inputs, self.method, against_native=against_native, emulated=emulated)


def on_same_weights(models: ModelPair) -> Experiment:
    return Experiment(models, changes=(SameWeights(),))
