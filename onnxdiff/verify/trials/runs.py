"""Run two models on the trials' inputs, so that neither waits for the other, nor for the judge."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest

import numpy as np

from onnxdiff.core.inputs import Inputs
from onnxdiff.core.mode import LOSS
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.core.trial import Arrays, Trial, TrialRun
from onnxdiff.sides.side import Side, both
from onnxdiff.verify.experiment import Failed, attempt
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.trials.gaps import Paths, compared_paths, has_nan
from onnxdiff.verify.trials.scores import watched_calls
from onnxdiff.verify.trials.variations import GIVEN, Variation, Variations

Round = tuple[Variation, ...]
"""One trial: the first of these that both sides take."""


@dataclass(frozen=True)
class Taken:
    """What came of a round."""

    variation: Variation | None = None
    runs: Mapping[SideName, TrialRun] = field(default_factory=dict)
    refusals: Mapping[Variation, str] = field(default_factory=dict)
    """What only A refused on the way."""
    left: Round = ()
    """Where there are no runs, what is still worth trying."""


class TrialRuns:
    def __init__(
        self,
        sides: Mapping[SideName, Side],
        models: ModelPair,
        inputs: Inputs,
        weights: Mapping[SideName, Arrays],
        *,
        backward: bool,
    ) -> None:
        """The regions of `models` tell only where gradients start, and which scores lie behind a label."""
        self._sides, self._captures = sides, {side: models.sides[side].capture for side in SIDES}
        self._live = all(side.live for side in sides.values())
        self._weights, self.backward = weights if self._live else {"a": {}, "b": {}}, backward and self._live
        self.usual_weights = {
            side: {name: np.array(capture.tensors[name]) for name in self._weights[side]}
            for side, capture in self._captures.items()
        }
        captures = list(self._captures.values())
        self.variations = Variations(inputs, captures, has_weights=any(self._weights.values()))
        self.is_random = any(call.random for capture in captures for call in capture.calls)
        self._paths = compared_paths(models) if self.backward else []
        self._watched = watched_calls(models) if self._live else {}
        self._begun: dict[Round, Taken] = {}
        """The first attempt at each round that began early."""
        self._of_b: dict[Round, tuple[int, TrialRun] | Failed] = {}
        """B's runs that A has yet to follow."""
        self._early: dict[Round, Future[None]] = {}
        self._goes_on_early = True

    def rounds(self, *, other_shapes: bool = True) -> Iterator[tuple[Round, Round]]:
        """Each with the one that comes next."""
        rounds = [
            tuple(x if self._live else replace(x, second_call=False) for x in each)
            for each in self.variations.rounds(other_shapes=other_shapes)
        ]
        return zip_longest(rounds, rounds[1:], fillvalue=())

    @contextmanager
    def running_early(self, *, other_shapes: bool) -> Iterator[None]:
        """Inside, the rounds begin before they are asked for. One that nobody asks for stays out of the report."""

        def begin(options: Round, upcoming: Round) -> None:
            if self._goes_on_early:
                self._begun[options] = self._attempt(options, upcoming)
                # A run that failed may have hung or crashed, and so may the next. The judge needs the workers too.
                if not self._begun[options].runs:
                    self._goes_on_early = False

        pool = ThreadPoolExecutor(1)
        self._early = {each[0]: pool.submit(begin, *each) for each in self.rounds(other_shapes=other_shapes)}
        try:
            yield
            self.finish_early()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # As in `both`.

    def finish_early(self) -> None:
        """Begin no further round, and wait for the one that has begun. This comes before any other run."""
        self._goes_on_early = False
        for each in self._early.values():
            each.result()

    def take(self, options: Round, upcoming: Round = ()) -> Taken:
        """B runs the `upcoming` round while it would wait for A."""
        if options == (GIVEN,) and (recorded := self._as_recorded()):
            return Taken(GIVEN, recorded)
        if options in self._early:
            self._early[options].result()
        refusals: dict[Variation, str] = {}
        while options:
            if options not in self._begun:
                self.finish_early()
            found = self._begun.pop(options, None) or self._attempt(
                options, () if upcoming in self._begun else upcoming
            )
            refusals |= found.refusals
            if found.runs:
                return replace(found, refusals=refusals)
            options = found.left
        return Taken(refusals=refusals)

    def in_float64(self, variation: Variation) -> tuple[TrialRun, TrialRun] | None:
        """For a variation that both sides have taken. None if a model does not run so."""
        self.finish_early()
        a, b = both(*(partial(attempt, self._run, side, [variation], float64=True) for side in SIDES))
        return (a[1], b[1]) if a and b else None

    def once(self, side: SideName, trial: Trial) -> TrialRun:
        self.finish_early()
        return self._sides[side].run_first([trial])[1]

    def trial(self, variation: Variation, side: SideName, *, float64: bool = False) -> Trial:
        paths = [each[side] for each in paths_in(variation, self._paths)] if not float64 else []
        return replace(
            self.variations.trial(variation),
            weights=dict(self._weights[side]) if variation.weights else {},
            same_draws=self.is_random,
            float64=float64,
            backward=[path for path in paths if path.endswith(LOSS)] or paths,
            watched=() if float64 else self._watched.get(side, ()),
        )

    def _as_recorded(self) -> dict[SideName, TrialRun] | None:
        """The runs on the given input, where another would only repeat the recorded one. A remark may say otherwise."""
        more = self.is_random or self.backward or any(self._watched.values())
        if more or not self._live or any(capture.remarks for capture in self._captures.values()):
            return None
        return {
            side: TrialRun({path: np.array(capture.tensors[name]) for path, name in capture.outputs.items()})
            for side, capture in self._captures.items()
        }

    def _attempt(self, options: Round, upcoming: Round) -> Taken:
        """A follows B on the first variation that B takes."""
        self._run_b(options)
        if not (b := self._of_b.pop(options)):
            return Taken()
        variation, left = options[b[0]], options[b[0] + 1 :]
        if not self._is_valid(b[1]):
            return Taken(left=left)
        a, _ = both(partial(attempt, self._run, "a", [variation]), partial(self._run_b, upcoming))
        if isinstance(a, Failed):
            return Taken(refusals={variation: a.reason}, left=tuple(each for each in left if each.shapes is None))
        return Taken(variation, {"a": a[1], "b": b[1]})

    def _run_b(self, options: Round) -> None:
        if not options or options in self._of_b:
            return
        # Large inputs take time to make, and B seldom needs more than the first.
        count = 1 if self.variations.has_large_samples else len(options)
        taken = attempt(self._run, "b", options[:count])
        if not taken and options[count:] and (taken := attempt(self._run, "b", options[count:])):
            taken = count + taken[0], taken[1]
        self._of_b[options] = taken

    def _run(self, side: SideName, options: Sequence[Variation], *, float64: bool = False) -> tuple[int, TrialRun]:
        return self._sides[side].run_first([self.trial(each, side, float64=float64) for each in options])

    def _is_valid(self, run: TrialRun) -> bool:
        """NaN from B, which gave none before, is its way of refusing an input."""
        capture = self._captures["b"]
        recorded = (capture.tensors[name] for name in capture.outputs.values())
        return not has_nan(*run.outputs.values()) or has_nan(*recorded)


def paths_in(variation: Variation, paths: list[Paths]) -> list[Paths]:
    return [each.of_call(n) for n in (0, 1) for each in paths] if variation.second_call else paths
