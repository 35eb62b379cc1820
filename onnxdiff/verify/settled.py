"""For `--watch`: what has agreed in an earlier run is not measured again.

A region is measured on B's recorded values, so an edit elsewhere in A changes none of its operands. A measurement is
reused only if all of this holds:

1. B's recording is the very same.
2. The region has the same calls, with the same arguments, ONNX forms, audits, weights and constants.
3. It replayed no call of A. A replay runs the user's code, which may have changed unseen.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, Protocol, TypeVar

import numpy as np

from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.core.views import digest, view_of
from onnxdiff.evaluation.evaluator import Evaluator
from onnxdiff.verify.fresh_values import FreshExperiments

T = TypeVar("T")


class Recall(Protocol):
    def __call__(self, region: Region, question: Hashable, measure: Callable[[], T], agrees: Callable[[T], bool]) -> T:
        """What `measure` gives. It may read the region, B's recording and the fresh values, but not A's recording."""


def afresh(region: Region, question: Hashable, measure: Callable[[], T], agrees: Callable[[T], bool]) -> T:
    return measure()


class Settled:
    def __init__(self) -> None:
        self._recording: object = None
        self._found: dict[Hashable, tuple[Any, int]] = {}
        """Each answer, with the work that its searches were charged."""
        self._contexts: dict[Hashable, int] = {}
        self._replays = 0
        self.spared: dict[int, bool] = {}
        """For each region of the latest run, whether all its answers were earlier ones."""

    def counting(self, a: Evaluator) -> Evaluator:
        """The evaluator that the run must use for A."""
        replay = a.replay

        def counted(*args: Any, **kwargs: Any) -> tuple[np.ndarray, ...]:
            assert replay is not None
            self._replays += 1
            return replay(*args, **kwargs)

        return replace(a, replay=counted) if replay else a

    def recall_for(self, fresh: FreshExperiments) -> Recall:
        models, self.spared = fresh.models, {}
        if (recording := models.sides["b"].capture.tensors) is not self._recording:
            self._recording, self._found = recording, {}
        earlier = dict(self._found)
        # The fresh values of every region follow from these.
        drawn = frozenset((name, _content(fresh.weights["b"], name)) for name in fresh.weights["b"])
        context = self._contexts.setdefault((fresh.plain.same_weights, drawn), len(self._contexts))
        identity = cache(lambda index: _identity(fresh, models.regions[index]))

        def recall(region: Region, question: Hashable, measure: Callable[[], T], agrees: Callable[[T], bool]) -> T:
            key = question, context, identity(region.index)
            if key in earlier and earlier[key][1] <= fresh.work_left:
                self.spared.setdefault(region.index, not region.is_input)
                fresh.work_left -= earlier[key][1]
                return earlier[key][0]
            self.spared[region.index] = False
            replays, work_left = self._replays, fresh.work_left
            found = measure()
            # A loop over experts is measured on A's own values.
            if agrees(found) and replays == self._replays and not models.expert_calls(region, "a"):
                self._found[key] = found, work_left - fresh.work_left
            return found

        return recall


def _identity(fresh: FreshExperiments, region: Region) -> Hashable:
    """It names no line, layer or value of A, since an edit elsewhere moves and renumbers those."""
    return region.layout, *map(partial(_program, fresh, region), SIDES)


def _program(fresh: FreshExperiments, region: Region, side: SideName) -> Hashable:
    models, program = fresh.models, region.subgraph(side).program
    evaluator, transferred = models.sides[side], fresh.plain.transferred(region, side)

    def leaf(key: Any) -> Hashable:
        if isinstance(key, int):
            source = models.regions[key]
            own = evaluator.capture.values[source.subgraph(side).output]
            return source.b.output, source.layout, own.shape, own.dtype
        versions = (evaluator.capture.tensors, transferred, fresh.weights[side])
        contents = tuple(_content(each, key) if key in each else None for each in versions)
        return evaluator.capture.values[key].kind, models.recast.get((side, key)), contents

    names: dict[Hashable, Hashable] = {key: leaf(key) for key in program.leaves}
    calls: list[Hashable] = []
    for position, each in enumerate(program.instructions):
        call, operands = each.call, tuple(names[key] for key in each.operands)
        what = call.place.op, repr(call.arguments), call.roles, call.fragment, call.random, call.follows_readout
        calls.append((call.index if side == "b" else what, evaluator.audits[call.index].result, operands))
        names.update((key, (position, result)) for result, key in enumerate(each.results))
    return tuple(calls), names[program.outputs[0]], region.b.output, bool(models.unequal_weights(region))


def _content(tensors: Mapping[str, np.ndarray], name: str) -> Hashable:
    view = view_of(tensors, name)
    return view.shape, view.dtype, view.computed(digest) if view.shape and all(view.shape) else view.read().tobytes()
