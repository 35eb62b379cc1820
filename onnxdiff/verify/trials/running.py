"""Say which trials differ, for two models that can both run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.core.trial import Arrays, TrialRun
from onnxdiff.reference import formats, tolerances
from onnxdiff.verify.experiment import attempt
from onnxdiff.verify.forward import Forward
from onnxdiff.verify.latent import latent_places
from onnxdiff.verify.trials.gaps import Paths, array_gap, compared_paths, gradient_gap, output_gap, own_gradient_gap
from onnxdiff.verify.trials.runs import Round, TrialRuns, paths_in
from onnxdiff.verify.trials.variations import GIVEN, WIDER, Variation

_NUDGE = 1 + 2.0**-19


@dataclass(frozen=True)
class Outcome:
    variation: Variation
    outputs: Mapping[SideName, Arrays]
    gap: float
    gradient_gap: float
    has_gradients: bool
    score_gap: float
    own_gradient_gap: float = 0.0
    """What rounding alone does to B's gradients. It is measured only where it could account for `gradient_gap`."""


class Trials:
    """Each is measured once, and only when it is asked for."""

    def __init__(self, runs: TrialRuns, forward: Forward, progress: Callable[[str], None]) -> None:
        self.runs, self._models, self._progress = runs, forward.models, progress
        self.variations, self.is_random = runs.variations, runs.is_random
        self.paths = compared_paths(forward.models)
        self.latent = latent_places(forward.result.claims)
        captures = [forward.models.sides[side].capture for side in SIDES]
        unit = formats.unit_of(value for capture in captures for value in capture.values.values())
        self.faint = max(tolerances.TRIAL, tolerances.PARTED_IN_16_BITS * unit)
        """Up to this gap nobody looks further."""
        self.large = max(tolerances.PARTED, self.faint)
        self.refusals: dict[Variation, str] = {}
        """What only A refuses."""
        self.ran: dict[Variation, Outcome] = {}
        self._firsts: dict[Round, Outcome | None] = {}
        self._wide: dict[Variation, float | None] = {}

    @cached_property
    def given(self) -> Outcome | None:
        """The given input, with the same random draws on both sides."""
        return self.first((GIVEN,))

    @property
    def comparable(self) -> bool:
        """Two right spellings of one distribution can turn equal draws into other numbers."""
        return bool(self.paths) and (not self.is_random or bool(self.given and self.given.gap <= tolerances.PARTED))

    def outcomes(self, *, other_shapes: bool = True) -> Iterator[Outcome]:
        for options, upcoming in self.runs.rounds(other_shapes=other_shapes):
            if found := self.first(options, upcoming):
                yield found

    def wider(self) -> Iterator[Outcome]:
        """Those that differ on far wider values. Float32 may overflow there, so only float64 counts."""
        for variation in WIDER if self.latent and self.variations.scales and self.comparable else ():
            found = self.first((variation,))
            if found and self.far_apart_in_float64(found):
                yield found

    def first(self, options: Round, upcoming: Round = ()) -> Outcome | None:
        """Of the first that both sides take."""
        if options not in self._firsts:
            self._firsts[options] = self._first(options, () if upcoming in self._firsts else upcoming)
        return self._firsts[options]

    def wide_gap(self, variation: Variation) -> float | None:
        """The outputs' gap in float64. None if a model does not run so."""
        if variation not in self._wide:
            runs, paths = self.runs.in_float64(variation), paths_in(variation, self.paths)
            self._wide[variation] = output_gap(runs[0].outputs, runs[1].outputs, paths) if runs else None
        return self._wide[variation]

    def far_apart_in_float64(self, outcome: Outcome) -> bool:
        """Only a gap that is large in the models' own dtype is worth the two further runs."""
        return outcome.gap > self.large and (self.wide_gap(outcome.variation) or 0) > tolerances.PARTED

    def is_rounding(self, outcome: Outcome) -> bool:
        """A gap is rounding if it shrinks in float64."""
        if outcome.gap <= self.faint:
            return True
        wide = self.wide_gap(outcome.variation)
        if wide is None:
            return outcome.gap <= tolerances.VISIBLE
        return wide <= min(outcome.gap / tolerances.SHRINKS, tolerances.PARTED)

    def is_suspect(self, outcome: Outcome) -> bool:
        """Whether its regions need judging. A kernel's fault is large, and may be gone in float64 too."""
        return outcome.gap > self.large or self.stays_apart(outcome) or self._scores_differ(outcome)

    def stays_apart(self, outcome: Outcome) -> bool:
        """Whether the gradients differ, or the outputs do by more than rounding."""
        return self._gradients_differ(outcome) or not self.is_rounding(outcome)

    def _gradients_differ(self, outcome: Outcome) -> bool:
        return outcome.gradient_gap > max(self.large, tolerances.OWN_FLIPS * outcome.own_gradient_gap)

    def _scores_differ(self, outcome: Outcome) -> bool:
        """The given input, whose regions were judged, tells how far apart they may be."""
        if outcome.score_gap <= self.faint or self.given is None:
            return False
        return outcome.score_gap > tolerances.OWN_ROUNDING * self.given.score_gap

    def suspects(self, outcome: Outcome) -> Iterator[Outcome]:
        """Each of its variations that differs alone, and then itself. An earlier one may prove harmless."""
        parts = (self.first((part,)) for part in dict.fromkeys(outcome.variation.parts()) if part != GIVEN)
        yield from (each for each in parts if each and self.is_suspect(each))
        yield outcome

    def _first(self, options: Round, upcoming: Round) -> Outcome | None:
        self._progress("Running both models on other inputs")
        taken = self.runs.take(options, upcoming)
        self.refusals |= taken.refusals
        if (variation := taken.variation) is None:
            return None
        a, b, paths = taken.runs["a"], taken.runs["b"], paths_in(variation, self.paths)
        gaps = output_gap(a.outputs, b.outputs, paths), gradient_gap(a, b, self._models.weights)
        score_gap = max(map(array_gap, a.scores, b.scores), default=0.0)
        is_slight = gaps[0] <= self.large < gaps[1] <= tolerances.BEYOND_PRECISION
        has_gradients = bool(a.gradients and b.gradients)
        outcome = Outcome(variation, {"a": a.outputs, "b": b.outputs}, *gaps, has_gradients, score_gap)
        self.ran[variation] = (attempt(self._with_other_last_bits, outcome, b) or outcome) if is_slight else outcome
        return self.ran[variation]

    def _with_other_last_bits(self, outcome: Outcome, usual: TrialRun) -> Outcome:
        """Those of the inputs decide by chance which values pass a ReLU's zero. A fault does not depend on them."""
        b = self._nudged_run("b", outcome)
        if b is None:
            return outcome
        outcome = replace(outcome, own_gradient_gap=own_gradient_gap(b, usual))
        if self._gradients_differ(outcome) and (a := attempt(self._nudged_run, "a", outcome)):
            return replace(outcome, gradient_gap=min(outcome.gradient_gap, gradient_gap(a, b, self._models.weights)))
        return outcome

    def _nudged_run(self, side: SideName, outcome: Outcome) -> TrialRun | None:
        """None if the outputs move by more than rounding."""

        def nudged(inputs: Inputs) -> Inputs:
            return inputs.map_arrays(lambda x: np.asarray(x * _NUDGE, x.dtype) if is_float(x.dtype) else x)

        trial, usual = self.runs.trial(outcome.variation, side), outcome.outputs[side]
        trial = replace(trial, inputs=nudged(trial.inputs), earlier=trial.earlier and nudged(trial.earlier))
        moved = self.runs.once(side, trial)
        return moved if output_gap(moved.outputs, usual, [Paths(x, x) for x in usual]) <= self.faint else None
