"""Pair and check the weights that no run of the whole models reaches, by running their layers alone.

The largest layer that runs is taken, since it shows which of its parts is which. Then come the parts that it left out.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from onnxdiff.conversion.alone import InputSearch, Trial, variants_for
from onnxdiff.conversion.completion import Conversion
from onnxdiff.conversion.counterparts import Counterparts, claimed_counterparts, likely_counterparts, out_of_order
from onnxdiff.conversion.formulas import Formula
from onnxdiff.conversion.further_runs import output_gaps
from onnxdiff.core.capture import Capture
from onnxdiff.core.mode import output_name
from onnxdiff.sides.variant import Variant

_PAIRING_SEED, _CHECKING_SEED = 100, 200


@dataclass
class IdleLayers:
    conversion: Conversion
    search: InputSearch
    trace: Callable[[Variant, Variant], tuple[Capture | None, Capture | None]]
    confirmed: set[str] = field(default_factory=set)
    """The keys that `check` has found right."""

    def pair(self, formulas_of: Callable[[Capture, Capture], Mapping[str, Formula]]) -> None:
        """Add the formulas that these runs show to the conversion."""
        shown = self.conversion.formulas.keys() - set(self.conversion.inferred)
        self._pair_open(formulas_of)
        # Siblings go by their numbers, which a member without weights shifts. Then the list is paired by its order.
        if crossed := out_of_order(self.conversion, self.conversion.formulas.keys() - shown):
            self.conversion.forget(crossed)
            self._pair_open(formulas_of)

    def check(self, keys: Sequence[str], limit: float) -> tuple[str, float] | None:
        """A must have its new weights. Gives a layer whose result is further than `limit` from B's, and how far."""
        for trials in self._rounds(lambda: claimed_counterparts(self.conversion, set(keys) - self.confirmed)):
            a, b = self.trace(*variants_for(trials, _CHECKING_SEED))
            if not (a and b):
                continue
            gaps, best = output_gaps(a, b, [each.form.axes for each in trials]), dict[str, float]()
            for position, each in enumerate(trials):
                if (size := gaps.sizes.get(output_name(str(position)))) is not None:
                    best[each.layers.answers_for] = min(size, best.get(each.layers.answers_for, size))
            if failure := next(((layer, size) for layer, size in best.items() if size > limit), None):
                return failure
            self.confirmed |= gaps.reached.intersection(keys)
        return None

    def _pair_open(self, formulas_of: Callable[[Capture, Capture], Mapping[str, Formula]]) -> None:
        for trials in self._rounds(lambda: likely_counterparts(self.conversion)):
            one_each = list({each.layers.answers_for: each for each in reversed(trials)}.values())
            a, b = self.trace(*variants_for(one_each, _PAIRING_SEED))
            if a and b:
                self.conversion.add_run(formulas_of(a, b))

    def _rounds(self, candidates: Callable[[], list[Counterparts]]) -> Iterator[list[Trial]]:
        """All the trials of a round make one run. No two layers are tried twice."""
        tried: set[Counterparts] = set()
        while trials := self.search.trials(each for each in candidates() if each not in tried):
            tried.update(each.layers for each in trials)
            yield trials
