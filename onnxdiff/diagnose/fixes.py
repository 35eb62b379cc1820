"""Search for arguments that make a difference go away, by replaying the region with them.

In turn: the other side's values for arguments that differ, each flag flipped, and each number fitted. All of that is
tried on the port, A, before any of it is tried on the reference.
"""

from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from onnxdiff.core.arguments import IRRELEVANT, OPTIONAL, Difference, built_in_elsewhere
from onnxdiff.core.arrays import is_float, same_values
from onnxdiff.core.capture import Arguments, Call
from onnxdiff.core.draws import redrawn
from onnxdiff.core.operations import label
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES, SideName, opposite
from onnxdiff.diagnose.fix_doubts import scaled
from onnxdiff.reference import tolerances
from onnxdiff.reference.bounded import Bounded
from onnxdiff.reference.sampling import element_sizes
from onnxdiff.verify.alignment import AlignedCalls, CallPair
from onnxdiff.verify.changes import DataOf, OtherArguments, OtherValues
from onnxdiff.verify.experiment import Experiment, Failed, attempt
from onnxdiff.verify.fresh_values import FreshExperiments
from onnxdiff.verify.outcome import Divergence, outcome_of
from onnxdiff.verify.replacements import Fix, Search, numbers_in, suggested_fixes
from onnxdiff.verify.trials.variations import SMALLER

_MOST_FLAGS = 8


def find_fix(
    experiment: Experiment, region: Region, aligned: AlignedCalls, before: Divergence, fresh: FreshExperiments
) -> Fix | None:
    """One that removes the difference, also on an input that it was not fitted to."""
    search, random = Search(experiment, region, before), np.random.default_rng(0)

    def is_verified(fix: Fix) -> bool:
        if not search.works(fix):
            return False
        # Drawing the operands apart is cheap. Only where that breaks a tie between them does B have to run.
        drawn = {source: redrawn(experiment.feed(source, "b"), random) for source in region.sources}
        others = (experiment.changed(DataOf("b"), OtherValues(each)) for each in (drawn, fresh.values[0]))
        return fix.call.follows_readout or any(Search(each, region, before).works(fix) for each in others)

    # A flag or a number that was found by search gives equal labels too easily.
    searched = is_float(experiment.models.recorded(region, "b").dtype) or not experiment.latest(OtherValues)
    # An exported file's attribute is nothing that its user can pass.
    for side in sorted(SIDES, key=lambda each: any(map(is_node, aligned.calls(each)))):
        proposals = [*suggested_fixes(aligned, side), *islice(_switches(aligned, side), _MOST_FLAGS * searched)]
        numbers = numbers_in(aligned, side) if before.same_shape and searched else []
        fitted = (fix for number in numbers for fix in _numbers_for(search, aligned, side, *number))
        exact = (fix for fix in filter(is_verified, fitted) if _is_exact(experiment, region, fix))
        if fix := next(chain(filter(is_verified, proposals), exact), None):
            return fix
    return None


def _numbers_for(search: Search, aligned: AlignedCalls, side: SideName, call: Call, name: str) -> Iterator[Fix]:
    """A fit only comes ever closer to 0, so for a term that is tried first. A call that is only extra should go."""
    is_extra = any(call is each for each in aligned.unmatched(side)) and not aligned.unmatched(opposite(side))
    if label(call.place.op) in ("add", "sub") and not is_extra:
        yield Fix(side, call, {name: 0.0})
    yield from search.fitted(side, call, name)


def _is_exact(experiment: Experiment, region: Region, fix: Fix) -> bool:
    """Float32 hides a fitted number that is only near. The verdict would not, since it works in float64."""
    for each in filter(None, (experiment, scaled(experiment, region, SMALLER))):
        wide = each.by("float64").changed(OtherArguments(fix.side, fix.call.index, fix.arguments))
        a, b = (attempt(wide.result, region, side) for side in SIDES)
        if isinstance(a, Failed) or isinstance(b, Failed) or not is_float(b.value.dtype):
            continue
        tight = Bounded(b.value, tolerances.LAST_BITS * element_sizes(b.value))
        outcome = attempt(outcome_of, experiment.models, region, Bounded(a.value), tight)
        if not isinstance(outcome, Failed) and not outcome.agrees:
            return False
    return True


def partial_fix(search: Search, aligned: AlignedCalls) -> tuple[Fix | None, bool]:
    """The other side's arguments where they narrow the difference, and whether a replay could tell."""
    tried = False
    for fix in (fix for side in SIDES for fix in suggested_fixes(aligned, side)):
        if after := search.after(fix):
            tried = True
            if after.relative * tolerances.HELPS < search.before.relative:
                return fix, True
    return None, tried


def matters(experiment: Experiment, region: Region, pair: CallPair, difference: Difference) -> bool:
    """Whether the port's result changes with the reference's value of this argument. Without a replay, it may."""
    correction, bare = difference.correction("a"), experiment.by("bare")
    changed = bare.changed(OtherArguments("a", pair.a.index, correction))
    before, after = (attempt(each.result, region, "a") for each in (bare, changed))
    if not correction or isinstance(before, Failed) or isinstance(after, Failed):
        return True
    return not same_values(before.value, after.value)


def is_node(call: Call) -> bool:
    """Whether it is a node of an exported file."""
    return call.place.op.startswith("onnx.")


def _switches(aligned: AlignedCalls, side: SideName) -> Iterator[Fix]:
    for call in aligned.unmatched(side):
        yield from (Fix(side, call, {name: value}) for name, value in built_in_elsewhere(call).items())
    for call in aligned.calls(side):
        for name, value in call.arguments.items():
            if isinstance(value, bool) and name not in IRRELEVANT:
                yield Fix(side, call, {name: not value})
            elif name in OPTIONAL and value is not None:
                yield Fix(side, call, {name: None})


def as_keywords(arguments: Arguments) -> str:
    return ", ".join(f"{name}={_shown(value)}" for name, value in arguments.items())


def _shown(value: object) -> str:
    return f"{value:.8g}" if isinstance(value, float) and not value.is_integer() else repr(value)
