"""Run the trials on two models that can both run, and say which of them differ."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import zip_longest

import numpy as np

from onnxdiff.core.arrays import is_float
from onnxdiff.core.inputs import Inputs
from onnxdiff.core.mode import LOSS
from onnxdiff.core.report import SIDES, SideName
from onnxdiff.core.trial import Arrays, Trial, TrialRun
from onnxdiff.reference import formats, tolerances
from onnxdiff.sides.side import Side, both
from onnxdiff.verify.experiment import Failed, attempt
from onnxdiff.verify.forward import Forward
from onnxdiff.verify.latent import latent_places
from onnxdiff.verify.trials.gaps import (
    Paths,
    array_gap,
    compared_paths,
    gradient_gap,
    has_nan,
    output_gap,
    own_gradient_gap,
)
from onnxdiff.verify.trials.scores import watched_calls
from onnxdiff.verify.trials.variations import GIVEN, WIDER, Variation, Variations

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
    """Each is run once, and only when it is asked for."""

    def __init__(
        self,
        sides: Mapping[SideName, Side],
        forward: Forward,
        inputs: Inputs,
        weights: Mapping[SideName, Arrays],
        *,
        backward: bool,
        progress: Callable[[str], None],
    ) -> None:
        models = forward.models
        captures = [models.sides[side].capture for side in SIDES]
        self._sides, self._models, self._progress = sides, models, progress
        self._live = all(side.live for side in sides.values())
        self._weights, self.backward = weights if self._live else {"a": {}, "b": {}}, backward and self._live
        self.usual_weights = {
            side: {name: np.array(capture.tensors[name]) for name in self._weights[side]}
            for side, capture in zip(SIDES, captures, strict=True)
        }
        self.variations = Variations(inputs, captures, has_weights=any(self._weights.values()))
        self.paths = compared_paths(models)
        self.latent = latent_places(forward.result.claims)
        self._watched = watched_calls(models) if self._live else {}
        self.is_random = any(call.random for capture in captures for call in capture.calls)
        unit = formats.unit_of(value for capture in captures for value in capture.values.values())
        self.faint = max(tolerances.TRIAL, tolerances.PARTED_IN_16_BITS * unit)
        """Up to this gap nobody looks further."""
        self.large = max(tolerances.PARTED, self.faint)
        self.refusals: dict[Variation, str] = {}
        """What only A refuses."""
        self.ran: dict[Variation, Outcome] = {}
        self._firsts: dict[tuple[Variation, ...], Outcome | None] = {}
        self._ahead: dict[tuple[Variation, ...], tuple[int, TrialRun] | Failed] = {}
        """B's runs that A has yet to follow."""
        self._wide: dict[Variation, float | None] = {}

    @cached_property
    def given(self) -> Outcome | None:
        """The given input, with the same random draws on both sides."""
        return self.first([GIVEN])

    @property
    def comparable(self) -> bool:
        """Two right spellings of one distribution can turn equal draws into other numbers."""
        return bool(self.paths) and (not self.is_random or bool(self.given and self.given.gap <= tolerances.PARTED))

    def outcomes(self, *, other_shapes: bool = True) -> Iterator[Outcome]:
        rounds = self.variations.rounds(other_shapes=other_shapes)
        rounds = [each if self._live else [replace(x, second_call=False) for x in each] for each in rounds]
        for options, upcoming in zip_longest(rounds, rounds[1:], fillvalue=()):
            if found := self.first(options, upcoming):
                yield found

    def wider(self) -> Iterator[Outcome]:
        """Those that differ on far wider values. Float32 may overflow there, so only float64 counts."""
        for variation in WIDER if self.latent and self.variations.scales and self.comparable else ():
            found = self.first([variation])
            if found and self.far_apart_in_float64(found):
                yield found

    def first(self, options: Sequence[Variation], upcoming: Sequence[Variation] = ()) -> Outcome | None:
        """Of the first that both sides take. B runs the `upcoming` ones while it would wait for A."""
        if (key := tuple(options)) not in self._firsts:
            self._firsts[key] = self._first(options, upcoming)
        return self._firsts[key]

    def trial(self, variation: Variation, side: SideName, *, float64: bool = False) -> Trial:
        paths = [each[side] for each in self._paths(variation)] if self.backward and not float64 else []
        return replace(
            self.variations.trial(variation),
            weights=dict(self._weights[side]) if variation.weights else {},
            same_draws=self.is_random,
            float64=float64,
            backward=[path for path in paths if path.endswith(LOSS)] or paths,
            watched=() if float64 else self._watched.get(side, ()),
        )

    def wide_gap(self, variation: Variation) -> float | None:
        """The outputs' gap in float64. None if a model does not run so."""
        if variation not in self._wide:
            b = attempt(self._run, "b", [variation], float64=True)
            a = b and attempt(self._run, "a", [variation], float64=True)
            paths = self._paths(variation)
            self._wide[variation] = output_gap(a[1].outputs, b[1].outputs, paths) if a and b else None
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
        parts = (self.first([part]) for part in dict.fromkeys(outcome.variation.parts()) if part != GIVEN)
        yield from (each for each in parts if each and self.is_suspect(each))
        yield outcome

    def _first(self, options: Sequence[Variation], upcoming: Sequence[Variation]) -> Outcome | None:
        self._progress("Running both models on other inputs")
        upcoming = () if tuple(upcoming) in self._firsts else upcoming
        while options:
            self._run_b(options)
            if not (taken := self._ahead.pop(tuple(options))):
                return None
            position, b = taken
            variation, options = options[position], options[position + 1 :]
            if not self._is_valid(b):
                continue
            taken, _ = both(partial(attempt, self._run, "a", [variation]), partial(self._run_b, upcoming))
            if isinstance(taken, Failed):
                self.refusals[variation] = taken.reason
                options = [each for each in options if each.shapes is None]
                continue
            a = taken[1]
            gaps = output_gap(a.outputs, b.outputs, self._paths(variation)), gradient_gap(a, b, self._models.weights)
            score_gap = max(map(array_gap, a.scores, b.scores), default=0.0)
            is_slight = gaps[0] <= self.large < gaps[1] <= tolerances.BEYOND_PRECISION
            has_gradients = bool(a.gradients and b.gradients)
            outcome = Outcome(variation, {"a": a.outputs, "b": b.outputs}, *gaps, has_gradients, score_gap)
            self.ran[variation] = (attempt(self._with_other_last_bits, outcome, b) or outcome) if is_slight else outcome
            return self.ran[variation]
        return None

    def _run_b(self, options: Sequence[Variation]) -> None:
        if not options or (key := tuple(options)) in self._ahead:
            return
        # Large inputs take time to make, and B seldom needs more than the first.
        count = 1 if self.variations.has_large_samples else len(options)
        taken = attempt(self._run, "b", options[:count])
        if not taken and options[count:] and (taken := attempt(self._run, "b", options[count:])):
            taken = count + taken[0], taken[1]
        self._ahead[key] = taken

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

        trial, usual = self.trial(outcome.variation, side), outcome.outputs[side]
        trial = replace(trial, inputs=nudged(trial.inputs), earlier=trial.earlier and nudged(trial.earlier))
        _, moved = self._sides[side].run_first([trial])
        return moved if output_gap(moved.outputs, usual, [Paths(x, x) for x in usual]) <= self.faint else None

    def _run(self, side: SideName, options: Sequence[Variation], *, float64: bool = False) -> tuple[int, TrialRun]:
        return self._sides[side].run_first([self.trial(each, side, float64=float64) for each in options])

    def _is_valid(self, run: TrialRun) -> bool:
        """NaN from B, which gave none before, is its way of refusing an input."""
        capture = self._models.sides["b"].capture
        recorded = (capture.tensors[name] for name in capture.outputs.values())
        return not has_nan(*run.outputs.values()) or has_nan(*recorded)

    def _paths(self, variation: Variation) -> list[Paths]:
        return [each.of_call(n) for n in (0, 1) for each in self.paths] if variation.second_call else self.paths
