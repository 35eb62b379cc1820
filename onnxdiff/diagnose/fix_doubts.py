"""Say why a fix that removes a region's difference may still not remove its finding. One with no doubt is verified.

The fix is tried as the trials would try the edited port: on larger and smaller values, and on other sizes. It is also
tried at the other calls that the same edit would change.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations
from math import isclose, prod

import numpy as np

from onnxdiff.core.arguments import SCALARS, SIZES
from onnxdiff.core.arrays import is_float, real
from onnxdiff.core.capture import Call
from onnxdiff.core.draws import is_mask
from onnxdiff.core.operations import is_layer
from onnxdiff.core.regions import Region
from onnxdiff.core.report import SIDES
from onnxdiff.diagnose.sources import written_numbers
from onnxdiff.reference.bounded import exact
from onnxdiff.verify.changes import Carried, OtherValues
from onnxdiff.verify.experiment import Experiment, Failed
from onnxdiff.verify.forward import Forward
from onnxdiff.verify.model_pair import ModelPair
from onnxdiff.verify.outcome import Divergence
from onnxdiff.verify.replacements import Fix, Search
from onnxdiff.verify.trials.variations import LARGER, SMALLER

_MOST_OTHER_CALLS = 16


def doubt_about(fix: Fix, forward: Forward, experiment: Experiment, region: Region, before: Divergence) -> str | None:
    """A sentence, or None for a fix that passes every test."""
    if holds_a_size(forward.models, region, fix):
        return "That holds a size of this input, so compute it from the tensor's shape."
    trials = {
        "larger values": scaled(experiment, region, LARGER),
        "smaller values": scaled(experiment, region, SMALLER),
        "another batch size": _resized(experiment, region, _larger_batch),
        "other sizes": _resized(experiment, region, _cropped),
    }
    for name, trial in trials.items():
        if trial and _still_differs(Search(trial, region, before), fix):
            return f"That removes the difference on this input, and not with {name}."
    for other, call in _other_calls(forward, fix):
        same_shape = replace(before, same_shape=True)
        if _still_differs(Search(forward.fresh.plain, other, same_shape), replace(fix, call=call)):
            where = f" in {call.place.module}" if call.place.module != fix.call.place.module else ""
            return f"The same code also makes a call{where} that is right as it is, so change it for this one alone."
    return None


def scaled(experiment: Experiment, region: Region, factor: float) -> Experiment | None:
    """With the data that enters the region times this factor. None if only masks and tables do."""
    models, values = experiment.models, {}
    for source in region.sources:
        array = experiment.feed(source, "b")
        is_table = models.regions[source].b.output in models.graphs["b"].tables
        if is_float(array.dtype) and not is_mask(array) and not is_table:
            with np.errstate(over="ignore"):
                values[source] = (real(array) * factor).astype(array.dtype)
    return experiment.changed(OtherValues(values)) if values else None


def holds_a_size(models: ModelPair, region: Region, fix: Fix) -> bool:
    """Whether it would write a number into the port that the reference may well take from a tensor's shape."""
    if is_layer(fix.call.place.op):
        return False
    capture = models.sides["b"].capture
    places = [call.place for call in region.b.calls] if models.sides["b"].live else []
    written = {number for place in places for number in written_numbers(place)}
    shapes = [capture.values[name].shape for name in capture.inputs.values()]
    sizes = {prod(axes) for shape in shapes for count in (1, 2, 3) for axes in combinations(shape, count)} - {1}
    for name, value in fix.arguments.items():
        numbers = [x for x in (value if isinstance(value, list) else [value]) if type(x) in (int, float) and x > 0]
        unwritten = [number for number in numbers if number not in written]
        if name in SIZES and unwritten and not any(is_layer(place.op) for place in places):
            return True
        if name in SCALARS and any(isclose(x, size) or isclose(1 / x, size) for x in unwritten for size in sizes):
            return True
    return False


def _still_differs(search: Search, fix: Fix) -> bool:
    """What cannot be replayed so, as a reshape to fixed sizes on other sizes, raises no doubt."""
    after = search.after(fix)
    return not isinstance(after, Failed) and not after.agrees


def _resized(experiment: Experiment, region: Region, change: Callable[[np.ndarray], np.ndarray]) -> Experiment | None:
    """For a region of one operand, which both sides lay out alike."""
    if len(region.sources) != 1 or not region.layout.keeps_order:
        return None
    [source] = region.sources
    a, b = map(partial(experiment.feed, source), SIDES)
    if a.shape != b.shape or a.ndim < 2 or not experiment.models.regions[source].layout.keeps_order:
        return None
    if change(a).shape == a.shape:
        return None
    return experiment.changed(Carried({("a", source): exact(change(a)), ("b", source): exact(change(b))}))


def _larger_batch(array: np.ndarray) -> np.ndarray:
    return np.concatenate([array, array[:1]])


def _cropped(array: np.ndarray) -> np.ndarray:
    """One shorter along the tokens of a sequence, or along the sides of an image."""
    axes = [1] if array.ndim == 3 else range(2, array.ndim)
    ends = [size - 1 if axis in axes and size > 2 else size for axis, size in enumerate(array.shape)]
    return np.ascontiguousarray(array[tuple(map(slice, ends))])


def _other_calls(forward: Forward, fix: Fix) -> Iterator[tuple[Region, Call]]:
    """The calls in agreeing regions that the edit would change too: those of its layer, or else of its line."""
    place, seen = fix.call.place, set[str]()

    def shares_the_code(call: Call) -> bool:
        if any(call.arguments.get(name) != fix.call.arguments.get(name) for name in fix.arguments):
            return False
        if is_layer(place.op):
            return (call.place.op, call.place.module) == (place.op, place.module)
        return place.file is not None and replace(call.place, module=place.module) == place

    for region in forward.models.regions:
        if not forward.known.agreeing.get(region.index):
            continue
        for call in region.a.calls:
            if call is fix.call or not shares_the_code(call):
                continue
            # Repeated blocks are tried once.
            counterpart = repr([(each.place.op, each.arguments) for each in region.b.calls])
            if counterpart not in seen and len(seen) < _MOST_OTHER_CALLS:
                seen.add(counterpart)
                yield region, call
